"""Working out, from the record and from a look at the stacks, what this rank is waiting for."""

from __future__ import annotations

import re
import threading
import time
from dataclasses import dataclass

from .._diagnose.graph import SETTLED
from .._diagnose.snapshot import (
    BLOCKED,
    DDP_BACKWARD,
    DDP_CONSTRUCTOR,
    DDP_FORWARD,
    ISSUED,
    STALLED,
    Frame,
    Position,
    Wait,
)
from .._torch import flight_recorder, groups
from . import blackbox, processes, stacks
from .calls import OpenCall
from .group import Group
from .recorder import Recorder

#: Stacks are sampled only after this long without progress, so a busy rank is never disturbed.
_QUIET = 0.4
_POLLING_GAP = 5.0
_SUSPENDED = 3.0
_ASLEEP = 0.15
_WAITS_FOR_GPU = re.compile(r"\.(item|cpu|tolist|synchronize)\(")
_DDP = "/nn/parallel/distributed.py"


@dataclass
class _Progress:
    mark: tuple[int, int, int, int]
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
        self._main_cpu = 0.0, 0.0
        self.positions: dict[str, Position] = {}

    def look(self) -> list[Sighting]:
        now = time.monotonic()
        if now - self._looked_at > _SUSPENDED:
            # The time for which this process was suspended does not count against the others.
            self._pauses = [*self._pauses[-15:], (self._looked_at, now)]
        self._looked_at = now
        recorder = self._recorder
        latest, known = recorder.latest, recorder.roster.all()
        self.positions = {group.name: self._position(group, now) for group in known}
        if len(self._progress) > len(known):
            self._progress = {name: self._progress[name] for name in self.positions}
        parked = self._parked(now) if now - self._last_move() >= _QUIET else {}
        if (used := processes.main_thread_cpu()) is None or used != self._main_cpu[0]:
            self._main_cpu = used or 0.0, now
        found = []
        for call in recorder.open_calls():
            if call.polled and now - call.polled > _POLLING_GAP:
                recorder.lasting.pop(call.index, None)
            elif call.group.name in self.positions:
                found.append(self._in_open_call(call, now, parked))
        busy = {sighting.wait.group for sighting in found if sighting.wait.evidence == BLOCKED}
        inside_a_call = {sighting.thread for sighting in found}
        parked = {ident: spot for ident, spot in parked.items() if ident not in inside_a_call}
        for group in known:
            is_accounted_for = group.name in busy or group.is_destroyed
            if not is_accounted_for and any(self._progress[group.name].mark):
                found.append(self._out_of_sight(group, now, parked))
        if recorder.latest != latest:
            # The script moved during this look, so the counts may be older than the waits.
            for sighting in found:
                sighting.wait.firm = sighting.wait.is_unfinished = False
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
            counted=call.has_returned or call.state == blackbox.RETURNED,
            signature=what.signature,
            first=call.position,
            last=call.position,
            tag=call.transfer[0],
            ordinal=call.transfer[1],
        )
        return Sighting(wait, call.thread, what.site)

    def _in_open_call(
        self, call: OpenCall, now: float, parked: dict[int, tuple[str, float]]
    ) -> Sighting:
        sighting = self.in_call(call, now, self._holds_up_script(call.thread, parked))
        wait, (file, parked_at) = sighting.wait, parked.get(self._main, ("", now))
        is_the_script = call.thread == self._main or stacks.is_in_backward(file)
        wait.firm = is_the_script and not call.polled and call.limit != 0
        if wait.meeting:
            wait.firm &= wait.seconds >= SETTLED  # some, like a lazy new_group, wait for nobody
        if wait.op == DDP_CONSTRUCTOR and call.thread == self._main:
            # The constructor also works for seconds, importing and allocating.
            in_torch = stacks.may_wait_for_collective(file)
            wait.seconds = min(wait.seconds, self._age(parked_at, now)) if in_torch else 0.0
        return sighting

    def _out_of_sight(
        self, group: Group, now: float, parked: dict[int, tuple[str, float]]
    ) -> Sighting:
        """The group's latest collective, which may be DDP's, or may be running on a GPU."""
        steps, progress, call = self._recorder.steps, self._progress[group.name], group.last_call
        file, parked_at = parked.get(steps.thread, ("", now))
        in_ddp = bool(group.steps) and (file.endswith(_DDP) or "/autograd/" in file)
        thread = steps.thread if in_ddp or (call is None and steps.thread) else self._main
        file, parked_at = parked.get(thread, ("", now))
        in_torch = stacks.may_wait_for_collective(file) and self._holds_up_script(thread, parked)
        line = stacks.current_line(thread) if file and thread == self._main else ""
        in_forward, in_backward = file.endswith(_DDP), "/autograd/" in file
        seconds, counter = self._age(progress.issued_at, now), progress.mark[0]
        wait = Wait(
            f"{group.name}/{progress.mark}", group.name, "a collective", ISSUED, seconds, None
        )
        site, after_buffers = None, call is not None and call.what.op == DDP_FORWARD
        if group.steps and (in_ddp or call is None or after_buffers):
            wait.op = DDP_FORWARD if in_forward else DDP_BACKWARD
            wait.first, wait.last = group.step_start + 1, counter
        elif call is not None and call.state == blackbox.RETURNED and 0 < call.position < counter:
            # DTensor and compiled code issue theirs from C++, as DDP does.
            wait.first, wait.last, call = call.position + 1, counter, None
        elif call is not None:
            wait.op, wait.number, wait.detail = call.what.op, call.number, call.what.detail
            site, wait.signature = call.what.site, call.what.signature
            wait.first = wait.last = call.position
            wait.peer, (wait.tag, wait.ordinal) = call.what.peer, call.transfer
        if group.backend == "nccl":
            in_torch |= bool(_WAITS_FOR_GPU.search(line))
            self._weigh_on_nccl(wait, group, in_torch, self._age(parked_at, now))
        elif in_torch or (call is not None and call.has_future and ".wait(" in line):
            wait.evidence = STALLED
            # In DDP, a thread that uses no CPU waits for the step's collectives and nothing else.
            has_issued = counter > (steps.counter_before_backward or group.step_start)
            on_cpu = thread == self._main and group.gpu is None
            is_ddps = group is steps.group and (in_forward or stacks.is_in_backward(file))
            wait.firm = is_ddps and has_issued and on_cpu and self._main_has_slept(now)
        if not group.comparable:
            wait.first = wait.last = 0
        armed = in_backward and steps.counter_before_backward == counter
        if self._detail_mode and in_torch and group is steps.group and (in_forward or armed):
            wait.counted, wait.seconds = False, min(seconds, self._age(parked_at, now))
        wait.timeout = self._timeout(group, seconds)
        if call is not None and seconds >= _QUIET:
            wait.timeout = groups.timeout_of_call(call.options) or wait.timeout
        return Sighting(wait, thread, site)

    def _weigh_on_nccl(self, wait: Wait, group: Group, waits_for_gpu: bool, still: float) -> None:
        """The host runs ahead, so any call that is not known to be through may be the one."""
        counter = self._progress[group.name].mark[0]
        wait.first, wait.last = 1, counter
        # Every script stands still for the GPU now and then. That says something only about the
        # group that it used last, and only if it has done little else since.
        others = [g for g in self._recorder.roster.all() if g.backend == "nccl"]
        is_latest = group is max(others, key=lambda other: other.last_index, default=None)
        if is_latest and still > 0 and still >= (wait.seconds - _QUIET) / 2:
            unfinished = flight_recorder.unfinished_on_nccl()
            wait.first = max(counter - unfinished + 1, 1) if unfinished > 0 else 1
            wait.evidence = STALLED if waits_for_gpu or unfinished > 0 else ISSUED
            # The count does not say whose call is unfinished, and another group may allow longer.
            longest = max(other.timeout or 0.0 for other in others if other.last_index)
            wait.is_unfinished = unfinished > 0 and (group.timeout or 0.0) >= longest

    def _last_move(self) -> float:
        return max((p.issued_at for p in self._progress.values()), default=self._looked_at)

    def _position(self, group: Group, now: float) -> Position:
        counter = group.counter(self._recorder.destroyed)
        mark = (counter, group.calls, group.steps, group.receives)
        progress = self._progress.setdefault(group.name, _Progress(mark, group.finished, now, 0.0))
        if progress.mark != mark:
            progress.mark, progress.issued_at = mark, now
        if progress.finished != group.finished:
            progress.finished, progress.finished_at = group.finished, now
        return group.position(counter)

    def _parked(self, now: float) -> dict[int, tuple[str, float]]:
        """For each thread that has not moved since the last look: its file, and since when."""
        parked = {}
        for ident, (code, offset) in stacks.spots(
            {self._main, self._recorder.steps.thread}
        ).items():
            spot = (id(code), offset, self._recorder.latest)
            before, since = self._spots.get(ident, (None, now))
            if spot == before:
                parked[ident] = (code.co_filename, since)
            else:
                self._spots[ident] = (spot, now)
        return parked

    def _main_has_slept(self, now: float) -> bool:
        """Whether the main thread has used no CPU for a while, and is not asking for any."""
        return now - self._main_cpu[1] >= _ASLEEP and processes.main_thread_is_asleep()

    def _holds_up_script(self, thread: int, parked: dict[int, tuple[str, float]]) -> bool:
        """A background thread may wait for ever while the script goes on and finishes."""
        return thread == self._main or stacks.waits_for_thread(parked.get(self._main, ("",))[0])

    def _timeout(self, group: Group, seconds: float) -> float | None:
        return group.timeout_now() if seconds >= _QUIET else group.timeout

    def _age(self, since: float, now: float) -> float:
        paused = sum(end - max(start, since) for start, end in self._pauses if end > since)
        return now - since - paused
