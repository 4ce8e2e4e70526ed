"""Which waits of a failed job are ended, and when the ranks that do not wait may follow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Mapping, Sequence

from .._core.ending import door_for
from .._state.snapshot import BROKEN, DEAD, LIVE, RUNNING, Snapshot, Wait
from .case import Case
from .graph import WaitSet
from .states import is_over

#: How often a proven hang is judged anew: while its ranks are measured, and while one is at work.
_SOON, _LATER = 0.4, 2.0


@dataclass(frozen=True)
class Ending:
    """What the ranks of a failed job should do."""

    #: A wait has outlasted its timeout, or idleness the stall timeout.
    is_overdue: bool
    #: The waits that are to end as they would at their timeouts, by rank.
    waits: Mapping[int, Sequence[Wait]] = field(default_factory=dict)
    #: By how many seconds those timeouts are brought forward.
    hurry: float = 0.0
    #: The ranks that put off the end of a proven hang, and the seconds until torch would end it.
    awaited: Sequence[Snapshot] = ()
    seconds_left: float = 0.0
    #: Seconds until that should be considered again.
    recheck: float | None = None


def decide_ending(case: Case) -> Ending:
    if case.stall is not None:
        waits = _unfinished(case, case.stall.wait_sets)
        left = (w.timeout - w.seconds for own in waits.values() for w in own if w.timeout)
        return Ending(True, waits, hurry=max(min(left, default=0.0), 0.0))
    waits = _unfinished(case, case.overdue)
    if any(wait.has_expired for own in waits.values() for wait in own):
        # A frozen rank cannot end its own wait, so the others must not wait for that.
        return Ending(True, {r: own for r, own in waits.items() if case.ranks[r].presence == LIVE})
    return _early_ending(case)


def have_waiters_gone(case: Case) -> bool:
    """Whether no rank is left that has met an error, or is about to, and may still be saving."""
    waiting = _unfinished(case, case.overdue).keys()
    return not any(
        (snapshot.rank in waiting or snapshot.error or snapshot.has_failed)
        and not case.states[snapshot.rank].is_quiet
        for snapshot in case.ranks.values()
        if snapshot.presence == LIVE
    )


def _early_ending(case: Case) -> Ending:
    proof = case.proof
    door = proof and door_for(proof, case.states)
    if proof is None or door is None:
        return Ending(False, recheck=_SOON if case.claim and proof is None else None)
    awaited = [case.ranks[rank] for rank in door.awaited]
    if any(map(_has_set_off_launcher, case.ranks.values())):
        awaited = [snapshot for snapshot in awaited if snapshot.presence == LIVE]
    if awaited:
        at_work = [
            s for s in awaited if s.at_work or s.presence != LIVE or s.rank not in proof.waits
        ]
        recheck = _LATER if at_work else _SOON
        return Ending(False, awaited=at_work, seconds_left=door.seconds_left, recheck=recheck)
    keys = {(rank, wait.key) for rank, own in proof.waits.items() for wait in own}
    waits = {r: [w for w in case.ranks[r].waits if (r, w.key) in keys] for r in proof.waits}
    return Ending(False, waits, door.seconds_left, recheck=_LATER)


def _has_set_off_launcher(snapshot: Snapshot) -> bool:
    """After a failed exit or NCCL's error, waiting for a rank that is unheard of saves nothing."""
    is_aborting = any(wait.evidence == BROKEN and wait.runs_on_device for wait in snapshot.waits)
    has_died = snapshot.presence == DEAD and snapshot.phase == RUNNING
    return is_aborting or has_died or (snapshot.has_failed and is_over(snapshot))


def _unfinished(case: Case, wait_sets: Iterable[WaitSet]) -> dict[int, list[Wait]]:
    """Only evidence that a call has not completed may end the job."""
    found: dict[int, list[Wait]] = {}
    for wait_set in wait_sets:
        for rank, wait in wait_set.waits.items():
            if case.ranks[rank].can_wait and case.graph.is_unfinished(wait, wait_set):
                found.setdefault(rank, []).append(wait)
    return found
