"""Rules for waits that ended badly, at the timeout or in an error of the backend."""

from __future__ import annotations

from typing import Mapping, Sequence

from .._state import kinds
from .._state.snapshot import (
    DDP_CONSTRUCTOR,
    FAILED,
    LIVE,
    POINT_TO_POINT,
    UNRECORDED_WAITS,
    UNSEEN,
    Snapshot,
    Wait,
    needs_everyone_in,
)
from .._timing import SETTLED
from . import findings
from .absence import is_later
from .case import Case, first_finding, waits_in
from .deadlock import crossed_groups, possible_deadlock
from .departures import exited
from .disputes import deadlocked, mismatched
from .divergence import Explanation
from .findings import Finding
from .graph import Graph, WaitSet
from .holdups import behind_locks, holdups_of, lock_cycle
from .mistakes import stalled_loader


def timeout(case: Case) -> Finding | None:
    return _explain(_Hang(case, case.overdue)) if case.overdue else None


def stall_timeout(case: Case) -> Finding | None:
    if (stall := case.stall) is None:
        return None
    if not stall.wait_sets:
        holdup = next(iter(holdups_of(stall.ranks[:1], case.graph, {})), None)
        return findings.NoProgress(
            stall.ranks, len(case.ranks), stalled_loader(stall.ranks[0]), holdup
        )
    finding = _explain(_Hang(case, stall.wait_sets))
    is_stuck = isinstance(finding, findings.Stuck) and not finding.cycle
    return findings.IdleTooLong(**vars(finding)) if is_stuck else finding


def backend_error(case: Case) -> Finding | None:
    """The backend raised or aborted, and no rank is known to have gone."""
    if not case.victims:
        return None
    rules = (_backend_timed_out, _host_vanished, _store_host_died, _failed_at_the_start)
    return first_finding(rules, case) or findings.UnexplainedError(
        case.silent, bool(case.lost_store), case.victims
    )


def _backend_timed_out(case: Case) -> Finding | None:
    broken = case.wait_sets_of(case.victims)
    if not broken or (case.echoes and "timeout" not in case.echoes):
        return None
    # A rank that times out closes its connections, so other echoes do not rule a hang out.
    finding = _explain(_Hang(case, broken))
    return finding if finding.culprits or case.echoes == {"timeout"} else None


def _host_vanished(case: Case) -> Finding | None:
    """Silence and a closed connection are a death, unless several hosts could be the one."""
    if "closed" in case.echoes and len({s.host for s in case.silent}) == 1:
        return findings.Vanished(case.silent, case.waiters_on(case.silent))
    return None


def _store_host_died(case: Case) -> Finding | None:
    if not case.lost_store or len(case.lost_store.hosts) != 1:
        return None
    (host,) = (case.ranks[rank] for rank in case.lost_store.hosts)
    return findings.StoreHostDied([host]) if host.presence == UNSEEN else None


def _failed_at_the_start(case: Case) -> Finding | None:
    if case.silent or case.lost_store:
        return None
    broken = case.wait_sets_of(case.victims)
    if _in_constructor(broken):
        return findings.ConstructorFailed(case.victims)
    if case.has_never_worked(broken):
        return findings.TransportNeverWorked(waits_in(broken))
    return None


class _Hang:
    """Waits that did not end in time, and the ranks to which they lead."""

    def __init__(self, case: Case, wait_sets: Sequence[WaitSet]) -> None:
        self.case, self.graph, self.wait_sets = case, case.graph, wait_sets
        self.waits = waits_in(wait_sets)
        graph = case.graph
        roots = graph.roots(wait_sets) or graph.roots(_possibly_ahead_of(graph, self.waits))
        #: The ranks that are waited for, and are in no recorded wait themselves.
        self.late = [s for rank in sorted(roots) if (s := case.ranks[rank]).phase != FAILED]
        self.only_unrecorded_waits = any(s.presence == LIVE for s in self.late) and all(
            s.activity in UNRECORDED_WAITS for s in self.late
        )
        #: A rank in an unrecorded wait is blamed only if no other could be.
        self.to_blame = [
            s for s in self.late if self.only_unrecorded_waits or s.activity not in UNRECORDED_WAITS
        ]


def _explain(hang: _Hang) -> Finding:
    """The first rule that finds something decides."""
    finding = first_finding((_mismatch, _late_rank_left, _stuck_gpu, _unrecorded_wait), hang)
    if finding is None and hang.to_blame:
        finding = first_finding((_stuck, _frozen), hang)
    elif finding is None:
        nobody_is_late = (_busy_gpus, _never_began, _cycle, _crossed_groups, _transport_stall)
        finding = first_finding((*nobody_is_late, _still_in_earlier_call), hang)
    case = hang.case
    return finding or findings.UnexplainedHang(case.silent, bool(case.lost_store), hang.waits)


def _mismatch(hang: _Hang) -> Finding | None:
    for mismatch in hang.case.mismatches:
        is_the_cause = mismatch.is_complete or mismatch.is_tied
        if is_the_cause and not hang.waits.keys().isdisjoint(mismatch.waits):
            return mismatched(hang.case, mismatch)
    return None


def _late_rank_left(hang: _Hang) -> Finding | None:
    left = [s for s in hang.late if s.has_left]
    return exited(hang.case, left) if left else None


def _stuck_gpu(hang: _Hang) -> Finding | None:
    live = _live(hang.late)
    call = hang.graph.wait_of(live[0].rank) if live else None
    return findings.StuckGpu(live, hang.waits, call) if call and call.has_begun is False else None


