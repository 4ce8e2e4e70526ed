"""What the stacks say of a script whose job seems to hang: who is blocked, and who may go on."""

from __future__ import annotations

import threading
from typing import Collection, NamedTuple

from .._base.frames import Frame
from .._base.platform import PACKAGE_FOLDER
from .._core.snapshot import UNRECORDED_WAITS, Evidence, Phase, Snapshot
from .._system.proc.busy_children import seconds_until_stack_dump
from .._system.python import stacks
from .._system.torch import cuda
from .._system.torch_text.frames import awaits_only_workers, may_wait_for_collective
from .calls.recorder import Recorder
from .signals.handlers import Signals
from .waits.finder import WaitFinder
from .waits.gpu_reads import GpuReads
from .waits.of_calls import ObservedWait
from .waits.threads import CpuUse, has_left_call, is_parked, may_wait_for_gpu


class ScriptAtRest(NamedTuple):
    """What the stacks show of the script's threads."""

    is_trainer_blocked: bool
    #: A thread beside the trainer, or a timer, that may yet save or upload something.
    at_work: str
    #: The threads that wait for the backend, where CUDA may spin.
    waiting: Collection[int]
    #: The threads that are not known to wait only for another thread or for a child.
    active: Collection[int]
    #: How soon the script may be woken by what no thread's wait shows: a timer, or the backend.
    seconds_until_woken: float


class ScriptReader:
    """Makes a `ScriptAtRest` from the finder's latest look. Used only under the observer's lock."""

    def __init__(
        self, recorder: Recorder, finder: WaitFinder, signals: Signals, gpu_reads: GpuReads
    ) -> None:
        self._recorder, self._finder = recorder, finder
        self._signals, self._gpu_reads = signals, gpu_reads

    def read(self, status: Snapshot, found: list[ObservedWait]) -> ScriptAtRest:
        threads, script = stacks.all_stacks(), self._finder.threads
        waiting = self._waiting_threads(found, threads)
        working = script.at_work(threads, waiting)
        trainer, stack = script.trainer, threads.get(script.trainer, [])
        cpu_use = script.trainers_cpu_use()
        if not status.can_wait:
            is_blocked = _has_nothing_to_do(trainer, stack)
        elif trainer in waiting:
            is_blocked = True
        else:
            is_blocked = cpu_use != CpuUse.PYTHON and self._is_blocked_outside_calls(found, threads)
        if is_blocked and cpu_use == CpuUse.SPIN:
            waiting.add(trainer)
        alarm = self._signals.seconds_until_alarm()
        name = f"thread {script.name_of(working[0])}" if working else _early_timer(alarm, found)
        is_loading = awaits_only_workers(stacks.frame_of(trainer))
        active = working if is_loading else [trainer, *working]
        is_running = status.phase == Phase.RUNNING
        awaits_backend = trainer in waiting or (is_running and self._may_await_backend(stack))
        return ScriptAtRest(is_blocked, name, waiting, active, 0.0 if awaits_backend else alarm)

    def _waiting_threads(
        self, found: list[ObservedWait], threads: dict[int, list[Frame]]
    ) -> set[int]:
        """The threads that are blocked in a call of torch's."""
        in_calls = {call.thread for call in self._recorder.open_calls()}
        in_calls |= {seen.thread for seen in found if seen.wait.evidence == Evidence.BLOCKED}
        return {thread for thread in in_calls if not has_left_call(threads.get(thread, []))}

    def _is_blocked_outside_calls(
        self, found: list[ObservedWait], threads: dict[int, list[Frame]]
    ) -> bool:
        """Whether the trainer stands still where nothing but a collective can let it go on."""
        trainer = self._finder.threads.trainer
        stack = threads.get(trainer, [])
        is_in_torch = bool(stack) and may_wait_for_collective(stack[-1].file)
        stands_still = self._finder.seconds_standing_still() > 0
        if not stands_still or not (is_in_torch or may_wait_for_gpu(trainer)):
            return False
        since = self._finder.standing_still_since()
        lines = (seen.issued_from for seen in found if seen.issued_from)
        return not (cuda.is_in_use() and self._gpu_reads.may_end(trainer, threads, since, lines))

    def _may_await_backend(self, stack: list[Frame]) -> bool:
        """Whether a thread of torch's, or the GPU, may end a wait that shows no time limit."""
        script = self._finder.threads
        return bool(stack) and (
            may_wait_for_collective(stack[-1].file)
            or script.trainers_activity(stack) in UNRECORDED_WAITS
            or (cuda.is_in_use() and may_wait_for_gpu(script.trainer))
        )


def _early_timer(alarm: float, found: list[ObservedWait]) -> str:
    """The name of a timer of the script's that fires while plain torch would still wait, or ""."""
    waits = (seen.wait for seen in found)
    left = max((wait.timeout - wait.seconds for wait in waits if wait.timeout), default=0.0)
    timers = {"its SIGALRM handler": alarm, "faulthandler": seconds_until_stack_dump()}
    return next((f"the timer of {name}" for name, due in timers.items() if due < left), "")


def _has_nothing_to_do(thread: int, stack: list[Frame]) -> bool:
    """Whether the trainer of a rank that has left is gone or parked.

    A wait inside safedist does not count, since more of the script may run after it.
    """
    if not stack and thread != threading.main_thread().ident:
        return True
    return is_parked(thread, stack) and not any(f.file.startswith(PACKAGE_FOLDER) for f in stack)
