"""The script's threads: which one trains, which stand still, and what they may wait for."""

from __future__ import annotations

import enum
import os
import threading
from time import monotonic
from typing import Collection, Mapping, NamedTuple, Sequence

from ..._base.background import all_threads, is_started_by_script, native_id_of
from ..._base.frames import Frame
from ..._base.platform import PACKAGE_FOLDER
from ..._base.secrets.redaction import redact
from ..._core.snapshot import IN_UNRECORDED
from ..._system.boxes.blackbox import SLOTS
from ..._system.proc import descriptors, procfs, syscalls
from ..._system.python import stacks
from ..._system.python.instructions import operation_at
from ..._system.torch import cuda
from ..._system.torch_text.frames import (
    READ_FROM_GPU,
    is_harmless,
    is_torchs,
    is_writing_log,
    never_computes,
    waits_for_thread,
)
from ..._system.torch_text.python_waits import Awaited, awaited_in
from ..calls.recorder import Recorder
from ..calls.steps import Steps
from .stack_reading import read_stack

#: A gap of this many seconds between two looks means that the process was suspended.
_SUSPENDED = 3.0
#: A thread that has used no CPU for this many seconds is asleep.
_ASLEEP = 0.15
#: The share of a core that a thread may use while it polls for something.
_POLLING = 0.04
#: A loop over a wait with a limit pauses no longer than this between two tries.
_RETRY_GAP = 2.0

#: Only another thread or a child can end such a wait.
_PARKED = (Awaited.THREAD, Awaited.TASK, Awaited.CHILD)
_MOST_SIDE_FRAMES = 3


class CpuUse(enum.Enum):
    """For what a thread has used a core, between two looks."""

    #: It has run Python, even if both looks have found it at the same instruction.
    PYTHON = enum.auto()
    #: Any use may be CUDA's, which waits by spinning.
    SPIN = enum.auto()
    #: It has used next to none, or has computed in native code.
    OTHER = enum.auto()


class _Usage(NamedTuple):
    at: float
    cpu: float
    sleeps: int


class Spot(NamedTuple):
    """Where a thread stands still, and since when."""

    file: str
    since: float


class Stillness:
    """Owns where each thread was at the last look. Used only under the observer's lock."""

    def __init__(self) -> None:
        self.main = threading.main_thread().ident or 0
        self.now = monotonic()
        self._pauses: list[tuple[float, float]] = []
        self._seen: dict[int, tuple[object, float]] = {}
        self._main_cpu = 0.0, 0.0
        #: The threads that have not moved since the last look.
        self.unmoved: dict[int, Spot] = {}
        #: The threads that are inside a recorded call.
        self.in_calls: set[int] = set()

    def begin_look(self) -> float:
        """Note the time, any suspension and the main thread's CPU time. Returns the time."""
        now = monotonic()
        if now - self.now > _SUSPENDED:
            self._pauses = [*self._pauses[-15:], (self.now, now)]
        if (used := procfs.main_thread_cpu()) is None or used != self._main_cpu[0]:
            self._main_cpu = used or 0.0, now
        self.now, self.unmoved = now, {}
        return now

    def sample(self, threads: Collection[int], latest_call: int) -> None:
        """Find which of these threads, and the main one, stand where they stood before."""
        for ident, (code, offset) in stacks.spots({self.main, *threads}).items():
            place = (id(code), offset, latest_call)
            before, since = self._seen.get(ident, (None, self.now))
            if place == before:
                self.unmoved[ident] = Spot(code.co_filename, since)
            else:
                self._seen[ident] = (place, self.now)

    def spot(self, thread: int) -> Spot:
        """Where a thread stands still. The file is empty for one that moves."""
        return self.unmoved.get(thread, Spot("", self.now))

    def spot_outside_calls(self, thread: int) -> Spot:
        """As `spot`, but the file is also empty for a thread that is in a recorded call."""
        return Spot("", self.now) if thread in self.in_calls else self.spot(thread)

    def age(self, since: float, now: float = 0.0) -> float:
        """The seconds since then, less those for which this process was suspended."""
        paused = sum(end - max(start, since) for start, end in self._pauses if end > since)
        return (now or self.now) - since - paused

    def main_has_slept(self) -> bool:
        """Whether the main thread has used no CPU for a while, and is not asking for any."""
        return self.now - self._main_cpu[1] >= _ASLEEP and procfs.main_thread_is_asleep()


