"""The thread that samples the trainer's stack, and this rank's pace as it follows from that."""

from __future__ import annotations

import gc
import os
import random
import sys
import threading
from functools import lru_cache
from time import monotonic
from typing import Callable, Iterator, Sequence

from ..._base.background import native_id_of, start_thread
from ..._base.log import log
from ..._core.evidence import pace
from ..._core.evidence.pace import BLOCKS, GPU_COUNTED, GPU_TIMED, GPU_UNSEEN, ON_HOST, RankPace
from ..._core.evidence.trail import TORCH
from ..._core.snapshot import END_OF_MAIN_FIRST, MAIN_FIRST, POINT_TO_POINT, TIMED_BARRIER, Snapshot
from ..._record.calls.groups import Group
from ..._record.calls.recorder import Recorder
from ..._record.calls.steps import Steps
from ..._record.waits.stack_reading import Reading, Sample, read_stack
from ..._system.boxes.blackbox import ISSUING, WAITING
from ..._system.proc import procfs, syscalls
from ..._system.python import stacks
from ..._system.torch import cuda, ddp, flight_recorder, nccl_backend
from ..._system.torch_text.frames import may_wait_for_collective, waits_for_process
from .probe_timeline import Timeline, spans_of, spent_in
from .slowdown import Stretch

_SAMPLES_IN_WINDOW = 360
_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.02, 2.0
_BARRIERS = ("barrier", "monitored_barrier", TIMED_BARRIER, MAIN_FIRST, END_OF_MAIN_FIRST)
_BLOCKED = Sample(pace.WAITING, is_waiting=True)
#: Seconds between two looks at which groups use a GPU.
_FOLLOW_PERIOD = 5.0
#: Fewer steps than this differ too much by chance.
_STEPS_IN_STRETCH = 10
#: A group or a peer counts only after so many calls.
_FEWEST_CALLS = 6

_frame_at = lru_cache(maxsize=256)(stacks.frame_at)


