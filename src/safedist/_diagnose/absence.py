"""Which members of a group a wait lacks."""

from __future__ import annotations

import math
from typing import Sequence

from .._state.snapshot import (
    BLOCKED,
    BROKEN,
    DDP_BACKWARD,
    ISSUED,
    POINT_TO_POINT,
    SILENT,
    STALLED,
    UNSEEN,
    Position,
    Snapshot,
    Wait,
    lead,
)


def is_absent(other: Snapshot, its_waits: Sequence[Wait], waiter: Snapshot, wait: Wait) -> bool:
    """Whether `other` has not come to the point at which `waiter` waits."""
    if other.presence == UNSEEN:
        return False
    if other.presence == SILENT and not other.positions:
        return wait.evidence != ISSUED  # nothing is known, so it is a suspect
    if wait.meeting:
        return other.meetings.get(wait.meeting, 0) < wait.number
    inside = [w for w in its_waits if w.group == wait.group and w.evidence != ISSUED]
    theirs = other.positions.get(wait.group)
    if wait.op in POINT_TO_POINT:
        return _lacks_answer(theirs, inside, waiter.rank, wait)
    return theirs is None or _lacks_collective(other, theirs, inside, waiter, wait)


def is_frozen_outside(other: Snapshot, wait: Wait) -> bool:
    """Whether a member cannot speak, and its black box shows that it does not wait in this call."""
    theirs = other.positions.get(wait.group)
    if other.presence != SILENT or theirs is None or not theirs.reached or not wait.last:
        return False
    if wait.op == DDP_BACKWARD:
        would_be_recorded = not theirs.is_in_backward
    else:
        would_be_recorded = bool(wait.number) or theirs.records_native_calls
    # Only a wait for a device can hold the GIL.
    return theirs.reached < wait.last and (would_be_recorded or theirs.semantics.wait_means_done)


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


def may_have_been_answered(waiter: Snapshot, wait: Wait, peers: Sequence[Snapshot]) -> bool:
    """For a send or recv that cannot be paired: whether the peers have issued enough for it.

    The waiter's snapshot may be older than theirs, so that they have since answered and left.
    """
    at = waiter.positions[wait.group]
    theirs = [peer.positions[wait.group] for peer in peers if wait.group in peer.positions]
    is_paired = wait.ordinal and all(their.transfers is not None for their in theirs)
    is_over = wait.evidence == BROKEN or wait.seconds >= (wait.timeout or at.timeout or math.inf)
    if wait.op not in POINT_TO_POINT or is_paired or is_over:
        return False
    mine = at.transfer_totals
    totals = [their.transfer_totals for their in theirs if their.transfer_totals is not None]
    if mine is None or len(totals) < len(theirs):
        return True
    if wait.peer is None:
        needed = sum(count for channel, count in mine.items() if channel.startswith("recv"))
    else:
        needed = mine.get(f"{wait.op} {wait.peer}", 0)
    if waiter.presence == SILENT:
        needed = max(needed, 1)  # its totals may be older than this call
    answers = [f"send {waiter.rank}"] if wait.op == "recv" else [f"recv {waiter.rank}", "recv None"]
    return 0 < needed <= sum(total.get(answer, 0) for total in totals for answer in answers)


def is_later(wait: Wait, than: Wait) -> bool:
    """For two waits in collectives of one group."""
    if wait.first and than.last:
        return wait.first > than.last
    return 0 < than.number < wait.number


def _answers(theirs: Wait, waiter: int, wait: Wait) -> bool:
    return theirs.op in POINT_TO_POINT and theirs.op != wait.op and theirs.peer in (waiter, None)


def _lacks_answer(theirs: Position | None, inside: list[Wait], waiter: int, wait: Wait) -> bool:
    if wait.ordinal and theirs is not None and theirs.transfers is not None:
        answer = "recv" if wait.op == "send" else "send"
        return theirs.transfers.get(f"{answer} {waiter} {wait.tag}", 0) < wait.ordinal
    if wait.evidence in (ISSUED, STALLED) and wait.ordinal and not wait.is_unfinished:
        return False  # it may have completed long ago
    return not any(_answers(w, waiter, wait) for w in inside)


def _lacks_collective(
    other: Snapshot, theirs: Position, inside: list[Wait], waiter: Snapshot, wait: Wait
) -> bool:
    mine = waiter.positions[wait.group]
    if mine.skewed:
        # The counts tell nothing, and the other one may have done its part and moved on.
        is_over = wait.evidence == BROKEN or wait.seconds >= (wait.timeout or math.inf)
        return is_over and wait.evidence != ISSUED and not inside
    # gloo may abort a rank in the middle of a step, and then the steps tell who was missing.
    is_victim = waiter.presence != SILENT and mine.semantics.wait_means_done
    is_replayed_step = wait.op == DDP_BACKWARD and wait.last and not _issued(mine)
    if is_replayed_step and _issued(theirs) and not is_victim:
        return _lacks_step(other, theirs, mine, wait, is_held=bool(inside))
    # A rank that has issued more since waits only for those that lack what it waits on.
    if wait.last and wait.counted and theirs.enqueued is not None:
        return theirs.enqueued < wait.last
    # A call that has not returned has its position too, unless it is several collectives.
    is_placed = wait.counted or (wait.number and wait.last >= _issued(mine))
    if is_placed and 0 < wait.last <= (_issued(theirs) or theirs.reached):
        return False
    is_past_it = 0 < wait.number <= theirs.calls < mine.calls
    if is_past_it and not wait.last and (wait.evidence == BLOCKED or wait.is_unfinished):
        return False
    if ahead := lead(mine, theirs):
        return ahead > 0
    is_in_count = wait.counted or (wait.number and 0 < wait.last <= _issued(mine))
    if is_in_count and mine.counter is not None and theirs.counter is not None:
        return False
    # The counts are level but may not include this call, so go by where the other one is.
    if wait.evidence == ISSUED or any(w.op not in POINT_TO_POINT and not w.meeting for w in inside):
        return False
    if wait.number:
        return theirs.calls < mine.calls
    return other.gone or theirs.semantics.wait_means_done


def _lacks_step(
    other: Snapshot, theirs: Position, mine: Position, wait: Wait, is_held: bool
) -> bool:
    """For a waiter that cannot speak. Its black box has where its step began, and not its end."""
    if not mine.is_in_backward:  # only earlier calls can hold it
        return _issued(theirs) < wait.first - 1
    has_skipped_it = theirs.owes_backward and not other.has_left
    has_stopped_in_it = theirs.is_in_backward and not is_held
    is_unfinished = theirs.steps <= mine.steps and (has_skipped_it or has_stopped_in_it)
    return _issued(theirs) < wait.first or is_unfinished


def _issued(at: Position) -> int:
    """0 where that is unknown."""
    return at.counter or at.enqueued or 0