class ScriptThreads:
    """Owns the list of threads as of the latest `look`. Used only under the observer's lock."""

    def __init__(self, recorder: Recorder, steps: Steps, still: Stillness) -> None:
        self._recorder, self._steps, self._still = recorder, steps, still
        self._listed: list[threading.Thread] = []
        self._threads: dict[int, threading.Thread] = {}
        #: The thread that communicates. Ray Train, servers and executors train off the main one.
        self.trainer = still.main
        self._trainers_usage = _Usage(0.0, 0.0, -1)

    def look(self) -> None:
        """List the script's threads anew, and choose the trainer among them."""
        recorder, main = self._recorder, self._still.main
        # A thread that is only starting has no ident yet.
        if (listed := all_threads()) != self._listed or 0 in self._threads:
            self._listed = listed
            self._threads = {t.ident or 0: t for t in listed if is_started_by_script(t)}
        latest = self._latest_calls()
        if self._steps.thread in self._threads:
            self.trainer = self._steps.thread
        elif not latest or latest.get(main, -SLOTS) > recorder.latest - SLOTS:
            self.trainer = main
        else:
            self.trainer = max(latest, key=latest.__getitem__)

    def owner(self, thread: int) -> int:
        """The script's thread behind a call. On a GPU, backward issues them on one of torch's."""
        return thread if thread in self._threads else self.trainer

    def holds_up_script(self, ident: int, is_transfer: bool) -> bool:
        """Whether the script needs this thread's call to end. A daemon may wait for ever."""
        thread = self._threads.get(ident)
        if thread is not None and not thread.daemon:
            return True
        if thread is not None and is_transfer:
            # A listener is the only one to communicate while the script computes.
            is_trainer = ident == self.trainer and self._has_issued_collectives(ident)
            return is_trainer or self._is_joined(thread)
        return ident == self.trainer or not self.is_aside(ident)

    def is_aside(self, thread: int) -> bool:
        """Whether the trainer goes on while this thread waits."""
        trainer_waits = waits_for_thread(self._still.spot(self.trainer).file)
        return thread != self.trainer and not trainer_waits

    def at_work(
        self, threads: Mapping[int, Sequence[Frame]], waiting: Collection[int]
    ) -> list[int]:
        """The threads beside the trainer that may yet save or upload something by themselves."""
        return [
            ident
            for ident, stack in threads.items()
            if ident in self._threads and ident != self.trainer and ident not in waiting
            if stack and not self._awaits_threads(ident, stack)
            if is_writing_log(stack) or not is_harmless(stack)
            if not is_parked(ident, stack)
        ]

    def trainers_cpu_use(self) -> CpuUse:
        """For what the trainer has used a core since the last call.

        A loop of Python's sleeps for the GIL whenever safedist looks, and native code does not.
        """
        pid, thread = os.getpid(), native_id_of(self.trainer)
        stat, before = procfs.stat_of(pid, thread), self._trainers_usage
        now = _Usage(monotonic(), stat.cpu if stat else 0.0, syscalls.sleeps(pid, thread))
        self._trainers_usage = now
        if now.sleeps == before.sleeps:
            is_reading = cuda.is_in_use() and _is_reading_from_gpu(self.trainer)
            return CpuUse.SPIN if is_reading else CpuUse.OTHER
        is_busy = now.cpu - before.cpu > _POLLING * (now.at - before.at) + procfs.CPU_TICK
        return CpuUse.PYTHON if is_busy else CpuUse.OTHER

    def trainers_activity(self, stack: list[Frame]) -> str:
        """What the trainer does that no recorded call shows, or ""."""
        recorder = self._recorder
        is_retrying = monotonic() - recorder.gave_up_at.get(self.trainer, 0.0) < _RETRY_GAP
        unrecorded = recorder.unrecorded_waits.get(self.trainer, IN_UNRECORDED * is_retrying)
        return stacks.activity_of(stack) or unrecorded

    def expected_to_call(self, threads: Mapping[int, Sequence[Frame]]) -> int:
        """The trainer, unless it only awaits another thread, which has made the latest call."""
        stack = threads.get(self.trainer, ())
        awaits = any(frame.function in ("join", "result", "_shutdown") for frame in stack[-3:])
        if not awaits or stack[-1].file != threading.__file__:
            return self.trainer
        latest = self._latest_calls()
        return max(latest, key=latest.__getitem__, default=self.trainer)

    def does_the_work(self, thread: int) -> bool:
        """Whether a thread is the trainer, or the main thread has only set up groups for it."""
        latest = self._recorder.current.get(self._still.main)
        has_only_set_up = self.trainer == self._still.main and bool(latest and latest.site.meeting)
        return thread == self.trainer or (has_only_set_up and self._outlives_trainer(thread))

    def name_of(self, thread: int) -> str:
        return self._threads[thread].name

    def side_frames(self, threads: Mapping[int, Sequence[Frame]]) -> dict[str, Frame]:
        """Where the other threads are that run the script's own code, those that call first."""
        found: dict[str, Frame] = {}
        callers = self._recorder.current
        for ident, thread in sorted(self._threads.items(), key=lambda t: t[0] not in callers):
            own = [frame for frame in threads.get(ident, ()) if stacks.is_script(frame.file)]
            if own and ident != self.trainer and len(found) < _MOST_SIDE_FRAMES:
                found[redact(thread.name)] = own[-1]
        return found

    def _latest_calls(self) -> dict[int, int]:
        """For each of the script's threads that has made a call, the index of its latest."""
        return {t: c.index for t, c in list(self._recorder.current.items()) if t in self._threads}

    def _outlives_trainer(self, thread: int) -> bool:
        return thread in self._threads and not self._threads[thread].daemon

    def _has_issued_collectives(self, thread: int) -> bool:
        """Whether a thread runs DDP's steps, or has issued some group's latest collective."""
        calls = (group.last_call for group in self._recorder.groups.all())
        return thread == self._steps.thread or any(call and call.thread == thread for call in calls)

    def _awaits_threads(self, ident: int, stack: Sequence[Frame]) -> bool:
        return ident == self._still.main and waits_for_thread(stack[-1].file)

    def _is_joined(self, thread: threading.Thread) -> bool:
        """Whether the main thread stands in this thread's `join`."""
        if self._still.spot(self._still.main).file != threading.__file__:
            return False
        return stacks.runs_method_of(stacks.frame_of(self._still.main), thread)