class Sampler:
    """Owns the thread `sampler`, which fills the timeline. Any thread may read that."""

    def __init__(
        self, recorder: Recorder, steps: Steps, window: float, trainer: Callable[[], int]
    ) -> None:
        self._recorder, self._steps, self._trainer = recorder, steps, trainer
        self._period = max(window / _SAMPLES_IN_WINDOW, _SHORTEST_PERIOD)
        self.timeline = Timeline(monotonic(), window, self._period, self._barriers)
        self.gpu = GpuGlance()
        self._chance = random.Random()  # never the script's generator
        self._full_collections = self._stack_lines_read = 0
        self._training: set[tuple[str, str]] = set()
        #: The backward passes so far, and the loader's count when it was first seen after them.
        self._first_batch = -1, 0
        # A lock is cheaper to wait on than an event.
        self._running = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._running.acquire()
        self._thread = start_thread("sampler", self._run)

    def stop(self) -> None:
        if (thread := self._thread) is not None:
            self._thread = None
            self._running.release()
            # A thread that returns from torch's C++ while Python shuts down aborts the process.
            thread.join(1.0)

    def add_to(self, snapshot: Snapshot) -> None:
        snapshot.step_time = self.timeline.step_time()

    @log.guard("sample where the time goes")
    def _run(self) -> None:
        recorder, timeline, previous = self._recorder, self.timeline, None
        before = unchanged_since = followed_at = monotonic()
        while recorder.active:
            # A trainer that stands still needs ever fewer looks.
            period = min(max((before - unchanged_since) / 8, self._period), _LONGEST_PERIOD)
            # A fixed pause could fall into step with the script's.
            pause = period * (0.5 + self._chance.random())
            due = monotonic() + pause
            if self._running.acquire(timeout=pause) or not recorder.active:
                return
            now, passes = monotonic(), self._steps.backward_passes
            step, sample = passes or recorder.latest, self._sample(now - due)
            found = None if sample is None else (sample, step, passes > 0)
            if found != previous:
                if previous is not None and period > self._period:
                    before += pause / 2  # it is as likely to have moved in either half
                    timeline.add(now, pause / 2, *previous)
                previous, unchanged_since = found, now
            if found:
                timeline.add(now, now - before, *found)
            before = now
            if now - followed_at > _FOLLOW_PERIOD or step < 16:
                followed_at = now
                self.gpu.follow(recorder.groups.all())

    def _sample(self, lateness: float) -> Sample | None:
        """What the trainer is doing. `lateness` is by how much this thread has overslept."""
        trainer, has_gpu = self._trainer(), self.gpu.sight != pace.ON_HOST
        was_collecting = self._was_collecting(lateness)
        if not was_collecting and self._is_in_call(trainer):
            return _BLOCKED
        if (reading := read_stack(trainer, self._training_functions())) is None:
            return None
        phase = pace.GC if was_collecting else reading.phase
        is_evaluating = phase == pace.FORWARD and self._is_outside_training()
        may_be_evaluation = is_evaluating or self._has_own_loader(reading)
        # A loader's workers are the rank's own.
        is_on_process = phase != pace.DATA and waits_for_process(reading.file)
        if has_gpu:
            is_hosts_own = phase in (pace.DATA, pace.GC) or _is_hosts_own(trainer, lateness)
            is_waiting = self.gpu.may_be_waiting()
            return Sample(
                phase, reading.line, is_waiting, is_hosts_own, may_be_evaluation, is_on_process
            )
        if not was_collecting and _is_blocked_in_torch(trainer, reading):
            return _BLOCKED
        return Sample(phase, reading.line, False, False, may_be_evaluation, is_on_process)

    def _is_outside_training(self) -> bool:
        """Whether a forward pass is an evaluation.

        DDP begins no step for an evaluation, but none under no_sync() either.
        """
        steps = self._steps
        is_outside_step = steps.group is not None and steps.counter_before_backward is not None
        return is_outside_step and ddp.is_evaluating(steps.wrapper, in_step=False)

    def _training_functions(self) -> set[tuple[str, str]]:
        """The file and name of each function that has been seen to lead to `backward`."""
        lines = self._recorder.box.stack_lines
        for line in lines[self._stack_lines_read :]:
            self._stack_lines_read += 1
            outer = line.outer if line.function == "backward" and line.owner == TORCH else 0
            while outer:
                self._training.add((lines[outer - 1].file, lines[outer - 1].function))
                outer = lines[outer - 1].outer
        return self._training

    def _has_own_loader(self, reading: Reading) -> bool:
        """Whether a loader that began in this step has given batches with no backward between."""
        passes, batches = self._steps.backward_passes, reading.batches
        if batches is None or not passes:
            return False
        if passes != self._first_batch[0] or batches < self._first_batch[1]:
            self._first_batch = passes, batches
        first = self._first_batch[1]
        return batches - first >= max(first, 2)

    def _was_collecting(self, lateness: float) -> bool:
        """Whether a full garbage collection has just held up the trainer.

        The collector holds the GIL, so this thread wakes late, and right after it. A callback would
        be exact, but would swallow the exception of a signal's handler.
        """
        before, self._full_collections = self._full_collections, gc.get_stats()[-1]["collections"]
        return self._full_collections != before and lateness > 1.5 * sys.getswitchinterval()

    def _is_in_call(self, trainer: int) -> bool:
        recorder = self._recorder
        call = recorder.current.get(trainer)
        if call is not None and call.state in (ISSUING, WAITING):
            return True
        if trainer in recorder.unrecorded_waits:
            return True
        long_calls = recorder.long_calls
        return bool(long_calls) and trainer in [c.thread for c in list(long_calls.values())]

    def _barriers(self) -> int:
        """How many barriers the script has called."""
        sites = (site for g in self._recorder.groups.all() for site in list(g.sites.values()))
        return sum({id(s.tally): s.tally[0] for s in sites if s.op in _BARRIERS}.values())


