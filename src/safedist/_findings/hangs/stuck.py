"""Ranks that do not come to the call in which the others wait."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

from ..._base.frames import name_place
from ..._base.ranks import name_ranks
from ..._base.text import shorten
from ..._core.evidence import obstacle
from ..._core.snapshot import Snapshot, Wait
from .. import causes, kinds
from ..finding import Fault, Finding, Words, advice_on, have_waited, more_time
from ..obstacles.holdups import (
    Holdup,
    LockCycle,
    advice_on_cycle,
    advice_on_holdup,
    behind_locks,
    holdups_of,
    lock_cycle,
    summary_of_cycle,
)
from ..parting.mistakes import StalledLoader, stalled_loader
from .hang import Hang, live_among

#: No machine can make a rank wait for one of these.
_OWN_OBSTACLES = (obstacle.PROMPT, obstacle.DEBUGGER, obstacle.FORKED_LOCK)


@dataclass(frozen=True)
class Stuck(Fault):
    """The ranks answer, and do not come to the call in which the others wait.

    For a special case, subclass this and narrow what `find` returns. A rule that only came before
    it would hide the locks and loaders that it finds.
    """

    waits: Mapping[int, Wait]
    loader: StalledLoader | None
    #: What the first culprit is stuck on, and a lock of its for which a late rank waits.
    holdup: Holdup | None = None
    awaited_lock: Holdup | None = None
    #: With a cycle it is a deadlock, and the culprits are those that wait with the lock in hand.
    cycle: LockCycle | None = None
    kind: str = kinds.RANK_STUCK
    culprits_wait: bool = False

    @property
    def cause(self) -> str:
        if holdup := self.holdup:
            locks_itself = any(h.is_rank_itself and h.rank == holdup.rank for h in holdup.holders)
            if holdup.obstacle.kind in _OWN_OBSTACLES or locks_itself:
                return causes.CODE
        return super().cause

    @classmethod
    def find(cls, hang: Hang) -> Finding | None:
        live, graph, waits = live_among(hang.to_blame), hang.graph, hang.waits
        if not live:
            return None
        holdups = holdups_of(live, graph, waits)
        if cycle := lock_cycle(holdups, graph):
            holders = [graph.ranks[rank] for rank in cycle.holders]
            return cls(holders, waits, None, cycle=cycle, kind=kinds.DEADLOCK, culprits_wait=True)
        blamed = behind_locks(live, holdups, graph)
        holdup = next(iter(holdups_of(blamed[:1], graph, waits)), None)
        awaited_lock = next((h for h in holdups if blamed[0].rank in h.holding_ranks), None)
        return cls(blamed, waits, stalled_loader(blamed[0]), holdup, awaited_lock)

    def words(self) -> Words:
        if self.cycle:
            return Words(summary_of_cycle(self.cycle), advice_on_cycle(self.cycle))
        culprits, may_be_slow = self.culprits, self.holdup is None or self.holdup.may_be_slow
        summary = (
            f"{name_ranks(culprits, 'is', 'are')} stuck, and {have_waited(self.waits, culprits)}"
        )
        if_slow = f"If it is only slow, {more_time(self.waits)}" if may_be_slow else ""
        return Words(summary, advice_on_stuck(self, if_slow))


def advice_on_stuck(found: Stuck, if_healthy: str) -> str:
    holdup = found.holdup
    known = f"{advice_on(found.loader)} {advice_on_holdup(holdup) if holdup else ''}".strip()
    advice = known or f"Find out why rank {found.ranks[0].rank} does not get past that line."
    advice = f"{advice}{_on_dead_thread(found.ranks[0])} {if_healthy}".rstrip()
    if lock := found.awaited_lock:
        advice += f" It holds the lock on {lock.obstacle.target}, for which rank {lock.rank} waits."
    return advice


def _on_dead_thread(rank: Snapshot) -> str:
    """A sentence on a thread that an exception has ended. Nothing shows that it is the cause."""
    if (error := rank.clues.thread_error) is None:
        return ""
    place = f" at {name_place(error.frames[0])}" if error.frames else ""
    headline = shorten(" ".join(error.headline.split()), 200)
    return f" One of its threads has died{place} ({headline})."


@dataclass(frozen=True)
class Frozen(Fault):
    """The ranks are waited for, and do not answer."""

    kind = kinds.RANK_FROZEN
    waits: Mapping[int, Wait]

    @classmethod
    def find(cls, hang: Hang) -> Finding | None:
        # A silent rank of which nothing is known may be waiting with the GIL held.
        behind = [s for s in hang.to_blame if s.positions]
        if behind or len(hang.to_blame) == 1:
            return cls(behind or hang.to_blame, hang.waits)
        return None

    def words(self) -> Words:
        culprits, first = self.culprits, self.ranks[0]
        summary = (
            f"{name_ranks(culprits, 'shows', 'show')} no sign of life, "
            f"and {have_waited(self.waits, culprits)}"
        )
        return Words(summary, advice_on_frozen(first))


def advice_on_frozen(rank: Snapshot) -> str:
    if rank.positions:
        return (
            f"Rank {rank.rank}'s process exists, but it is stopped or C code holds its GIL. Find "
            "out what it does at or after the line shown."
        )
    return (
        f"Rank {rank.rank} is dead, stopped, cut off, or in C code that holds the GIL. "
        f"Look at {rank.host} and its log."
    )
