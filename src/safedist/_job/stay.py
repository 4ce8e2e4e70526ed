"""A rank whose script has finished stays while others need its store or its agent."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Callable

from .._base.timing import IDLE_NOTICE
from .._findings import kinds
from .._system.boxes.folder import is_locked_by_safedist
from .._system.boxes.idle_neighbours import IdleNeighbours
from .._system.proc import descriptors
from .._system.python import halt, objects, open_files
from .watchdog.policy import EndingPolicy
from .watchdog.reporter import Reporter
from .watchdog.sign_off import HARD_EXIT, SignOff, WayToLeave

#: A staying rank does as its exit would have. After the first of these times it stops its daemon
#: threads, and after the second it writes out files and closes connections.
_TIME_TO_STOP, _TIME_TO_EXIT = 0.2, 1.3


class Stay:
    """Holds the script's main thread between its last atexit function and its finalizers."""

    def __init__(
        self,
        *,
        rank: int,
        sign_off: SignOff,
        reporter: Reporter,
        policy: EndingPolicy,
        timeout: float,
        close_groups: Callable[[], None],
        idle_neighbours: IdleNeighbours,
    ) -> None:
        self._rank, self._sign_off, self._timeout = rank, sign_off, timeout
        self._reporter, self._policy = reporter, policy
        self._close_groups, self._idle_neighbours = close_groups, idle_neighbours
        self._is_asked_to_go = False

    def while_needed(self) -> None:
        """Return once no rank needs this one, or once staying could cost the job something."""
        reporter, sign_off = self._reporter, self._sign_off
        self._go_on_signals()
        ending = sign_off.success(self._timeout)
        sign_off.announce(ending)
        if not self._is_unneeded_within(_TIME_TO_STOP):
            halt.halt_daemon_threads()
        if not self._is_unneeded_within(_TIME_TO_EXIT):
            open_files.flush_all()
            stay = HARD_EXIT if has_work_for_exit() and not reporter.has_failed else ending
            if stay is ending:  # or else a finalizer may still use a group
                self._close_groups()
            if not sign_off.wait_until_unneeded(stay, self._should_go) and not reporter.has_failed:
                sign_off.close_store()

    def has_left_too_soon(self) -> bool:
        """Whether the job's verdict is that this rank has left while others waited for it."""
        report = self._reporter.report
        is_culprit = report and report.kind == kinds.RANK_EXITED and self._rank in report.culprits
        return bool(is_culprit) and self._policy.may_abort_early

    def _go_on_signals(self) -> None:
        """Have a signal end only the stay. Without the stay, the script's finalizers had run."""

        def note(number: int, frame: object) -> None:
            self._is_asked_to_go = True

        with contextlib.suppress(ValueError):  # not on the main thread
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
                signal.signal(number, note)

    def _is_unneeded_within(self, seconds: float) -> bool:
        return self._sign_off.wait_until_unneeded(
            WayToLeave(seconds), lambda: self._reporter.has_failed or self._is_asked_to_go
        )

    def _should_go(self) -> bool:
        """Whether this rank should go, although others have not finished.

        One that has left too soon stays to hear whether the others' scripts cope with that. An idle
        rank of this host may await what only this one's exit frees, such as a port or its pid.
        """
        if self._is_asked_to_go:
            return True
        if self.has_left_too_soon():
            return self._policy.has_job_failed
        patience = min(self._timeout / 4, IDLE_NOTICE)
        return self._reporter.has_failed or self._idle_neighbours.longest_idleness() > patience


def has_work_for_exit() -> bool:
    """Whether the script has left its exit a finalizer to run, or a lock or file to close.

    Whoever awaits the result may soon give up, and SIGKILL would lose it.
    """
    return (
        not all(map(is_locked_by_safedist, descriptors.locked_files(os.getpid())))
        or open_files.writes_to_pipe()
        or open_files.writes_packed_file()
        or objects.has_finalizer_of_script()
    )
