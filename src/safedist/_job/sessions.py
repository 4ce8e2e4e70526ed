"""The session that this process is in, what a fork does to it, and its stats."""

from __future__ import annotations

import os
import signal
import threading

from .._core.evidence.pace import PHASES
from .session import Session

_latest: Session | None = None
# A forked child keeps its parent's sessions for good: their destructors would stop the store.
_inherited: list[Session] = []
_forking = threading.local()


def current() -> Session | None:
    """The session, which outlives its process group for as long as other ranks need this one."""
    return _latest


def watching() -> Session | None:
    """The session, while its process group exists."""
    return _latest if _latest is not None and _latest.has_group else None


def enter(session: Session) -> None:
    global _latest
    _latest = session
    session.on_close = _forget


def _forget(session: Session) -> None:
    global _latest
    if _latest is session:
        _latest = None


def _before_fork() -> None:
    # Until the child has undone our handler, its SIGTERM would pass for the parent's.
    endings = {signal.SIGTERM, signal.SIGHUP}
    _forking.mask = current() and signal.pthread_sigmask(signal.SIG_BLOCK, endings)


def _after_fork() -> None:
    if getattr(_forking, "mask", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    global _latest
    if (session := current()) is not None:
        _inherited.append(session)
        session.disown()
        _latest = None
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def stats() -> dict[str, float]:
    """This rank's numbers, as a flat dict for `wandb.log` or a Prometheus gauge.

    The times are averages for one step of about the last minute, and 0 until a step has been timed.
    It does not communicate, so any rank may call it alone. It is empty while no job is watched.
    """
    running = watching()
    if running is None:
        return {}
    timing = running.sampler.timeline.step_time()
    split = timing.split if timing else {}
    return {
        "safedist_step": running.steps.number,
        "safedist_step_seconds": timing.seconds if timing else 0.0,
        **{f"safedist_{phase}_seconds": split.get(phase, 0.0) for phase in PHASES},
        "safedist_idle_seconds": running.idleness.seconds(),
    }
