"""The order in which the rules for a hang are tried. The first that finds something decides."""

from __future__ import annotations

from ..._core.waits.deadlock import crossed_groups, possible_deadlock
from ..case import Case, first_finding
from ..departures.died import find_dead_store_host, find_vanished_host
from ..departures.exited import exited
from ..finding import Finding
from ..idle.too_long import IdleTooLong, NoProgress
from ..obstacles.holdups import holdups_of
from ..parting.disputes import CrossedGroups, deadlocked, mismatched
from ..parting.divergence import Explanation
from ..parting.mistakes import stalled_loader
from .gpu import find_busy_gpus, find_stuck_gpu
from .hang import Hang
from .stuck import Stuck, find_frozen, find_stuck
from .transport import find_error_at_start, find_failed_start, find_transport_stall
from .undecided import UnexplainedError, UnexplainedHang, find_earlier_call, find_unrecorded_wait


def timeout(case: Case) -> Finding | None:
    return _explain(Hang(case, case.overdue)) if case.overdue else None


def stall_timeout(case: Case) -> Finding | None:
    if (stall := case.stall) is None:
        return None
    if not stall.wait_sets:
        holdup = next(iter(holdups_of(stall.ranks[:1], case.graph, {})), None)
        return NoProgress(stall.ranks, len(case.ranks), stalled_loader(stall.ranks[0]), holdup)
    finding = _explain(Hang(case, stall.wait_sets))
    is_stuck = isinstance(finding, Stuck) and not finding.cycle
    return IdleTooLong(**vars(finding)) if is_stuck else finding


def backend_error(case: Case) -> Finding | None:
    """The backend raised or aborted, and no rank is known to have gone."""
    if not case.victims:
        return None
    rules = (_backend_timed_out, find_vanished_host, find_dead_store_host, find_error_at_start)
    return first_finding(rules, case) or UnexplainedError(
        case.silent, bool(case.lost_store), case.victims
    )


def _explain(hang: Hang) -> Finding:
    """The first rule that finds something decides."""
    finding = first_finding(
        (_mismatch, _late_rank_left, find_stuck_gpu, find_unrecorded_wait), hang
    )
    if finding is None and hang.to_blame:
        finding = first_finding((find_stuck, find_frozen), hang)
    elif finding is None:
        nobody_is_late = (
            find_busy_gpus,
            find_failed_start,
            _cycle,
            _crossed_groups,
            find_transport_stall,
        )
        finding = first_finding((*nobody_is_late, find_earlier_call), hang)
    case = hang.case
    return finding or UnexplainedHang(case.silent, bool(case.lost_store), hang.waits)


def _backend_timed_out(case: Case) -> Finding | None:
    broken = case.wait_sets_of(case.victims)
    if not broken or (case.echoes and "timeout" not in case.echoes):
        return None
    # A rank that times out closes its connections, so other echoes do not rule a hang out.
    finding = _explain(Hang(case, broken))
    return finding if finding.culprits or case.echoes == {"timeout"} else None


def _mismatch(hang: Hang) -> Finding | None:
    for mismatch in hang.case.mismatches:
        is_the_cause = mismatch.is_complete or mismatch.is_tied
        if is_the_cause and not hang.waits.keys().isdisjoint(mismatch.waits):
            return mismatched(hang.case, mismatch)
    return None


def _late_rank_left(hang: Hang) -> Finding | None:
    left = [s for s in hang.late if s.has_left]
    return exited(hang.case, left) if left else None


def _cycle(hang: Hang) -> Finding | None:
    possible = possible_deadlock(hang.graph)
    return deadlocked(hang.case, possible) if possible else None


def _crossed_groups(hang: Hang) -> Finding | None:
    sides = crossed_groups(hang.graph, hang.waits)
    return CrossedGroups(sides, Explanation()) if sides else None