def _unrecorded_wait(hang: _Hang) -> Finding | None:
    if not hang.only_unrecorded_waits:
        return None
    free = [
        s
        for s in hang.case.ranks.values()
        if s.presence != UNSEEN and s.can_wait
        if s.activity not in UNRECORDED_WAITS and not hang.graph.wait_of(s.rank)
    ]
    return findings.UnrecordedWait(_live(hang.late), free, hang.waits)


def _stuck(hang: _Hang) -> Finding | None:
    live, graph, waits = _live(hang.to_blame), hang.graph, hang.waits
    if not live:
        return None
    holdups = holdups_of(live, graph, waits)
    if cycle := lock_cycle(holdups, graph):
        holders = [graph.ranks[rank] for rank in cycle.holders]
        return findings.Stuck(
            holders, waits, None, cycle=cycle, kind=kinds.DEADLOCK, culprits_wait=True
        )
    blamed = behind_locks(live, holdups, graph)
    holdup = next(iter(holdups_of(blamed[:1], graph, waits)), None)
    awaited_lock = next((h for h in holdups if blamed[0].rank in h.holding_ranks), None)
    return findings.Stuck(blamed, waits, stalled_loader(blamed[0]), holdup, awaited_lock)


def _frozen(hang: _Hang) -> Finding | None:
    # A silent rank of which nothing is known may be waiting with the GIL held.
    behind = [s for s in hang.to_blame if s.positions]
    if behind or len(hang.to_blame) == 1:
        return findings.Frozen(behind or hang.to_blame, hang.waits)
    return None


def _busy_gpus(hang: _Hang) -> Finding | None:
    are_busy = all(wait.has_begun is False for wait in hang.waits.values())
    return findings.NoGpuHasBegun(hang.waits) if are_busy else None


def _never_began(hang: _Hang) -> Finding | None:
    """The job never got past DDP's constructor, or its first collective."""
    case = hang.case
    if case.lost_store:
        return None
    if _in_constructor(hang.wait_sets):
        return findings.ConstructorFailed([case.ranks[rank] for rank in hang.waits])
    if case.has_never_worked(hang.wait_sets):
        return findings.TransportNeverWorked(hang.waits)
    return None


def _cycle(hang: _Hang) -> Finding | None:
    possible = possible_deadlock(hang.graph)
    return deadlocked(hang.case, possible) if possible else None


def _crossed_groups(hang: _Hang) -> Finding | None:
    sides = crossed_groups(hang.graph, hang.waits)
    return findings.CrossedGroups(sides, Explanation()) if sides else None


def _transport_stall(hang: _Hang) -> Finding | None:
    if hang.case.lost_store:
        return None
    for wait_set in hang.graph.reachable(hang.wait_sets):
        if waits := _entered_by_all(hang.graph, wait_set):
            return findings.TransportStall(waits)
    return None


def _still_in_earlier_call(hang: _Hang) -> Finding | None:
    """A call that does not need every member can end for some while others still lack data."""
    behind = {
        rank: theirs
        for wait_set in hang.wait_sets
        for rank in wait_set.absent
        for theirs in hang.case.ranks[rank].waits
        if theirs.cannot_be_dropped and not needs_everyone_in(theirs.op)
        if theirs.group == wait_set.longest.group and is_later(wait_set.longest, theirs)
    }
    ahead = {rank: wait for rank, wait in hang.waits.items() if rank not in behind}
    return findings.StillInEarlierCall(behind, ahead) if behind and ahead else None


def _entered_by_all(graph: Graph, wait_set: WaitSet) -> dict[int, Wait]:
    """The members' waits, if every one of them has issued the call alike."""
    longest = wait_set.longest
    if wait_set.awaited or longest.meeting:
        return {}
    waits = {r: w for r in sorted(wait_set.members) if (w := graph.wait_of(r))}
    # DDP's own collectives leave no record to compare, only the places of the waits.
    in_ddp = {w.op for w in waits.values() if w.firm and not w.number}
    is_alike = len(in_ddp - set(POINT_TO_POINT)) <= 1
    is_elsewhere = any(_is_another_call(w, longest) for w in waits.values())
    return waits if len(waits) == len(wait_set.members) and is_alike and not is_elsewhere else {}


def _is_another_call(wait: Wait, than: Wait) -> bool:
    """Whether a member's GPU is held up by a call of another group, kind or place."""
    is_alike = (wait.op in POINT_TO_POINT) == (than.op in POINT_TO_POINT)
    is_level = not is_later(wait, than) and not is_later(than, wait)
    return wait.is_unfinished and not (is_alike and wait.group == than.group and is_level)


def _possibly_ahead_of(graph: Graph, waits: Mapping[int, Wait]) -> list[WaitSet]:
    """Unfinished calls of the same ranks and about the same age, whose order is not known."""
    return [
        wait_set
        for wait_set in graph.wait_sets
        if any(
            wait.is_unfinished and rank in waits and wait.seconds > waits[rank].seconds - SETTLED
            for rank, wait in wait_set.waits.items()
        )
    ]


def _in_constructor(wait_sets: Sequence[WaitSet]) -> bool:
    """Whether every member is in DDP's constructor, after a model check that passed."""
    return bool(wait_sets) and all(
        not s.absent and all(w.op == DDP_CONSTRUCTOR and w.detail for w in s.waits.values())
        for s in wait_sets
    )


def _live(ranks: Sequence[Snapshot]) -> list[Snapshot]:
    return [snapshot for snapshot in ranks if snapshot.presence == LIVE]
