"""Whom to show and to blame as absent from a wait. Nothing here proves anything."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

from ..._base.timing import SETTLED
from ..proof import has_issued
from ..snapshot import POINT_TO_POINT, Evidence, Presence, Snapshot, Wait, needs_everyone_in
from ..state import Demand, State


def absent_from(
    wait: Wait,
    waiter: Snapshot,
    others: Mapping[int, Snapshot],
    waits_of: Mapping[int, Sequence[Wait]],
) -> set[int]:
    """The members whose counts lack the call, or else those that are left by elimination."""
    demand = Demand(wait.group, frozenset(), tuple(wait.needs))
    absent, undecided = set(), []
    for rank, other in others.items():
        has_come = has_issued(State(other.issued), rank, demand)
        if has_come is False or (has_come is None and _has_no_record(other, wait)):
            absent.add(rank)
        elif has_come is None and other.presence != Presence.UNSEEN:
            undecided.append(other)
    if absent or not wait.is_known_unfinished:
        return absent
    outside = (s for s in undecided if not _may_be_inside(waits_of[s.rank], waiter.rank, wait))
    return {other.rank for other in outside if _would_have_ended_it(other, waiter, wait)}


def is_delayed(its_waits: Sequence[Wait], waiter: int, wait: Wait) -> bool:
    """Whether a member has issued its part, but its GPU has yet to get there."""
    if wait.meeting:
        return False
    on_group = [w for w in its_waits if w.group == wait.group and not w.meeting]
    if wait.op in POINT_TO_POINT:
        answers = (w for w in on_group if _answers(w, waiter, wait))
        return any(w.is_queued and w.ordinal <= wait.ordinal for w in answers)
    for theirs in on_group:
        if theirs.op not in POINT_TO_POINT and not is_later(theirs, wait):
            lags = theirs.has_begun is False and wait.has_begun is True
            if lags or theirs.is_queued:
                return True
    return False


def is_later(wait: Wait, than: Wait) -> bool:
    """Whether `wait` comes after `than` among the collectives of their group."""
    if wait.span.least and than.span.least:
        return than.span.is_below(wait.span.least)
    return 0 < than.number < wait.number


def _has_no_record(other: Snapshot, wait: Wait) -> bool:
    """Whether a member has not made the group yet, or is silent with nothing known of it."""
    if other.presence == Presence.UNSEEN or wait.group in other.positions:
        return False
    return (
        other.presence != Presence.SILENT
        or bool(other.positions)
        or wait.evidence != Evidence.ISSUED
    )


def _may_be_inside(its_waits: Sequence[Wait], waiter: int, wait: Wait) -> bool:
    inside = (w for w in its_waits if w.group == wait.group and w.evidence != Evidence.ISSUED)
    if wait.op in POINT_TO_POINT:
        return any(_answers(theirs, waiter, wait) for theirs in inside)
    return any(theirs.op not in POINT_TO_POINT and not theirs.meeting for theirs in inside)


def _would_have_ended_it(other: Snapshot, waiter: Snapshot, wait: Wait) -> bool:
    """Whether a member that is outside the call can hardly have done its part and moved on."""
    timeout = wait.timeout or waiter.positions[wait.group].timeout or math.inf
    if wait.evidence == Evidence.BROKEN or wait.seconds >= timeout:
        return True
    needs_it = wait.op in POINT_TO_POINT or needs_everyone_in(wait.op)
    return needs_it and not other.gone and wait.seconds >= SETTLED


def _answers(theirs: Wait, waiter: int, wait: Wait) -> bool:
    return theirs.op in POINT_TO_POINT and theirs.op != wait.op and theirs.peer in (waiter, None)
