"""The words for ranks that took different paths: mismatches and deadlocks."""

from __future__ import annotations

from typing import Sequence

from .._diagnose import findings
from .._diagnose.mismatch import Mismatch
from .._frames import frame_line, name_place
from .._ranks import name_ranks
from .._state import history
from .._state.snapshot import DDP_CONSTRUCTOR, Error, Snapshot
from .._text import shorten, table
from .rank_groups import name_wait
from .wording import Words
from .wording_mistakes import SAME_ORDER, advice_on

_MOST_VARIANTS = 3
_MOST_ROWS = 7
_MOST_STEPS = 6


def mismatch(found: findings.Mismatched) -> Words:
    shown = found.mismatch.smallest_first()[-_MOST_VARIANTS:]
    issued = "issued new_group of ranks" if found.mismatch.is_in_new_group else "issued"
    sides = [f"{name_ranks(members)} {issued} {what}" for what, members in shown]
    summary = f"{sides[0]} where {' and '.join(sides[1:])}"
    if len(found.sides) > _MOST_VARIANTS:
        summary += f", among {len(found.sides)} different calls"
    witnesses = [min(members) for _, members in shown]
    if found.mismatch.is_in_new_group:
        made = (_where_made(found.mismatch.group, found.states[rank]) for rank in witnesses)
        return Words(summary, advice_on(found.why.mistake), list(filter(None, made)), witnesses)
    advice = advice_on(found.why.mistake) or SAME_ORDER
    if found.why.parting and found.why.parting.branches:
        return Words(summary, advice, _calls_gone_by(found), witnesses)
    headings = [name_ranks(members) for _, members in shown]
    lines = _side_by_side(found.mismatch, headings, [found.states[rank] for rank in witnesses])
    return Words(summary, advice, lines, witnesses)


def deadlock(found: findings.Deadlocked) -> Words:
    cycle, lines = found.cycle, ["The cycle:"]
    for step, following in list(zip(cycle, [*cycle[1:], cycle[0]]))[:_MOST_STEPS]:
        rank, wait = min(step.items())
        doing = name_wait(found.states[rank], wait)
        awaited = name_ranks(following if wait.peer is None else [wait.peer])
        lines.append(f"    {name_ranks(step, 'waits', 'wait')} for {awaited} {doing}")
    if len(cycle) > _MOST_STEPS:
        lines.append(f"    ... and {len(cycle) - _MOST_STEPS} more steps")
    if found.helper:
        rank, thread = found.helper
        lines.append(f"On rank {rank}, {thread} could still break it.")
    advice = advice_on(found.why.mistake) or (
        "Each rank is blocked in one call, and so never reaches the call in which another waits. "
        "Make these calls on all members, and in the same order on every rank."
    )
    involved = [rank for side in found.sides for rank in side]
    return Words(f"{name_ranks(involved)} wait for each other in a cycle", advice, lines)


def left_behind(found: findings.LeftBehind) -> Words:
    callers, others = map(name_ranks, found.sides)
    summary = f"only {callers} called {found.call.op}, and {others} went on without it"
    return Words(summary, advice_on(found.why.mistake) or SAME_ORDER)


def blocked_in_handler(found: findings.BlockedInHandler) -> Words:
    first = found.ranks[0]
    error = first.handling or Error("an error", "", [])
    headline = shorten(error.headline.partition("\n")[0], 160)
    lines = [f"rank {first.rank} raised it at", *(f"    {frame_line(f)}" for f in error.frames)]
    return Words(
        f"{name_ranks(found.culprits)} raised {headline}, and then blocked while handling it",
        f"Fix the exception on rank {first.rank}; the full report has its traceback. It stayed "
        "hidden because an `except` or `finally` block makes a collective that the other ranks "
        "do not make. Take that call out of the block.",
        lines,
    )


def crossed(found: findings.CrossedGroups) -> Words:
    one, other = map(name_ranks, found.sides)
    return Words(
        f"{one} and {other} issued collectives on two groups in opposite order, and neither "
        "completes",
        "On NCCL even asynchronous calls can block each other. Use one order on every rank.",
    )


def _calls_gone_by(found: findings.Mismatched) -> list[str]:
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
