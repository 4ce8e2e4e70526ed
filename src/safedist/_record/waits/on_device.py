"""The waits of a rank whose host runs ahead of its GPU, and so may be anywhere meanwhile."""

from __future__ import annotations

from typing import Mapping, Sequence

from ..._core.snapshot import Error, Evidence, Wait
from ..._system.torch import groups
from ..._system.torch_text.frames import may_wait_for_collective
from ..calls.groups import Group, OpenCall
from ..calls.recorder import Recorder
from .of_calls import QUIET, ObservedWait, timeout_of, wait_in
from .progress import Records
from .threads import ScriptThreads, Stillness
from .tracking import Outstanding, TrackedGroup, find_outstanding, is_queued

#: Seconds for a backend's record to show its oldest unfinished call.
_DECIDED_AFTER = 3.0


class DeviceWaits:
    """Owns the error that a backend has noted, if any. Used only under the observer's lock."""

    def __init__(self, recorder: Recorder, still: Stillness, threads: ScriptThreads) -> None:
        self._recorder, self._still, self._threads = recorder, still, threads
        self.failure: tuple[Error, Group] | None = None
        self._undecided: set[Group] = set()

    def infer(
        self,
        on_device: Sequence[TrackedGroup],
        inside: Mapping[OpenCall, ObservedWait],
        records: Records,
        in_teardown: bool,
    ) -> list[ObservedWait]:
        """The waits for calls on the device that no call of the host's covers.

        `inside` has the calls in which the host blocks. Their waits learn whether they are queued.
        """
        self._undecided = set()
        outstanding = [o for t in on_device for o in self._outstanding(t, records, in_teardown)]
        self.failure = next(filter(None, map(self._failure_of, on_device)), None)
        for call, observed in inside.items():
            if call.is_logged:
                observed.wait.runs_on_device = True
                observed.wait.is_queued = is_queued(call, outstanding)
                # The call that blocks the host may only be queued behind the one at fault.
                if call.group in self._undecided and observed.wait.seconds < _DECIDED_AFTER:
                    observed.wait.blocks_script = False
        latest = max((item.call.since for item in outstanding), default=0.0)
        return [
            self._wait_for(item, is_queued(item.call, outstanding), item.call.since == latest)
            for item in outstanding
            if not any(_covers(call, o.wait, item.call) for call, o in inside.items())
        ]

    def _outstanding(
        self, tracked: TrackedGroup, records: Records, in_teardown: bool
    ) -> list[Outstanding]:
        group, issued, times = tracked.group, tracked.counter, tracked.issue_times
        progress = tracked.source.progress(group, issued, records)
        if progress.is_undecided:
            self._undecided.add(group)
        times.note(issued, progress.completed, records.now)
        if progress.completed > group.extension[1]:
            group.extension = 0.0, 0
        return find_outstanding(group, self._recorder.rank, issued, progress, times, in_teardown)

    def _failure_of(self, tracked: TrackedGroup) -> tuple[Error, Group] | None:
        with tracked.group.borrowed(self._recorder.destroyed) as process_group:
            error = None if process_group is None else tracked.source.error(process_group)
        return (error, tracked.group) if error else None

    def _wait_for(self, item: Outstanding, is_behind: bool, is_latest: bool) -> ObservedWait:
        call, threads = item.call, self._threads
        thread, seconds = threads.owner(call.thread), self._still.age(item.since)
        wait = wait_in(call, Evidence.ISSUED, seconds, _timeout(call, seconds))
        wait.runs_on_device, wait.is_queued = True, is_behind
        wait.is_awaited = call.is_awaited and threads.holds_up_script(thread, call.is_transfer)
        if item.unfinished is not None and seconds >= QUIET:
            wait.is_unfinished = True
            wait.span = wait.span._replace(least=min(wait.span.least, item.unfinished.position))
            wait.may_be_stale = item.unfinished.may_be_stale
            wait.has_begun = item.unfinished.has_begun
        stands_in_torch = may_wait_for_collective(self._still.spot_outside_calls(thread).file)
        if self.failure is not None and self.failure[1] is call.group:
            wait.evidence = Evidence.BROKEN
        elif wait.is_awaited and (wait.is_unfinished or (is_latest and stands_in_torch)):
            wait.evidence = Evidence.STALLED
        return ObservedWait(wait, thread, call.site.frame)


def _timeout(call: OpenCall, seconds: float) -> float | None:
    """The group's timeout, or the call's own if that is longer: some releases ignore it."""
    timeout = timeout_of(call.group, seconds)
    return timeout and max(timeout, groups.timeout_of_call(call.options) or 0.0)


def _covers(call: OpenCall, wait: Wait, on_device: OpenCall) -> bool:
    """Whether the host's `wait` in `call` is for that call on the device, or has issued it."""
    if wait.evidence != Evidence.BLOCKED:
        return False
    if on_device is call:
        return True
    is_earlier = on_device.is_estimated and on_device.position < call.position
    is_part = call.group is on_device.group and on_device.since >= call.since
    return is_part and not is_earlier and not call.polled
