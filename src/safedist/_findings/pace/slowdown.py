"""A job whose steps take longer than they used to.

It is measured on the job's last rank, over at least 60 steps on each side, without any rank's
checkpoints and evaluations. The notice accuses nobody.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from statistics import median
from typing import Sequence

from ..._core.evidence import pace
from ..._core.evidence.pace import BLOCKS, Spent
from ..._core.snapshot import Announcement
from ..report import paragraph
from .excess import Excess, average, difference, lines_of_excess, name_excess, short_time
from .stragglers import BLIND_TO_GPUS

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
    """The seconds of a step, before and now, and where the extra time goes."""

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
        # A stretch that is mostly pause says little of the steps.
        if stretch.without_pauses > stretch.step_seconds / 2:
            self._latest.append(stretch)
        is_full = len(self._latest) == BLOCKS
        if is_full and (not self._best or _slowest(self._latest) < _slowest(self._best)):
            self._best = list(self._latest)

    def slowdown(self) -> Slowdown | None:
        """A slowdown, if every one of the latest stretches is much slower than the best run."""
        latest, best = list(self._latest), self._best
        if not best or min(s.without_pauses for s in latest) < _MUCH_SLOWER * _slowest(best):
            return None
        before, now = (median(s.without_pauses for s in run) for run in (best, latest))
        excess = difference(_profile(latest, 1.0), _profile(best, before / now))
        return Slowdown(before, now, latest[-1].is_training, excess)


def _slowest(run: Sequence[Stretch]) -> float:
    return max(stretch.without_pauses for stretch in run)


def _profile(run: Sequence[Stretch], scale: float) -> list[Spent]:
    """Where the time of `run` went, without its pauses."""
    spent = average([[*stretch.phases, *stretch.lines] for stretch in run], scale)
    return [part for part in spent if part.phase != pace.PAUSE]


def announcement(found: Slowdown, rank: int, world_size: int, sight: str) -> Announcement:
    what = "a step takes" if found.is_training else "from one collective to the next it takes"
    lines = [
        f"the job has become {found.now / found.before:.1f} times as slow: {what} "
        f"{short_time(found.now)}, and took {short_time(found.before)}",
        f"  rank {rank} spends the extra time {name_excess(found.excess, 'its')}",
        *lines_of_excess(found.excess),
    ]
    if sight != pace.ON_HOST and found.excess.of_host < found.loss / 2:
        blind = "" if sight == pace.GPU_TIMED else BLIND_TO_GPUS
        lines += paragraph("Also", f"Its host may only be waiting for the GPU there. {blind}")
    fields = {"before": round(found.before, 6), "now": round(found.now, 6)}
    return Announcement("slowdown", "slowdown", "\n".join(lines), fields, f"0-{world_size - 1}")
