"""Ranks that have ended on an exception of their own."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..._base.ranks import name_ranks
from ..._base.text import shorten
from ..._core.snapshot import Phase, Snapshot
from .. import kinds
from ..case import Case
from ..finding import Fault, Finding, Words, advice_on
from ..parting.mistakes import UnusedParameters, unused_parameters
from .exited import left_while_awaited


@dataclass(frozen=True)
class Crashed(Fault):
    """The ranks ended on an exception of their own."""

    kind = kinds.RANK_CRASHED
    world_size: int
    mistake: UnusedParameters | None

    @classmethod
    def find(cls, case: Case) -> Finding | None:
        ranks = [s for s in case.ranks.values() if s.phase == Phase.CRASHED]
        # An exception that passed through `finally: destroy_process_group()` is the real story.
        ranks += [s for s in left_while_awaited(case) if s.error]
        return crashed(_where_it_arose(ranks, case), len(case.ranks)) if ranks else None

    def words(self) -> Words:
        culprits, first = self.culprits, self.ranks[0]
        headline = (
            shorten(first.error.headline.partition("\n")[0], 160) if first.error else "an error"
        )
        advice = advice_on(self.mistake) or (
            f"Fix the exception on rank {first.rank}; the full report has its traceback."
        )
        if len(culprits) < self.world_size:
            advice += " Any connection errors on other ranks are only a result of this crash."
        summary = f"{name_ranks(culprits)} crashed with {headline}"
        return Words(summary, advice)


def _where_it_arose(ranks: list[Snapshot], case: Case) -> list[Snapshot]:
    """The ranks on which the exceptions arose. One that has passed its own on may still run."""
    found = {}
    for crashing in ranks:
        for rank in (crashing.error and crashing.error.origins) or [crashing.rank]:
            if rank == crashing.rank or rank not in found:
                found[rank] = replace(case.ranks[rank], error=crashing.error)
    return [found[rank] for rank in sorted(found)]


def crashed(ranks: list[Snapshot], world_size: int) -> Crashed:
    return Crashed(ranks, world_size, unused_parameters(ranks[:1]))
