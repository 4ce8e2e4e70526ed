"""Samples, summed up by step and by slice of time. Pure: it is given the time."""

from __future__ import annotations

import math
import threading
from collections import defaultdict, deque
from statistics import median
from typing import Callable, Sequence

from ..._state import pace
from ..._state.pace import BLOCKS, StepTime
from .sample import Sample
from .slices import Slice, Times

_SLICES_KEPT = 8 * BLOCKS
_WARM_UP_STEPS = 2
#: A long step that comes no oftener than once in this many is taken for a checkpoint.
_RARE = 16
#: No checkpoint and no evaluation consists of these alone.
_OF_TRAINING = (pace.DATA, pace.GC, pace.BACKWARD, pace.OPTIMIZER)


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
        """The complete ones, which no longer change."""
        with self._lock:
            return list(self._complete)

    def usual_step(self) -> float:
        """In seconds, or 0 before the first has ended."""
        with self._lock:
            return median(self._step_seconds) if self._step_seconds else 0.0

    def step_time(self) -> StepTime | None:
        """Over the latest window in which steps were made."""
        with self._lock:
            latest = [s for s in (*self._complete, self._open) if s.steps][-BLOCKS:]
            return _step_time(latest, self.is_training) if latest else None

    def _count_other_steps(self, step: int, is_training: bool) -> None:
        """From the first backward pass on, a step is no longer a call."""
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
        """For the checkpoints and evaluations that the stack does not give away."""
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
