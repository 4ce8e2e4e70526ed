"""Which ranks a finding ends, and when. An abort is the last resort."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

from .._state.snapshot import BROKEN, Wait
from .._timing import margin_for
from .case import Case

#: How often the job is judged anew while work that is under way puts off an abort.
_RECHECK = 5.0


@dataclass(frozen=True)
class Ending:
    """What the ranks of a failed job should do."""

    #: A wait has outlasted its timeout, or idleness the stall timeout: every rank ends.
    is_overdue: bool
    #: The ranks that end now, each with its wait that can never finish.
    unfinishable: Mapping[int, Wait]
    #: The script would go on working after the error that torch raises.
    is_left_to_script: bool
    #: Seconds until an abort that was put off should be considered again.
    recheck: float | None


def decide_ending(case: Case) -> Ending:
    ranks, expired = case.ranks.values(), _expired_waits(case)
    unfinishable = case.graph.unfinishable(_disputed_waits(case))
    broken = [wait for snapshot in ranks for wait in snapshot.waits if wait.evidence == BROKEN]
    # One exit makes the launcher end all ranks, so what one of them still has to do holds for all.
    is_left_to_script = any(
        wait.is_left_to_script for wait in (*expired, *unfinishable.values(), *broken)
    )
    is_overdue = any(not is_left_to_script or _torch_is_late(wait) for wait in expired)
    is_overdue |= case.stall is not None
    is_put_off = is_left_to_script or any(s.has_work and not s.gone for s in ranks)
    if is_put_off:
        recheck = _RECHECK if expired or unfinishable else None
        return Ending(is_overdue, {}, is_left_to_script, recheck)
    ending_now = {rank: wait for rank, wait in unfinishable.items() if not wait.is_aside}
    return Ending(is_overdue, ending_now, is_left_to_script, recheck=None)


def _expired_waits(case: Case) -> list[Wait]:
    """Only evidence that a collective has not completed may end the job."""
    return [
        wait
        for wait_set in case.overdue
        for rank, wait in wait_set.waits.items()
        if wait.has_expired
        and case.ranks[rank].can_wait
        and case.graph.is_unfinished(rank, wait, wait_set)
    ]


def _disputed_waits(case: Case) -> dict[int, Wait]:
    """The waits that a deadlock or a mismatch proves endless."""
    waits = dict(case.deadlock.caught) if case.deadlock else {}
    for mismatch in case.mismatches:
        if mismatch.proven:
            for rank, wait in mismatch.waits.items():
                if wait.cannot_be_dropped or (wait.runs_on_device and wait.is_awaited):
                    waits[rank] = wait
    return waits


def _torch_is_late(wait: Wait) -> bool:
    """Its error is due one margin after the timeout."""
    return wait.timeout is not None and wait.seconds > wait.timeout + 3 * margin_for(wait.timeout)
