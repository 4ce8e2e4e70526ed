"""stats."""

from __future__ import annotations

from .._state.pace import PHASES
from . import sessions


def stats() -> dict[str, float]:
    """This rank's numbers, as a flat dict for `wandb.log` or a Prometheus gauge.

    The times are averages for one step of about the last minute, and 0 until a step has been timed.
    It does not communicate, so any rank may call it alone. It is empty while no job is watched.
    """
    running = sessions.watching()
    if running is None:
        return {}
    timing = running.pacing.own.timeline.step_time()
    split = timing.split if timing else {}
    return {
        "safedist_step": running.steps.number,
        "safedist_step_seconds": timing.seconds if timing else 0.0,
        **{f"safedist_{phase}_seconds": split.get(phase, 0.0) for phase in PHASES},
        "safedist_idle_seconds": running.observer.seconds_idle(),
    }
