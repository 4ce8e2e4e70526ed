"""Working out, from the record and from a look at the stacks, what this rank is waiting for."""

from __future__ import annotations

from typing import Any

from ..._base.timing import SETTLED
from ..._core import channels
from ..._core.snapshot import DDP_CONSTRUCTOR, Error, Evidence, Position, Wait
from ..._core.state import Count, Need
from ..._system.boxes.blackbox import ISSUING
from ..._system.torch import groups
from ..._system.torch_text.frames import is_backward, may_wait_for_collective
from ..calls.groups import Group, OpenCall
from ..calls.recorder import Recorder
from ..calls.steps import Steps
from .of_calls import QUIET, ObservedWait, needed_in, needs_of, timeout_of, wait_in
from .on_device import DeviceWaits
from .on_host import HostWaits
from .progress import Records, source_for
from .threads import ScriptThreads, Stillness, is_parked
from .tracking import TrackedGroup

#: A thread that has not polled a call for this long no longer waits for it.
_POLLING_GAP = 5.0


class WaitFinder:
    """Owns what one look hands on to the next. Used only under the observer's lock."""

    def __init__(self, recorder: Recorder, steps: Steps) -> None:
        self._recorder, self._steps = recorder, steps
        self._still = Stillness()
        self.threads = ScriptThreads(recorder, steps, self._still)
        self._on_host = HostWaits(recorder, steps, self._still, self.threads)
        self._on_device = DeviceWaits(recorder, self._still, self.threads)
        self._tracked: dict[Group, TrackedGroup] = {}
        self.positions: dict[str, Position] = {}
        #: The index of the latest call that `positions` are sure to include.
        self.counted_to = 0

    @property
    def failure(self) -> tuple[Error, Group] | None:
        """An error that a backend has found on its own thread, and the group that has it."""
        return self._on_device.failure

    def add_group(self, group: Group, process_group: Any, now: float) -> None:
        """Begin to track a group. Call this on the thread that has made it."""
        tracked = self._tracked.setdefault(group, TrackedGroup(group, now))
        tracked.source = source_for(group, process_group)
        group.on_transfers_issued = tracked.source.follow

    def look(self, in_teardown: bool) -> list[ObservedWait]:
        """Bring the groups' counts up to date, and return this rank's waits."""
        now, latest = self._still.begin_look(), self._recorder.latest
        self.threads.look()
        self._update_groups(now)
        self.counted_to = latest
        if now - max((t.issued_at for t in self._tracked.values()), default=now) >= QUIET:
            self._still.sample({self._steps.thread, self.threads.trainer}, latest)
        inside = {call: self._in_open_call(call) for call in self._open_calls(now)}
        self._still.in_calls = {observed.thread for observed in inside.values()}
        found = [*inside.values(), *self._outside_calls(inside, Records(now), in_teardown)]
        for observed in found:
            wait, thread = observed.wait, self.threads.owner(observed.thread)
            wait.in_background = thread != self.threads.trainer
            wait.trainer_continues = self.threads.is_aside(thread)
            wait.needs = self._needs_of(wait)
        for call in inside:
            if call.state == ISSUING and not call.is_transfer:
                self._leave_count_open(call.group.name)
            elif call.state == ISSUING and call.group.waits_on_host and not call.site.meeting:
                # gloo posts a send or recv with no peer's help, and the script may never await it.
                inside[call].wait.needs = []
        for observed in found:
            if observed.is_uncounted:
                self._leave_count_open(observed.wait.group)
        if self._recorder.latest != latest:
            # The script moved during this look, so the counts may be older than the waits.
            for wait in (observed.wait for observed in found):
                wait.blocks_script = False
                wait.is_unfinished &= wait.runs_on_device
        return found

    def seconds_standing_still(self) -> float:
        """For how long the script has not moved, as of the latest look."""
        return self._still.age(self.standing_still_since())

    def standing_still_since(self) -> float:
        return self._still.spot(self.threads.trainer).since

    def wait_that_raised(self, call: OpenCall, now: float) -> ObservedWait:
        """The wait in a call in which the backend has just raised, between two looks."""
        observed = self._wait_in(call, now, holds_up_script=True)
        observed.wait.needs = needs_of(observed.wait, call.group, self._recorder.rank)
        return observed

    def _wait_in(self, call: OpenCall, now: float, holds_up_script: bool) -> ObservedWait:
        seconds = self._still.age(self._start_of(call), now)
        timeout = call.limit
        if timeout is None:
            timeout = groups.timeout_of_call(call.options) or timeout_of(call.group, seconds)
        if not holds_up_script and not call.number:
            timeout = None  # a listener may wait for ever
        wait = wait_in(
            call, Evidence.BLOCKED if holds_up_script else Evidence.ISSUED, seconds, timeout or None
        )
        wait.needed = needed_in(wait, call.group, self._recorder.rank)
        wait.is_awaited = holds_up_script
        return ObservedWait(wait, call.thread, call.site.frame)

    def _needs_of(self, wait: Wait) -> list[Need]:
        group = self._recorder.groups.by_name.get(wait.group)
        return needs_of(wait, group, self._recorder.rank) if group else []

    def _leave_count_open(self, group: str) -> None:
        """Drop the upper bound on a group's collectives, while one is being issued.

        torch counts a call at some moment before it returns, and may count it several times.
        """
        at = self.positions[group]
        if at.has_positions:
            at.issued[channels.COLLECTIVES] = Count(at.collectives.least)

    def _start_of(self, call: OpenCall) -> float:
        """When a call's timeout began. gloo starts it once the earlier collectives are through."""
        is_collective = call.number and not call.site.meeting
        if is_collective and call.group.waits_on_host and call.group in self._tracked:
            return max(call.since, self._tracked[call.group].finished_at)
        return call.since

    def _update_groups(self, now: float) -> None:
        known = self._recorder.groups.all()
        self._tracked = {g: self._tracked.get(g) or TrackedGroup(g, now) for g in known}
        positions = {}
        for group, tracked in self._tracked.items():
            tracked.update(group.counter(self._recorder.destroyed), self._recorder.progress, now)
            position = positions[group.name] = group.position(tracked.counter)
            position.is_used_in_background = self._is_used_in_background(group)
        self.positions = positions

    def _is_used_in_background(self, group: Group) -> bool:
        """Whether the group's latest call is that of a busy thread other than the trainer."""
        calls = [call for call in list(self._recorder.current.values()) if call.group is group]
        latest = max(calls, key=lambda call: call.index, default=None)
        if latest is None or self.threads.owner(latest.thread) == self.threads.trainer:
            return False
        # A worker that awaits its next task is late only because the trainer gives it none.
        return latest in self._recorder.open_calls() or not is_parked(latest.thread, ())

    def _open_calls(self, now: float) -> list[OpenCall]:
        """The open calls on known groups. A call that nobody polls any more is dropped."""
        calls = []
        for call in self._recorder.open_calls():
            if call.polled and now - call.polled > _POLLING_GAP:
                self._recorder.long_calls.pop(call.index, None)
            elif call.group.name in self.positions:
                calls.append(call)
        return calls

    def _in_open_call(self, call: OpenCall) -> ObservedWait:
        holds_up_script = self.threads.holds_up_script(call.thread, call.is_transfer)
        observed = self._wait_in(call, self._still.now, holds_up_script)
        wait = observed.wait
        wait.blocks_script = self._blocks_script(call, wait.seconds)
        if wait.op == DDP_CONSTRUCTOR and call.thread == self.threads.trainer:
            # The constructor also works for seconds, importing and allocating.
            wait.seconds = min(wait.seconds, self._seconds_blocked_in_torch())
        return observed

    def _blocks_script(self, call: OpenCall, seconds: float) -> bool:
        """Whether the script can do nothing else until the call ends."""
        if call.polled or call.limit == 0:
            return False
        if call.site.meeting and seconds < SETTLED:
            return False  # some, like a lazy new_group, wait for nobody
        if not call.has_returned and seconds < QUIET:
            return False  # issuing an isend or an asynchronous collective waits for nobody
        trainer = self.threads.trainer
        return call.thread == trainer or is_backward(self._still.spot(trainer).file)

    def _seconds_blocked_in_torch(self) -> float:
        spot = self._still.spot(self.threads.trainer)
        return self._still.age(spot.since) if may_wait_for_collective(spot.file) else 0.0

    def _outside_calls(
        self, inside: dict[OpenCall, ObservedWait], records: Records, in_teardown: bool
    ) -> list[ObservedWait]:
        """The waits that no recorded call shows, and that have to be inferred."""
        live = [tracked for group, tracked in self._tracked.items() if not group.is_destroyed]
        blocked = {o.wait.group for o in inside.values() if o.wait.evidence == Evidence.BLOCKED}
        on_host = [
            self._on_host.infer(tracked, records)
            for tracked in live
            if tracked.group.waits_on_host and tracked.group.name not in blocked
            if self._on_host.is_in_use(tracked)
        ]
        on_device = [tracked for tracked in live if not tracked.group.waits_on_host]
        return [
            *filter(None, on_host),
            *self._on_device.infer(on_device, inside, records, in_teardown),
        ]
