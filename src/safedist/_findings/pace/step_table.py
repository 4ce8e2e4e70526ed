"""Each rank's step time and its split, as rows of text."""

from __future__ import annotations

from typing import Collection, Sequence

from ..._core.evidence import pace
from ..._core.evidence.pace import StepTime
from ..._core.snapshot import Snapshot
from .excess import short_time

_MOST_ROWS = 16


def step_table(ranks: Sequence[Snapshot], first: Collection[int]) -> list[str]:
    """The rows. Of a large job they show the `first` ranks, and those that wait least and most."""
    timed = {s.rank: s.step_time for s in ranks if s.step_time and s.step_time.seconds}
    if not timed:
        return []
    order = sorted(timed, key=lambda rank: (rank not in first, share(timed[rank], pace.WAITING)))
    shown = sorted({*order[: _MOST_ROWS - 4], *order[-4:]})
    phases = [phase for phase in pace.PHASES if any(share(timed[rank], phase) for rank in shown)]
    unit = "step" if any(timing.is_training for timing in timed.values()) else "call"
    rows = [["rank", unit, *phases]]
    for rank in shown:
        shares = (f"{share(timed[rank], phase):.0%}" for phase in phases)
        rows.append([str(rank), short_time(timed[rank].seconds), *shares])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    rest = len(timed) - len(shown)
    return [*lines, f"... and {rest} more, all in --json"] if rest else lines


def share(timing: StepTime, phase: str) -> float:
    return timing.split.get(phase, 0.0) / timing.seconds