class GpuGlance:
    """Tells from torch's flight recorders whether the GPU waits. It makes no CUDA call."""

    def __init__(self) -> None:
        self.sight = ON_HOST
        self._recorders: set[str] = set()
        self._is_timed = nccl_backend.times_collectives()

    def follow(self, groups: Sequence[Group]) -> None:
        """Set `sight`: how much this rank can know of its waits, with these groups."""
        traits = [group.traits for group in groups if not group.waits_on_host]
        self._recorders = {trait.recorder for trait in traits if trait.records_completions}
        if not traits or not cuda.is_in_use():
            self.sight = ON_HOST
        elif not self._recorders or not self._rows():
            self.sight = GPU_UNSEEN
        else:
            is_timed = self._is_timed and self._recorders == {flight_recorder.CLASSIC}
            self.sight = GPU_TIMED if is_timed else GPU_COUNTED

    def may_be_waiting(self) -> bool:
        """Whether the GPU may be in a collective. torch notes ends late: only False is certain."""
        if self.sight == GPU_TIMED:
            return any(row.started > row.completed for row in self._rows())
        return self.sight == GPU_UNSEEN or any(r.enqueued != r.completed for r in self._rows())

    def _rows(self) -> list[flight_recorder.Counters]:
        return [row for name in self._recorders for row in flight_recorder.counters(name).values()]


class OwnPace:
    """Sums up this rank's timeline, to compare it with other ranks and with its own past.

    It runs on the exchange's thread.
    """

    def __init__(self, sampler: Sampler, recorder: Recorder, status: Snapshot) -> None:
        self._gpu, self.timeline = sampler.gpu, sampler.timeline
        self._recorder, self._status = recorder, status
        #: How many slices have gone into stretches.
        self._in_stretches = 0

    def summary(self) -> RankPace:
        timeline, status, sight = self.timeline, self._status, self._gpu.sight
        slices, groups = timeline.slices(), self._recorder.groups.all()
        phases, lines = spent_in([s for s in slices if s.steps][-2 * BLOCKS :], _frame_at)
        # A barrier or a send at the start says nothing of the work that a rank does.
        uses = {group.name: _uses_of(group) for group in groups}
        least = max(max(uses.values(), default=0) / 100, _FEWEST_CALLS)
        return RankPace(
            status.rank,
            status.host,
            timeline.count,
            sight,
            timeline.is_training,
            spans_of(slices, has_gpu=sight != ON_HOST),
            phases,
            lines,
            groups=[name for name, count in uses.items() if count >= least],
            peers=sorted({peer for group in groups for peer in _peers_on(group, least)}),
        )

    def next_stretch(self) -> Stretch | None:
        """The slices since the last stretch, once they hold enough steps."""
        count, slices = self.timeline.count, self.timeline.slices()
        fresh = slices[max(len(slices) - count + self._in_stretches, 0) :]
        steps = sum(part.steps for part in fresh)
        if steps < _STEPS_IN_STRETCH:
            return None
        self._in_stretches = count
        seconds = sum(part.seconds for part in fresh)
        return Stretch(seconds / steps, self.timeline.is_training, *spent_in(fresh, _frame_at))


def _is_blocked_in_torch(trainer: int, reading: Reading) -> bool:
    """Whether DDP waits in C++. It does at the end of backward, and only then is it asleep."""
    return may_wait_for_collective(reading.file) and procfs.is_asleep(
        os.getpid(), native_id_of(trainer)
    )


def _is_hosts_own(trainer: int, lateness: float) -> bool:
    """Whether the trainer is surely not waiting for its GPU.

    CUDA waits without the GIL, by spinning or in a futex or poll.
    """
    call = syscalls.syscall_of(os.getpid(), native_id_of(trainer))
    if call is not None:
        return call.is_sleep or call.name not in ("futex", "poll", "select")
    return 1 <= lateness / sys.getswitchinterval() < 1.5  # Python had to be made to give way


def _uses_of(group: Group) -> int:
    return max(group.calls + group.steps, group.latest_counter)


def _peers_on(group: Group, least: float) -> Iterator[int]:
    for site in list(group.sites.values()):
        if site.op in POINT_TO_POINT and site.tally[0] >= least:
            yield from group.members if site.peer is None else [site.peer]
