"""Samples of the stack, summed up by step and by slice of time. The caller gives the time.

A step runs from one backward pass to the next, so each micro-batch is one. Before the first, each
collective is a step.
"""

from __future__ import annotations

import math
import threading
from collections import defaultdict, deque
from statistics import median
from typing import Callable, DefaultDict, Sequence

from ..._base.frames import Frame
from ..._core.evidence import pace
from ..._core.evidence.pace import BLOCKS, Share, Span, Spent, StepTime
from ..._record.waits.stack_reading import Line, Sample

#: The seconds that each kind of sample stands for.
Times = DefaultDict[Sample, float]

#: The lengths of spans, in slices. A small or rare loss takes several windows to tell from chance.
_SPANS = (6, 9, 12, 18, 30, 48)
_MOST_LINES = 10
_SLICES_KEPT = 8 * BLOCKS
_WARM_UP_STEPS = 2
#: A long step that comes no oftener than once in this many is taken for a checkpoint.
_RARE = 16
#: No checkpoint and no evaluation consists of these phases alone.
_OF_TRAINING = (pace.DATA, pace.GC, pace.BACKWARD, pace.OPTIMIZER)


class _Sums:
    """The sums that give the mean and the variance of one kind of time, per step.

    One term is a run of steps that the samples could not tell apart.
    """

    def __init__(self) -> None:
        self.seconds = self.squared = self.by_steps = 0.0

    def add(self, seconds: float, steps: int) -> None:
        self.seconds += seconds
        self.squared += seconds * seconds
        self.by_steps += seconds * steps


class Slice:
    """The sums of the steps that have ended in one slice of time."""

    def __init__(self) -> None:
        self.times: Times = defaultdict(float)
        self.steps = self.steps_squared = 0
        self.seconds = self.waiting = self.on_process = 0.0
        self.own, self.host = _Sums(), _Sums()

    def add(self, times: Times, steps: int) -> None:
        own = host = 0.0
        for sample, seconds in times.items():
            self.times[sample] += seconds
            self.seconds += seconds
            self.waiting += seconds if sample.is_waiting else 0.0
            self.on_process += seconds if sample.is_on_process else 0.0
            if sample.phase != pace.PAUSE:
                own += 0.0 if sample.is_waiting else seconds
                host += seconds if sample.is_hosts_own else 0.0
        self.own.add(own, steps)
        self.host.add(host, steps)
        self.steps += steps
        self.steps_squared += steps * steps


class Timeline:
    """Owns the latest slices. A step goes, whole, into the slice in which it ends.

    The sampler's thread adds to it, and any may read it.
    """

    def __init__(
        self, now: float, window: float, period: float, barriers: Callable[[], int]
    ) -> None:
        """`period` is that of the samples. `barriers` counts those that the script has called."""
        self._began, self.slice_seconds = now, window / BLOCKS
        self._period, self._barriers = period, barriers
        self._lock = threading.RLock()
        #: How many slices are complete.
        self.count = 0
        self.is_training = False
        self._complete: deque[Slice] = deque(maxlen=_SLICES_KEPT)
        self._open = Slice()
        self._step = 0
        self._of_step: Times = defaultdict(float)
        self._step_seconds: deque[float] = deque(maxlen=64)
        #: The step and the count of barriers at the latest long step.
        self._latest_long: tuple[float, int] = -math.inf, 0

    def add(self, now: float, seconds: float, sample: Sample, step: int, is_training: bool) -> None:
        """`sample` stands for the last `seconds`. Steps may have passed unseen before `step`."""
        with self._lock:
            if is_training != self.is_training:
                self._count_other_steps(step, is_training)
            if step > self._step:
                self._end_step(step)
            self._of_step[sample] += seconds
            while now >= self._began + (self.count + 1) * self.slice_seconds:
                self._complete.append(self._open)
                self._open, self.count = Slice(), self.count + 1

    def slices(self) -> list[Slice]:
        """The complete slices, which no longer change."""
        with self._lock:
            return list(self._complete)

    def usual_step(self) -> float:
        """The median seconds of a step, or 0 before the first has ended."""
        with self._lock:
            return median(self._step_seconds) if self._step_seconds else 0.0

    def step_time(self) -> StepTime | None:
        """The average step, over the latest window in which steps were made."""
        with self._lock:
            latest = [s for s in (*self._complete, self._open) if s.steps][-BLOCKS:]
            return _step_time(latest, self.is_training) if latest else None

    def _count_other_steps(self, step: int, is_training: bool) -> None:
        """Start afresh: from the first backward pass on, a step is no longer a call."""
        self._complete = deque([Slice()] * min(self.count, _SLICES_KEPT), maxlen=_SLICES_KEPT)
        self._open, self._step, self.is_training = Slice(), step, is_training
        self._latest_long = -math.inf, 0
        self._of_step.clear()
        self._step_seconds.clear()

    def _end_step(self, step: int) -> None:
        times, steps = self._of_step, step - self._step
        if times and self._step:
            seconds = sum(times.values())
            if seconds > 2 * self._period and self._is_pause(times, step):
                times = _as_pause(times)
            self._open.add(times, steps)
            self._step_seconds.append(seconds / steps)
        self._step, self._of_step = step, defaultdict(float)

    def _is_pause(self, times: Times, step: int) -> bool:
        """Whether the step was warm-up, a checkpoint or an evaluation, which a stack may hide.

        A step of at least twice the usual length is one if it is rare, ends in an extra barrier, or
        runs a forward pass that DDP does not train on. It is none if it is mostly spent in the
        phases of training, unless it uses a DataLoader of its own.
        """
        if len(self._step_seconds) < _WARM_UP_STEPS:
            return True
        busy = {s: seconds for s, seconds in times.items() if not s.is_waiting or s.is_hosts_own}
        seconds = sum(busy.values())
        if seconds < max(3 * self._period, 2 * self.usual_step()):
            return False
        (before, barriers_before), barriers = self._latest_long, self._barriers()
        self._latest_long = step, barriers
        if any(s.may_be_evaluation and s.phase == pace.DATA for s in busy):
            return True
        if sum(t for s, t in busy.items() if s.phase in _OF_TRAINING) >= 0.75 * seconds:
            return False
        # With a barrier that other steps lack, the script means the others to wait.
        is_meant = 0 < barriers - barriers_before <= (step - before) / 2
        is_named = any(s.may_be_evaluation or s.phase == pace.PAUSE for s in busy)
        return is_meant or is_named or step - before > _RARE


