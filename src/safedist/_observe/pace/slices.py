"""The samples of one slice of time, and the shares that several slices add up to. Pure."""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, DefaultDict, Sequence

from ..._frames import Frame
from ..._state import pace
from ..._state.pace import BLOCKS, Share, Span, Spent
from .sample import Line, Sample

Times = DefaultDict[Sample, float]

#: In slices. A small or a rare loss takes more than one window to tell from chance.
_SPANS = (6, 9, 12, 18, 30, 48)
_MOST_LINES = 10


class _Sums:
    """Of some time in each run of steps that the samples could tell apart."""

    def __init__(self) -> None:
        self.seconds = self.squared = self.by_steps = 0.0

    def add(self, seconds: float, steps: int) -> None:
        self.seconds += seconds
        self.squared += seconds * seconds
        self.by_steps += seconds * steps


class Slice:
    """The steps that have ended in it."""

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


def spans_of(slices: Sequence[Slice], has_gpu: bool) -> list[Span]:
    return [_span(slices[-length:], has_gpu) for length in _SPANS if length <= len(slices)]


def spent_in(
    slices: Sequence[Slice], frame_at: Callable[[str, int, str], Frame]
) -> tuple[list[Spent], list[Spent]]:
    """By phase, and at the lines that take longest."""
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


def _span(slices: Sequence[Slice], has_gpu: bool) -> Span:
    seconds = sum(part.seconds for part in slices)
    waiting = sum(part.waiting for part in slices) / (seconds or 1.0)
    host = _share(slices, [part.host for part in slices]) if has_gpu else None
    own = _share(slices, [part.own for part in slices])
    on_process = sum(part.on_process for part in slices) / (seconds or 1.0)
    steps = sum(part.steps for part in slices)
    return Span(round(seconds, 2), steps, round(waiting, 4), own, host, round(on_process, 4))


def _share(slices: Sequence[Slice], sums: Sequence[_Sums]) -> Share:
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
