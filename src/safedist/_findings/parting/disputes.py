"""Mismatches and deadlocks: ranks took different paths, so that no wait could end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Mapping, Sequence

from ..._base.frames import frame_line, name_place
from ..._base.ranks import minority, name_ranks
from ..._base.text import shorten, table
from ..._base.timing import SETTLED
from ..._core import history
from ..._core.snapshot import DDP_CONSTRUCTOR, Error, Snapshot, Wait
from ..._core.waits.deadlock import Deadlock, likely_deadlock
from ..._core.waits.mismatch import Mismatch
from .. import kinds
from ..case import Case
from ..finding import Fault, Finding, Words
from ..mistake import advice_on
from ..rank_groups import name_wait
from .divergence import Explanation, explain_absence, explain_mismatch
from .mistakes import SAME_ORDER, mistake_in_cycle
from .path_mistakes import Parted

_MOST_VARIANTS = 3
_MOST_ROWS = 7
_MOST_STEPS = 6


@dataclass(frozen=True)
class Divergence(Finding):
    """The ranks took different paths. Unless a branch sets some apart, the minority is blamed."""

    culprits_wait = True
    #: The ranks on each path.
    sides: Sequence[Collection[int]]
    why: Explanation

    @property
    def culprits(self) -> list[int]:
        return sorted(self.why.set_apart) or minority(self.sides)


@dataclass(frozen=True)
class Mismatched(Divergence):
    """The sides issued different calls at one place of a group."""

    kind = kinds.COLLECTIVE_MISMATCH
    mismatch: Mismatch
    states: Mapping[int, Snapshot]

    def words(self) -> Words:
        shown = self.mismatch.smallest_first()[-_MOST_VARIANTS:]
        issued = "issued new_group of ranks" if self.mismatch.is_in_new_group else "issued"
        sides = [f"{name_ranks(members)} {issued} {what}" for what, members in shown]
        summary = f"{sides[0]} where {' and '.join(sides[1:])}"
        if len(self.sides) > _MOST_VARIANTS:
            summary += f", among {len(self.sides)} different calls"
        witnesses = [min(members) for _, members in shown]
        if self.mismatch.is_in_new_group:
            made = (_where_made(self.mismatch.group, self.states[rank]) for rank in witnesses)
            return Words(summary, advice_on(self.why.mistake), list(filter(None, made)), witnesses)
        advice = advice_on(self.why.mistake) or SAME_ORDER
        if self.why.parting and self.why.parting.branches:
            return Words(summary, advice, _calls_gone_by(self), witnesses)
        headings = [name_ranks(members) for _, members in shown]
        lines = _side_by_side(self.mismatch, headings, [self.states[rank] for rank in witnesses])
        return Words(summary, advice, lines, witnesses)


@dataclass(frozen=True)
class Deadlocked(Divergence):
    """Each step of the cycle waits for some rank of the next."""

    kind = kinds.DEADLOCK
    cycle: Sequence[Mapping[int, Wait]]
    states: Mapping[int, Snapshot]
    #: Where it is only likely: a rank, and the thread of it that could still break the cycle.
    helper: tuple[int, str] | None = None

    def words(self) -> Words:
        cycle, lines = self.cycle, ["The cycle:"]
        for step, following in list(zip(cycle, [*cycle[1:], cycle[0]]))[:_MOST_STEPS]:
            rank, wait = min(step.items())
            doing = name_wait(self.states[rank], wait)
            awaited = name_ranks(following if wait.peer is None else [wait.peer])
            lines.append(f"    {name_ranks(step, 'waits', 'wait')} for {awaited} {doing}")
        if len(cycle) > _MOST_STEPS:
            lines.append(f"    ... and {len(cycle) - _MOST_STEPS} more steps")
        if self.helper:
            rank, thread = self.helper
            lines.append(f"On rank {rank}, {thread} could still break it.")
        advice = advice_on(self.why.mistake) or (
            "Each rank is blocked in one call, and so never reaches the call in which another "
            "waits. Make these calls on all members, and in the same order on every rank."
        )
        involved = [rank for side in self.sides for rank in side]
        return Words(f"{name_ranks(involved)} wait for each other in a cycle", advice, lines)


@dataclass(frozen=True)
class CrossedGroups(Divergence):
    """Two sides gave their GPUs the calls of two groups in opposite order."""

    kind = kinds.DEADLOCK

    def words(self) -> Words:
        one, other = map(name_ranks, self.sides)
        return Words(
            f"{one} and {other} issued collectives on two groups in opposite order, and neither "
            "completes",
            "On NCCL even asynchronous calls can block each other. Use one order on every rank.",
        )


@dataclass(frozen=True)
class BlockedInHandler(Fault):
    """They have raised an exception, and its handler waits in a call that others do not make."""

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


def proven_dispute(case: Case) -> Finding | None:
    for mismatch in case.mismatches:
        if mismatch.proven:
            return mismatched(case, mismatch)
    return deadlocked(case, case.deadlock) if case.deadlock else None


def likely_dispute(case: Case) -> Finding | None:
    for mismatch in case.mismatches:
        if mismatch.is_complete and max(w.seconds for w in mismatch.waits.values()) >= SETTLED:
            return mismatched(case, mismatch)
    likely = likely_deadlock(case.graph)
    if likely is None or case.has_tied_deadlock:
        return None
    involved = (case.ranks[rank] for step in likely.cycle for rank in step)
    helper = next(((s.rank, s.helpers[0]) for s in involved if s.helpers), None)
    return deadlocked(case, likely, helper)


def mismatched(case: Case, mismatch: Mismatch) -> Finding:
    sides = [ranks for _, ranks in mismatch.smallest_first()]
    why = explain_mismatch(case.graph, mismatch)
    return in_handler(case, sides) or Mismatched(sides, why, mismatch, case.ranks)


def deadlocked(case: Case, deadlock: Deadlock, helper: tuple[int, str] | None = None) -> Finding:
    sides = [list(step) for step in deadlock.cycle]
    waits = {rank: wait for step in deadlock.cycle for rank, wait in step.items()}
    wait_sets = [
        wait_set
        for wait_set in case.graph.wait_sets
        if any(wait_set.waits.get(rank) is wait for rank, wait in waits.items())
    ]
    late = [rank for rank, s in case.ranks.items() if not s.gone and not case.graph.wait_of(rank)]
    why = explain_absence(case.graph, wait_sets, waits, late)
    is_hidden = isinstance(why.mistake, Parted) and why.mistake.hidden is not None
    if not is_hidden and (mistake := mistake_in_cycle({wait.op for wait in waits.values()})):
        why = why._replace(mistake=mistake)
    if why.parting is None or why.parting.enclosed is None:
        why = why._replace(set_apart=())  # the cycle knows better who is only a bystander
    return in_handler(case, sides) or Deadlocked(sides, why, deadlock.cycle, case.ranks, helper)


def in_handler(case: Case, sides: Sequence[Collection[int]]) -> Finding | None:
    """An exception comes first, unless every rank is handling one."""
    involved = [case.ranks[rank] for side in sides for rank in side]
    handling = [snapshot for snapshot in involved if snapshot.handling and not snapshot.gone]
    return BlockedInHandler(handling) if 0 < len(handling) < len(involved) else None


def _calls_gone_by(found: Mismatched) -> list[str]:
    """Where all ranks have come to DDP's constructor, no rank's own line shows the call."""
    if DDP_CONSTRUCTOR not in found.mismatch.variants or found.why.parting is None:
        return []
    return [
        f"{name_ranks(side.ranks)} called {side.mark.op} at {frame_line(side.own_place)}"
        for side in found.why.parting.sides
        if side.mark and side.own_place and not side.has_gone_on
    ]


def _where_made(group: str, side: Snapshot) -> str:
    """Groups of one name can connect crosswise, so that the ranks block only further on."""
    name = group.rpartition("-")[0] + "-"
    calls = [c for c in side.calls if c.op == "new_group" and c.group.startswith(name)]
    if not calls or not calls[-1].site or any(wait.op == "new_group" for wait in side.waits):
        return ""
    return f"rank {side.rank} made the group at {frame_line(calls[-1].site)}"


def _side_by_side(found: Mismatch, headings: list[str], sides: Sequence[Snapshot]) -> list[str]:
    """The collectives from the last on which the sides agreed, in call and in line."""
    columns = [_cells(found, side) for side in sides]
    places = [
        place
        for place in range(max(found.place - 2 * _MOST_ROWS, 1), found.place + 1)
        if all(place in column for column in columns)
    ]
    parted = next((p for p in places if len({column[p] for column in columns}) > 1), found.place)
    shown = [place for place in places if place >= parted - 1]
    if len(shown) > _MOST_ROWS:
        shown = [*shown[:3], 0, *shown[4 - _MOST_ROWS :]]
    labels = {parted - 1: "same", parted: "parted", found.place: "blocks", 0: "..."}
    rows = [[labels.get(p, ""), *(column.get(p, "") for column in columns)] for p in shown]
    return table([["", *headings], *rows])


def _cells(found: Mismatch, side: Snapshot) -> dict[int, str]:
    record = history.read(side, found.group, found.by_position, with_ddp=True)
    lines = {
        call.position if found.by_position else call.number: name_place(call.site)
        for call in (*side.nearby_calls, *side.calls)
        if call.group == found.group and call.site and call.signature
    }
    places = range(max(found.place - 2 * _MOST_ROWS, 1), found.place + 1)
    return {
        place: shorten(f"{signature} at {lines[place]}" if place in lines else signature, 70)
        for place in places
        if (signature := record.at(place))
    }
