"""The findings of the stall timeout, and the notices on idle ranks that come before it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Sequence

from ..._base.durations import format_duration
from ..._base.frames import name_place
from ..._base.ranks import name_ranks
from ..._base.timing import SETTLED
from ..._core.snapshot import Announcement, Snapshot
from ..._core.waits.graph import Graph
from .. import kinds
from ..finding import Finding, Words, advice_on, it_or_them, numbers
from ..hangs.stuck import Stuck, advice_on_stuck
from ..obstacles.holdups import Holdup, advice_on_holdup
from ..parting.mistakes import StalledLoader
from ..rank_groups import describe, group_ranks
from .stalls import Stall

_IF_MEANT = "If such a pause is meant, raise stall_timeout or SAFEDIST_STALL_TIMEOUT."


@dataclass(frozen=True)
class IdleTooLong(Stuck):
    """Others wait for `ranks`, which have been idle for the stall timeout."""

    def words(self) -> Words:
        waiters = self.waits.keys() - self.culprits
        summary = f"{_idle_for(self.ranks)} while {name_ranks(waiters)} waited {_limit(self.ranks)}"
        return Words(summary, advice_on_stuck(self, _IF_MEANT))


@dataclass(frozen=True)
class NoProgress(Finding):
    """All `ranks` that are left have been idle for the stall timeout."""

    kind = kinds.NO_PROGRESS
    ranks: Sequence[Snapshot]
    world_size: int
    #: What the first of them is stuck on.
    loader: StalledLoader | None
    holdup: Holdup | None

    @property
    def suspects(self) -> list[int]:
        return numbers(self.ranks)

    def words(self) -> Words:
        summary = f"{_all_idle(self.ranks, self.world_size)} {_limit(self.ranks)}"
        known = f"{advice_on(self.loader)} {advice_on_holdup(self.holdup) if self.holdup else ''}"
        advice = known.strip() or "Find out what the lines above are waiting for."
        return Words(summary, f"{advice} {_IF_MEANT}")


def waited_for(ranks: Sequence[Snapshot], waiters: Collection[int]) -> str:
    """The summary of the notice on a wait for idle ranks."""
    return f"{_idle_for(ranks)}, and {name_ranks(waiters, 'waits', 'wait')} for {it_or_them(ranks)}"


def whole_job(stall: Stall, graph: Graph) -> Announcement:
    """The notice on a job in which every rank is idle."""
    limit = stall.ranks[0].stall_timeout
    outlook = "safedist lets that go on, since no stall timeout is set"
    if limit is not None:
        outlook = (
            f"that is a failure in {format_duration(limit - stall.seconds)} {_limit(stall.ranks)}"
        )
    lines = [f"{_all_idle(stall.ranks, len(graph.ranks))}; {outlook}"]
    lines += [f"  {line}" for line in describe(group_ranks(graph, numbers(stall.ranks)))]
    places = sorted({name_place(s.frames[0]) for s in stall.ranks if s.frames})
    fields = {"seconds": stall.seconds}
    return Announcement(f"stall {places[:8]}", "stall", "\n".join(lines), fields)


def idle_ranks(ranks: Sequence[Snapshot]) -> str:
    """A sentence on the idle ones among `ranks`, for `safedist status`. Empty if none is idle."""
    idle = [snapshot for snapshot in ranks if snapshot.idle >= SETTLED]
    if not idle:
        return ""
    shortest, longest = (format_duration(pick(s.idle for s in idle)) for pick in (min, max))
    return _idle_for(idle) + ("." if shortest == longest else f" to {longest}.")


def _idle_for(ranks: Sequence[Snapshot]) -> str:
    seconds = format_duration(min(snapshot.idle for snapshot in ranks))
    return f"{name_ranks(numbers(ranks), 'has', 'have')} been idle for {seconds}"


def _all_idle(ranks: Sequence[Snapshot], world_size: int) -> str:
    who = "every rank" if len(ranks) == world_size else "every rank that is left"
    seconds = format_duration(min(snapshot.idle for snapshot in ranks))
    return f"{who} has been idle for {seconds}, and none is seen to wait for another"


def _limit(ranks: Sequence[Snapshot]) -> str:
    return f"(stall timeout {format_duration(max(s.stall_timeout or 0.0 for s in ranks))})"