def spans_of(slices: Sequence[Slice], has_gpu: bool) -> list[Span]:
    return [_span(slices[-length:], has_gpu) for length in _SPANS if length <= len(slices)]


def spent_in(
    slices: Sequence[Slice], frame_at: Callable[[str, int, str], Frame]
) -> tuple[list[Spent], list[Spent]]:
    """The shares of the time by phase, and at the lines that take longest."""
    whole = sum(part.seconds for part in slices)
    sums: dict[tuple[str, Line | None], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for part in slices:
        for sample, seconds in part.times.items():
            for key in {(sample.phase, None), (sample.phase, sample.line)}:
                sums[key][0] += seconds
                sums[key][1] += 0.0 if sample.is_waiting else seconds
                sums[key][2] += seconds if sample.is_hosts_own else 0.0
    phases: list[Spent] = []
    lines: list[Spent] = []
    for (phase, line), parts in sorted(sums.items(), key=lambda item: -item[1][0]):
        shares = (round(seconds / whole, 4) for seconds in parts)
        if line is None:
            phases.append(Spent(phase, None, *shares))
        elif phase != pace.PAUSE and len(lines) < _MOST_LINES:
            lines.append(Spent(phase, frame_at(*line), *shares))
    return phases, lines


def _as_pause(times: Times) -> Times:
    paused: Times = defaultdict(float)
    for sample, seconds in times.items():
        is_blocked = sample.phase == pace.WAITING
        paused[sample if is_blocked else Sample(pace.PAUSE, None, sample.is_waiting)] += seconds
    return paused


def _step_time(slices: Sequence[Slice], is_training: bool) -> StepTime:
    steps, split = sum(part.steps for part in slices), dict.fromkeys(pace.PHASES, 0.0)
    for part in slices:
        for sample, seconds in part.times.items():
            split[sample.phase] += seconds / steps
    rounded = {phase: round(seconds, 6) for phase, seconds in split.items()}
    return StepTime(round(sum(split.values()), 6), rounded, is_training)


def _span(slices: Sequence[Slice], has_gpu: bool) -> Span:
    seconds = sum(part.seconds for part in slices)
    waiting = sum(part.waiting for part in slices) / (seconds or 1.0)
    host = _share(slices, [part.host for part in slices]) if has_gpu else None
    own = _share(slices, [part.own for part in slices])
    on_process = sum(part.on_process for part in slices) / (seconds or 1.0)
    steps = sum(part.steps for part in slices)
    return Span(round(seconds, 2), steps, round(waiting, 4), own, host, round(on_process, 4))


def _share(slices: Sequence[Slice], sums: Sequence[_Sums]) -> Share:
    """The part of the time of `slices` that `sums` hold, one for each slice."""
    whole, total = sum(part.seconds for part in slices), sum(part.seconds for part in sums)
    if not whole:
        return Share(0.0, 0.0, [None] * BLOCKS)
    per_step = total / sum(part.steps for part in slices)
    scatter = (
        sum(part.squared for part in sums)
        - 2 * per_step * sum(part.by_steps for part in sums)
        + per_step**2 * sum(part.steps_squared for part in slices)
    )
    blocks: list[float | None] = []
    for block in range(BLOCKS):
        chosen = slice(block * len(slices) // BLOCKS, (block + 1) * len(slices) // BLOCKS)
        seconds = sum(part.seconds for part in slices[chosen])
        blocks.append(round(sum(s.seconds for s in sums[chosen]) / seconds, 3) if seconds else None)
    return Share(round(total / whole, 4), round(max(scatter, 0.0) / whole**2, 8), blocks)
