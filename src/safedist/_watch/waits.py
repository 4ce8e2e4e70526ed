"""Working out, from the record and from a look at the stacks, what this rank is waiting for."""

from __future__ import annotations

import sys
import threading
import time
from dataclasses import dataclass

from .._diagnose.snapshot import (
    BLOCKED,
    DDP_BACKWARD,
    DDP_FORWARD,
    ISSUED,
    STALLED,
    Frame,
    Position,
    Wait,
)
from .._torch import groups
from . import blackbox, stacks
from .group import Group
from .recorder import OpenCall, Recorder

#: Stacks are sampled only after this long without progress, so a busy rank is never disturbed.
_QUIET = 0.5
_POLLING_GAP = 5.0
_SUSPENDED = 3.0


@dataclass
class _Progress:
    mark: tuple[int, int, int]
    finished: int
    issued_at: float
    finished_at: float


@dataclass
class Sighting:
    """A wait, with what is needed to find its lines later."""

    wait: Wait
    thread: int
    site: Frame | None


class WaitFinder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._detail_mode = groups.checks_before_issuing()
        self._main = threading.main_thread().ident or 0
        self._progress: dict[str, _Progress] = {}
        self._spots: dict[int, tuple[object, float]] = {}
        self._looked_at = time.monotonic()
        self._pauses: list[tuple[float, float]] = []
        self.positions: dict[str, Position] = {}

    def look(self) -> list[Sighting]:
        now = time.monotonic()
        if now - self._looked_at > _SUSPENDED:
            # The time for which this process was suspended does not count against the others.
            self._pauses = [*self._pauses[-15:], (self._looked_at, now)]
        self._looked_at = now
        recorder = self._recorder
        known = list(recorder.groups.values())
        self.positions = {group.name: self._position(group, now) for group in known}
        last_move = max((p.issued_at for p in self._progress.values()), default=now)
        parked = self._parked(now) if now - last_move >= _QUIET else {}
        found = []
        for call in list(recorder.open.values()):
            if call.polled and now - call.polled > _POLLING_GAP:
                recorder.open.pop(call.index, None)
            elif call.group.name in self.positions:
                found.append(self.in_call(call, now, self._holds_up_script(call.thread, parked)))
        busy = {sighting.wait.group for sighting in found if sighting.wait.evidence == BLOCKED}
        inside_a_call = {sighting.thread for sighting in found}
        parked = {ident: spot for ident, spot in parked.items() if ident not in inside_a_call}
        for group in known:
            if group.name not in busy and any(self._progress[group.name].mark):
                found.append(self._out_of_sight(group, now, parked))
        return found

    def in_call(self, call: OpenCall, now: float, holds_up_script: bool = True) -> Sighting:
        what, group, since = call.what, call.group, call.since
        if call.number and not what.meeting and group.name in self._progress:
            # gloo starts a collective's clock when the ones queued before it are through.
            since = max(since, self._progress[group.name].finished_at)
        seconds = self._age(since, now)
        timeout = call.limit
        if timeout is None:
            timeout = groups.timeout_of_call(call.options) or self._timeout(group, seconds)
        if not holds_up_script and not call.number:
            timeout = None
        wait = Wait(
            key=f"{group.name}/{what.meeting or what.op}/{call.number or call.index}",
            group=group.name,
            op=what.op,
            evidence=BLOCKED if holds_up_script else ISSUED,
            seconds=seconds,
            timeout=timeout or None,
            number=call.number,
            detail=what.detail,
            peer=what.peer,
            meeting=what.meeting,
            counted=bool(call.work) or call.state == blackbox.RETURNED,
        )
        return Sighting(wait, call.thread, what.site)

    def _out_of_sight(
        self, group: Group, now: float, parked: dict[int, tuple[str, float]]
    ) -> Sighting:
        """The group's latest collective, which may be DDP's, or may be running on a GPU."""
        recorder, progress, call = self._recorder, self._progress[group.name], group.last_call
        thread = recorder.ddp_thread if call is None and recorder.ddp_thread else self._main
        file, parked_at = parked.get(thread, ("", now))
        in_torch = stacks.may_wait_for_collective(file) and self._holds_up_script(thread, parked)
        in_forward, in_backward = file.endswith("parallel/distributed.py"), "/autograd/" in file
        seconds = self._age(progress.issued_at, now)
        wait = Wait(
            f"{group.name}/{progress.mark}", group.name, "a collective", ISSUED, seconds, None
        )
        site = None
        if group.steps and (in_forward or in_backward or call is None):
            wait.op = DDP_FORWARD if in_forward else DDP_BACKWARD
        elif call is not None:
            wait.op, wait.number, wait.detail = call.what.op, call.number, call.what.detail
            site = call.what.site
        if in_torch or (group.backend == "nccl" and parked and groups.nccl_has_unfinished_work()):
            wait.evidence = STALLED
        armed = in_backward and recorder.counter_before_backward == progress.mark[0]
        if self._detail_mode and in_torch and group is recorder.ddp_group and (in_forward or armed):
            wait.counted, wait.seconds = False, min(seconds, self._age(parked_at, now))
        wait.timeout = self._timeout(group, seconds)
        if call is not None and seconds >= _QUIET:
            wait.timeout = groups.timeout_of_call(call.options) or wait.timeout
        return Sighting(wait, thread, site)

    def _position(self, group: Group, now: float) -> Position:
        counter = group.counter(self._recorder.destroyed)
        mark = (counter, group.calls, group.steps)
        progress = self._progress.setdefault(group.name, _Progress(mark, group.finished, now, 0.0))
        if progress.mark != mark:
            progress.mark, progress.issued_at = mark, now
        if progress.finished != group.finished:
            progress.finished, progress.finished_at = group.finished, now
        return group.position(counter)

    def _parked(self, now: float) -> dict[int, tuple[str, float]]:
        """For each thread that has not moved since the last look: its file, and since when."""
        frames, parked = sys._current_frames(), {}
        for ident in {self._main, self._recorder.ddp_thread} & frames.keys():
            frame = frames[ident]
            spot = (id(frame.f_code), frame.f_lasti, self._recorder.latest)
            before, since = self._spots.get(ident, (None, now))
            if spot == before:
                parked[ident] = (frame.f_code.co_filename, since)
            else:
                self._spots[ident] = (spot, now)
        return parked

    def _holds_up_script(self, thread: int, parked: dict[int, tuple[str, float]]) -> bool:
        """A background thread may wait for ever while the script goes on and finishes."""
        return thread == self._main or stacks.waits_for_thread(parked.get(self._main, ("",))[0])

    def _timeout(self, group: Group, seconds: float) -> float | None:
        return group.timeout_now() if seconds >= _QUIET else group.timeout

    def _age(self, since: float, now: float) -> float:
        paused = sum(end - max(start, since) for start, end in self._pauses if end > since)
        return now - since - paused
