"""The wait of a rank that is in no recorded call, on a group whose calls block the host."""

from __future__ import annotations

from ..._base.frames import Frame
from ..._core.snapshot import DDP_BACKWARD, DDP_FORWARD, IN_FUTURE, UNNAMED, Evidence, Wait
from ..._core.state import Count
from ..._system.boxes.blackbox import RAISED, RETURNED
from ..._system.torch import groups
from ..._system.torch_text.frames import is_autograd, is_backward, is_ddp, may_wait_for_collective
from ..calls import native
from ..calls.groups import Group, OpenCall
from ..calls.recorder import Recorder
from ..calls.steps import Steps
from .of_calls import QUIET, ObservedWait, timeout_of, wait_in
from .progress import Gloo, Records
from .threads import ScriptThreads, Stillness
from .tracking import TrackedGroup

#: A rank that has completed more calls than this since an asynchronous one does not wait for it.
_GONE_ON_AFTER = 2


class HostWaits:
    """Infers waits for collectives that C++ has issued. Used only under the observer's lock.

    Throughout, `file` is where the trainer stands still, and empty while it moves.
    """

    def __init__(
        self, recorder: Recorder, steps: Steps, still: Stillness, threads: ScriptThreads
    ) -> None:
        self._recorder, self._steps, self._still, self._threads = recorder, steps, still, threads
        self._checks_before_issuing = groups.checks_before_issuing()

    def is_in_use(self, tracked: TrackedGroup) -> bool:
        """Whether a call on the group may be open. The script can go on from a failed group."""
        group = tracked.group
        has_gone_on = self._recorder.progress > group.progress_at_failure
        has_failed = group.is_closed or (group.failed_step == group.steps and has_gone_on)
        return any(tracked.counts) and not has_failed

    def infer(self, tracked: TrackedGroup, records: Records) -> ObservedWait | None:
        """The group's latest collective, with what shows that the trainer waits for it.

        None if the script has left that call behind.
        """
        group, trainer = tracked.group, self._threads.trainer
        file, still_since = self._still.spot_outside_calls(trainer)
        seconds = self._still.age(tracked.issued_at)
        wait, call, frame = _latest_collective(tracked, file, seconds)
        if wait.op in (DDP_BACKWARD, DDP_FORWARD) and group.failed_step == group.steps:
            wait.evidence = Evidence.BROKEN
        elif may_wait_for_collective(file) or self._waits_for_future_of(call, file):
            wait.evidence, wait.blocks_script = (
                Evidence.STALLED,
                self._is_asleep_in_ddp(tracked, file),
            )
        elif self._has_gone_on_from(call, tracked):
            return None
        if not group.comparable:
            wait.span = Count()
        elif not wait.number and wait.span.least <= tracked.counter:
            frame = _name_native_collective(wait, tracked, trainer, records)
        if is_uncounted := self._is_in_torchs_check(tracked, file):
            wait.seconds = min(seconds, self._still.age(still_since))
            wait.span = Count(wait.span.least, tracked.counter + 1) if group.comparable else Count()
        wait.timeout = timeout_of(group, seconds)
        if call is not None and seconds >= QUIET:
            wait.timeout = groups.timeout_of_call(call.options) or wait.timeout
        return ObservedWait(wait, trainer, frame, is_uncounted)

    def _has_gone_on_from(self, call: OpenCall | None, tracked: TrackedGroup) -> bool:
        """Whether the call has raised in the script, or other calls complete meanwhile."""
        has_raised = call is not None and call.state == RAISED
        return has_raised or self._recorder.progress > tracked.progress_at_issue + _GONE_ON_AFTER

    def _waits_for_future_of(self, call: OpenCall | None, file: str) -> bool:
        activity = self._recorder.unrecorded_waits.get(self._threads.trainer)
        return call is not None and call.has_future and bool(file) and activity == IN_FUTURE

    def _is_asleep_in_ddp(self, tracked: TrackedGroup, file: str) -> bool:
        """Whether the trainer sleeps in DDP, and so waits for the step's collectives alone."""
        group, steps = tracked.group, self._steps
        is_in_step = group is steps.group and (is_ddp(file) or is_backward(file))
        has_issued = tracked.counter > (steps.counter_before_backward or group.step_start)
        is_on_cpu = self._threads.trainer == self._still.main and group.gpu is None
        return is_in_step and has_issued and is_on_cpu and self._still.main_has_slept()

    def _is_in_torchs_check(self, tracked: TrackedGroup, file: str) -> bool:
        """Whether DDP may be blocked in DETAIL mode's check, before torch counts the call."""
        if not self._checks_before_issuing or tracked.group is not self._steps.group:
            return False
        has_issued_none = self._steps.counter_before_backward == tracked.counter
        return is_ddp(file) or (is_backward(file) and has_issued_none)


def _latest_collective(
    tracked: TrackedGroup, file: str, seconds: float
) -> tuple[Wait, OpenCall | None, Frame | None]:
    """A wait for the group's latest collective, with its call from Python and line if known."""
    group, call = tracked.group, tracked.group.last_call
    wait = Wait(
        f"{group.name}/{tracked.counts}", group.name, UNNAMED, Evidence.ISSUED, seconds, None
    )
    if _is_latest_of_ddp(group, call, file):
        wait.op = DDP_FORWARD if is_ddp(file) else DDP_BACKWARD
        wait.span = Count(group.step_start + 1, tracked.counter)
        return wait, call, None
    if call is None or (call.state == RETURNED and 0 < call.position < tracked.counter):
        # DTensor and compiled code issue theirs from C++, as DDP does.
        wait.span = Count(call.position + 1 if call else 1, tracked.counter)
        return wait, None, None
    from_python = wait_in(call, Evidence.ISSUED, seconds, None)
    from_python.key = wait.key
    return from_python, call, call.site.frame


def _is_latest_of_ddp(group: Group, call: OpenCall | None, file: str) -> bool:
    if not group.steps:
        return False
    return is_ddp(file) or is_autograd(file) or call is None or call.site.op == DDP_FORWARD


def _name_native_collective(
    wait: Wait, tracked: TrackedGroup, thread: int, records: Records
) -> Frame | None:
    """Narrow a wait to the collective from C++ that holds it up. Returns that one's line."""
    position = tracked.counter
    if wait.evidence == Evidence.STALLED and (
        oldest := _oldest_unfinished(wait, tracked, thread, records)
    ):
        position, wait.span = oldest, Count(oldest, tracked.counter)
        wait.is_unfinished = True
    call = next((c for c in reversed(tracked.group.logged()) if c.position == position), None)
    if call is None or wait.op == DDP_FORWARD:
        return None
    wait.op, wait.signature = call.site.op, call.site.signature
    wait.detail = call.site.detail if wait.is_unfinished else ""
    return call.site.frame


def _oldest_unfinished(wait: Wait, tracked: TrackedGroup, thread: int, records: Records) -> int:
    """The position of the oldest unfinished collective in the wait's span, or 0.

    Where torch has no hooks, this also fills the group's log.
    """
    group, source = tracked.group, tracked.source
    unfinished = source.progress(group, tracked.counter, records).collective
    if unfinished is None or unfinished.position < wait.span.least:
        return 0
    if isinstance(source, Gloo) and not group.has_hooks:
        from_cpp = [pair for pair in source.entries if pair[0] >= wait.span.least]
        group.log.clear()
        group.log.extend(native.from_entries(group, from_cpp, thread))
    return unfinished.position
