"""A job whose steps take longer than they used to."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Sequence

from .._state import pace
from .._state.pace import BLOCKS, Spent
from .excess import Excess, average, difference

_MUCH_SLOWER = 1.3


@dataclass(frozen=True)
class Stretch:
    """Some steps in a row, of one rank."""

    step_seconds: float
    is_training: bool
    phases: Sequence[Spent]
    lines: Sequence[Spent]

    @property
    def without_pauses(self) -> float:
        paused = sum(spent.total for spent in self.phases if spent.phase == pace.PAUSE)
        return self.step_seconds * (1 - paused)


@dataclass(frozen=True)
class Slowdown:
    """The seconds of a step, then and now."""

    before: float
    now: float
    is_training: bool
    excess: Excess

    @property
    def loss(self) -> float:
        return 1 - self.before / self.now


class Past:
    """Owns the latest stretches, and the best run of them so far."""

    def __init__(self) -> None:
        self._latest: deque[Stretch] = deque(maxlen=BLOCKS)
        self._best: list[Stretch] = []

    def add(self, stretch: Stretch) -> None:
        if self._latest and self._latest[-1].is_training != stretch.is_training:
            self._latest.clear()
            self._best = []
        # One that is mostly pause says little of the steps.
        if stretch.without_pauses > stretch.step_seconds / 2:
            self._latest.append(stretch)
        is_full = len(self._latest) == BLOCKS
        if is_full and (not self._best or _slowest(self._latest) < _slowest(self._best)):
            self._best = list(self._latest)

    def slowdown(self) -> Slowdown | None:
        """Even the quickest of the latest stretches is much slower than any of the best run."""
        latest, best = list(self._latest), self._best
        if not best or min(s.without_pauses for s in latest) < _MUCH_SLOWER * _slowest(best):
            return None
        before, now = (median(s.without_pauses for s in run) for run in (best, latest))
        excess = difference(_profile(latest, 1.0), _profile(best, before / now))
        return Slowdown(before, now, latest[-1].is_training, excess)


def _slowest(run: Sequence[Stretch]) -> float:
    return max(stretch.without_pauses for stretch in run)


def _profile(run: Sequence[Stretch], scale: float) -> list[Spent]:
    spent = average([[*stretch.phases, *stretch.lines] for stretch in run], scale)
    return [part for part in spent if part.phase != pace.PAUSE]
