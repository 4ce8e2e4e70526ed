"""The findings on a job of which only the stacks are known: no groups and no counts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Iterator, Sequence

from ..._base.frames import name_place
from ..._base.ranks import minority, name_ranks
from ..._base.text import capitalized, shorten
from ..._core.evidence import trail
from ..._core.evidence.trail import Place, Statement
from ..._core.snapshot import IN_NATIVE_CALL, MAY_WAIT_FOR_GPU, MOVING, STOPPED, Presence, Snapshot
from ..._core.waits.graph import Graph
from .. import kinds
from ..finding import CHECK_TRANSPORT, Fault, Finding, Words, numbers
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
from ..parting.mistakes import EVEN_BATCHES
from .dumps import USE_RUN

_MOST_SIDES = 3


@dataclass(frozen=True)
class Outside(Fault):
    """The ranks stand still, and wait for no other rank, while `waiting` do."""

    kind = kinds.RANK_STUCK
    waiting: Sequence[Snapshot]
    holdup: Holdup | None
    cycle: LockCycle | None

    def words(self) -> Words:
        if self.cycle:
            return Words(summary_of_cycle(self.cycle), advice_on_cycle(self.cycle))
        first = self.ranks[0]
        who = name_ranks(self.culprits, "stands", "stand")
        advice = f"If the job is hung, find out why rank {first.rank} does not get past that line."
        if first.activity == STOPPED:
            advice = f"A signal or a debugger has stopped rank {first.rank}: kill -CONT {first.pid}"
        advice = advice_on_holdup(self.holdup) if self.holdup else advice
        return Words(f"{who} still in no collective, while {_wait(self.waiting)}", advice)


@dataclass(frozen=True)
class Gone(Fault):
    """The ranks have finished, or are destroying their group, while `waiting` wait."""

    kind = kinds.RANK_EXITED
    waiting: Sequence[Snapshot]

    def words(self) -> Words:
        return Words(
            f"{name_ranks(self.culprits, 'has', 'have')} left the job, while {_wait(self.waiting)}",
            "If the job is hung, the others have made a collective more. If they are in a training "
            f"step, the numbers of batches are uneven. {EVEN_BATCHES}",
        )


@dataclass(frozen=True)
class Unproven(Finding):
    """A finding that stacks cannot prove. The `first` ranks lead the report, and are not blamed."""

    first: Sequence[int]
    waiting: Sequence[Snapshot]

    @property
    def suspects(self) -> list[int]:
        return list(self.first)


@dataclass(frozen=True)
class NobodyWaits(Unproven):
    """No rank that was seen waits for another."""

    def words(self) -> Words:
        return Words("no rank was seen to wait for another", "")


@dataclass(frozen=True)
class StillWorking(Unproven):
    """The `first` ranks run, while the others wait."""

    def words(self) -> Words:
        return Words(
            f"{name_ranks(self.first, 'keeps', 'keep')} running, while {_wait(self.waiting)}",
            f"Look again in a while. If nothing has changed, rank {self.first[0]} is slow, or is "
            "in a loop that does not end.",
        )


@dataclass(frozen=True)
class InUnknownCall(Unproven):
    """The `first` ranks sleep in native code, which may be a wait for a collective."""

    def words(self) -> Words:
        who = name_ranks(self.first, "stands", "stand")
        return Words(
            f"{who} still in native code, while {_wait(self.waiting)}",
            f"Start at the line of rank {self.first[0]}, unless it waits for a collective that was "
            f"issued before. {USE_RUN}",
        )


@dataclass(frozen=True)
class AllSeenWait(Unproven):
    """Every rank that was seen waits. The `first` ranks, if any, were not seen."""

    def words(self) -> Words:
        if self.first:
            return Words(
                f"{_wait(self.waiting)}, and {name_ranks(self.first, 'was', 'were')} not seen",
                "Run `safedist status --json --pid PID` on every host, and give the outputs to "
                "`safedist report`.",
            )
        return Words(
            f"{_wait(self.waiting)}, and no rank is missing",
            "If the job is hung, check that every rank passes the same sizes there and has made as "
            f"many steps. Otherwise a GPU hangs, or the transport has failed. {CHECK_TRANSPORT}",
        )


@dataclass(frozen=True)
class Apart(Unproven):
    """Every rank waits, but not at one line."""

    culprits_wait = True
    #: The ranks at each line, the smallest side first.
    sides: Sequence[Sequence[Snapshot]]
    #: A loop, the ranks that are in it, and those that are past it.
    uneven: tuple[Place, list[int], list[int]] | None
    kind: str = kinds.UNKNOWN

    def words(self) -> Words:
        if self.uneven:
            loop, inside, past = self.uneven
            return Words(
                f"{name_ranks(past, 'waits', 'wait')} after a loop in which "
                f"{name_ranks(inside, 'is', 'are')} still waiting",
                f"{capitalized(name_ranks(past))} seems to have run it fewer times. If it is a "
                f"loop over batches, their numbers are uneven. {EVEN_BATCHES}",
                [f"The loop is at {name_place(loop)}    {shorten(loop.code, 100)}"],
            )
        sides = [
            name_ranks(numbers(side)) + (f" in {side[0].waits[0].op}" if side[0].waits else "")
            for side in self.sides[:_MOST_SIDES]
        ]
        return Words(
            f"the ranks wait at different lines: {', and '.join(sides)}",
            "Stacks do not show the groups. If these calls are on one group, the ranks have taken "
            f"different paths, and their collectives do not match. {USE_RUN}",
        )


def find_in_stacks(snapshots: Sequence[Snapshot]) -> tuple[Finding, Graph]:
    graph = Graph({snapshot.rank: snapshot for snapshot in snapshots})
    return _find(snapshots, graph), graph


def _find(snapshots: Sequence[Snapshot], graph: Graph) -> Finding:
    seen = [s for s in snapshots if s.presence != Presence.UNSEEN]
    unseen = numbers(s for s in snapshots if s.presence == Presence.UNSEEN)
    waiting = [s for s in seen if s.waits or s.activity in (IN_NATIVE_CALL, MAY_WAIT_FOR_GPU)]
    if not any(s.waits or s.activity == MAY_WAIT_FOR_GPU for s in waiting) and (
        len(waiting) in (0, len(seen))
    ):
        return AllSeenWait(unseen, waiting) if waiting else NobodyWaits([], [])
    waiters = set(numbers(waiting))
    free = [s for s in seen if s.rank not in waiters and not s.has_left]
    moving = [s for s in free if s.activity == MOVING]
    # A rank that sleeps or waits for a lock may be waiting for one that works.
    if still := [s for s in free if s.activity == STOPPED or not moving]:
        return _outside(still, waiting, graph)
    if moving:
        return StillWorking(numbers(moving), waiting)
    if left := [s for s in seen if s.has_left]:
        return Gone(left, waiting)
    if unknown := [s for s in waiting if s.activity == IN_NATIVE_CALL]:
        return InUnknownCall(numbers(unknown), [s for s in waiting if s.waits])
    by_place = defaultdict(list)
    for snapshot in waiting:
        lines = tuple((frame.function, frame.line) for frame in snapshot.frames)
        by_place[lines].append(snapshot)
    if unseen or len(by_place) == 1:
        return AllSeenWait(unseen, waiting)
    sides = sorted(by_place.values(), key=len)
    uneven = len(sides) == 2 and (_past_loop(*sides) or _past_loop(*sides[::-1]))
    kind = kinds.COLLECTIVE_MISMATCH if uneven or all(s.waits for s in waiting) else kinds.UNKNOWN
    return Apart(minority(list(map(numbers, sides))), waiting, sides, uneven or None, kind)


def _outside(still: Sequence[Snapshot], waiting: Sequence[Snapshot], graph: Graph) -> Finding:
    waits = {snapshot.rank: snapshot.waits[0] for snapshot in waiting if snapshot.waits}
    holdups = holdups_of(still, graph, waits)
    if cycle := lock_cycle(holdups, graph):
        return Outside([graph.ranks[rank] for rank in cycle.holders], waiting, None, cycle)
    blamed = behind_locks(still, holdups, graph)
    return Outside(blamed, waiting, next(iter(holdups_of(blamed[:1], graph, waits)), None), None)


def _past_loop(
    inside: Sequence[Snapshot], past: Sequence[Snapshot]
) -> tuple[Place, list[int], list[int]] | None:
    """The loop that one side is in and the other is past, if no condition can have parted them."""
    mine, theirs = inside[0].trail, past[0].trail
    if mine is None or theirs is None or mine.here is None or theirs.here is None:
        return None
    pairs = zip(mine.stack(mine.here), theirs.stack(theirs.here))
    one, other = next(((a, b) for a, b in pairs if a.line != b.line), (None, None))
    if one is None or other is None or one.function != other.function:
        return None
    for function in mine.functions:
        if (function.file, function.name) == (one.file, one.function):
            around = [list(_around(function.body, place.line)) for place in (one, other)]
            own = [[s for s in side if s not in rest] for side, rest in (around, around[::-1])]
            own = [[s for s in side if s.kind != trail.WITH] for side in own]
            is_plain = all(statement.kind == trail.PLAIN for statement in own[1])
            loop = next(iter(own[0]), None)
            if loop and loop.kind in trail.LOOPS and is_plain and loop.end < other.line:
                place = Place(one.file, loop.line, one.function, loop.code)
                return place, numbers(inside), numbers(past)
    return None


def _around(statements: Sequence[Statement], line: int) -> Iterator[Statement]:
    """The statements that enclose `line`, outermost first."""
    for statement in statements:
        if statement.line <= line <= statement.end:
            yield statement
            for arm in statement.arms:
                yield from _around(arm, line)


def _wait(waiting: Sequence[Snapshot]) -> str:
    ranks, ops = numbers(waiting), {s.waits[0].op if s.waits else "" for s in waiting}
    if "" in ops:
        return f"{name_ranks(ranks, 'seems', 'seem')} to wait"
    return name_ranks(ranks, "waits", "wait") + (f" in {ops.pop()}" if len(ops) == 1 else "")