def may_wait_for_gpu(thread: int) -> bool:
    """Whether a thread may be asleep in CUDA. Mostly CUDA spins instead, which counts as work."""
    reading = read_stack(thread)
    if reading is None or awaited_in(reading.file):
        return False
    call = syscalls.syscall_of(os.getpid(), native_id_of(thread))
    if call is not None and call.name == "poll" and (polled := call.only_polled()):
        return not descriptors.target_of(os.getpid(), polled[0]).startswith(("socket:", "pipe:"))
    if call is not None and (call.is_sleep or call.name not in ("futex", "poll", "select")):
        return False
    # An executor's idle thread waits on a queue of C's, with no frame but Python's own.
    return reading.line is not None or is_torchs(reading.file)


def _is_reading_from_gpu(thread: int) -> bool:
    """Whether a thread stands in a call that awaits a GPU.

    Any operator blocks once the GPU's queue is full, but one on the CPU would look the same.
    """
    spot = stacks.spots([thread]).get(thread)
    if spot is None:
        return False
    return never_computes(spot[0].co_filename) or bool(READ_FROM_GPU.fullmatch(operation_at(*spot)))


def has_left_call(stack: list[Frame]) -> bool:
    """Whether the script's code runs inside a recorded call, as a signal's handler does."""
    for frame in reversed(stack):
        if frame.file.startswith(PACKAGE_FOLDER):
            return False
        if stacks.is_script(frame.file) or stacks.is_package(frame.file):
            return any(outer.file.startswith(PACKAGE_FOLDER) for outer in stack)
    return False


def is_parked(thread: int, stack: Sequence[Frame]) -> bool:
    """Whether only another thread or a child can give this thread something to do."""
    awaited = [awaited_in(frame.file) for frame in reversed(stack)]
    if next((what for what in awaited if what != Awaited.DESCRIPTOR), None) == Awaited.POOL_RESULT:
        return True  # the pool's children are measured themselves
    if stack and cuda.is_in_use() and awaited[0] not in _PARKED:
        return False  # it may sleep until its GPU is done
    call = syscalls.syscall_of(os.getpid(), native_id_of(thread))
    return call is not None and (call.needs_own_process or call.name == "wait4")
