"""What the findings on ranks that took different paths share, and what takes their place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Sequence

from ..._base.frames import frame_line
from ..._base.ranks import minority, name_ranks
from ..._base.text import shorten
from ..._core.snapshot import Error
from .. import kinds
from ..case import Case
from ..finding import Fault, Finding, Words
from .explain import WhyParted


@dataclass(frozen=True)
class Divergence(Finding):
    """The ranks took different paths. Unless a branch sets some apart, the minority is blamed."""

    culprits_wait = True
    #: The ranks on each path.
    sides: Sequence[Collection[int]]
    why: WhyParted

    @property
    def culprits(self) -> list[int]:
        return sorted(self.why.set_apart) or minority(self.sides)


@dataclass(frozen=True)
class BlockedInHandler(Fault):
    """The ranks have raised an exception whose handler waits in a call that others do not make."""

    kind = kinds.RANK_CRASHED
    culprits_wait = True

    def words(self) -> Words:
        first = self.ranks[0]
        error = first.handling or Error("an error", "", [])
        headline = shorten(error.headline.partition("\n")[0], 160)
        lines = [f"rank {first.rank} raised it at", *(f"    {frame_line(f)}" for f in error.frames)]
        return Words(
            f"{name_ranks(self.culprits)} raised {headline}, and then blocked while handling it",
            f"Fix the exception on rank {first.rank}; the full report has its traceback. It stayed "
            "hidden because an `except` or `finally` block makes a collective that the other ranks "
            "do not make. Take that call out of the block.",
            lines,
        )


def in_handler(case: Case, sides: Sequence[Collection[int]]) -> Finding | None:
    """The exception that led some of the ranks astray. None if all of them are handling one."""
    involved = [case.ranks[rank] for side in sides for rank in side]
    handling = [snapshot for snapshot in involved if snapshot.handling and not snapshot.gone]
    return BlockedInHandler(handling) if 0 < len(handling) < len(involved) else None
