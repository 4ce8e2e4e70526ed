"""Who waits for whom."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Collection, Hashable, Iterable, Mapping

from .._ranks import unpack_ranks
from .._state.history import Comparison
from .._state.signatures import parse_signature
from .._state.snapshot import (
    BLOCKED,
    BROKEN,
    CRASHED,
    DDP_FORWARD,
    DEAD,
    FAILED,
    ISSUED,
    LEAVING,
    LIVE,
    POINT_TO_POINT,
    RUNNING,
    STALLED,
    TERMINATED,
    UNSEEN,
    Snapshot,
    Wait,
    needs_everyone_in,
)
from .._timing import SETTLED
from .absence import is_absent, is_delayed, is_frozen_outside, is_later, may_have_been_answered
from .victims import find_aborted_victims


@dataclass(eq=False)
class WaitSet:
    """Ranks that stand at the same point of one group, and those that have not come to it."""

    members: frozenset[int]
    absent: frozenset[int]
    #: Those, and the members whose host has issued the call while their GPU is not there yet.
    awaited: frozenset[int]
    #: Whether one of the absent ranks will never come.
    abandoned: bool
    waits: dict[int, Wait] = field(default_factory=dict)

    @property
    def longest(self) -> Wait:
        return max(self.waits.values(), key=lambda wait: wait.seconds)


class Graph:
    """The waits of a job. Ranks in the same situation share a wait set, which keeps it linear."""

    def __init__(self, ranks: Mapping[int, Snapshot]) -> None:
        self.ranks = ranks
        self.aborted_victims = find_aborted_victims(ranks)
        self._comparisons: dict[str, Comparison] = {}
        self._disputed: dict[str, list[int]] = {}
        self._unanimous: dict[WaitSet, bool] = {}
        wait_sets: dict[Hashable, WaitSet] = {}
        for snapshot in ranks.values():
            for wait in self._open_waits(snapshot):
                situation = _situation(snapshot, wait)
                if situation not in wait_sets:
                    wait_sets[situation] = self._wait_set(snapshot, wait)
                wait_set = wait_sets[situation]
                if self._is_real(snapshot, wait, wait_set):
                    wait_set.waits.setdefault(snapshot.rank, wait)
        self.wait_sets = [wait_set for wait_set in wait_sets.values() if wait_set.waits]
        self._by_rank: dict[int, list[WaitSet]] = defaultdict(list)
        for wait_set in self.wait_sets:
            for rank in wait_set.waits:
                self._by_rank[rank].append(wait_set)

    def wait_of(self, rank: int) -> Wait | None:
        """The wait that says most about where a rank is."""

        def weight(wait_set: WaitSet) -> tuple[bool, bool, bool, float]:
            wait = wait_set.waits[rank]
            return wait.evidence != ISSUED, not wait.is_queued, bool(wait_set.awaited), wait.seconds

        wait_sets = self._by_rank.get(rank)
        return max(wait_sets, key=weight).waits[rank] if wait_sets else None

    def wait_sets_of(self, ranks: Collection[int]) -> list[WaitSet]:
        return [s for s in self.wait_sets if any(rank in ranks for rank in s.waits)]

    def roots(self, start: Iterable[WaitSet]) -> set[int]:
        """Follow the waits from `start` to the ranks that wait for nobody."""
        wait_sets = self.reachable(start)
        roots = {r for q in wait_sets for r in q.awaited if not self._keeping_from(r, q)}
        # Or else to a rank that waits only on other threads than the one that is missed.
        return roots or {r for q in wait_sets for r in q.awaited if not self._thread_waits(r, q)}

    def reachable(self, start: Iterable[WaitSet]) -> list[WaitSet]:
        """`start`, and the wait sets of the ranks that it waits for, and so on."""
        wait_sets = list(start)
        seen = set(wait_sets)
        for wait_set in wait_sets:
            onward = (q for rank in wait_set.awaited for q in self._keeping_from(rank, wait_set))
            fresh = [other for other in dict.fromkeys(onward) if other not in seen]
            seen.update(fresh)
            wait_sets += fresh
        return wait_sets

    @cached_property
    def awaited(self) -> set[int]:
        """The ranks for which another is certainly waiting, or was."""
        ranks: set[int] = set()
        for wait_set in self.wait_sets:
            if any(self._is_certain(rank, wait) for rank, wait in wait_set.waits.items()):
                ranks |= self._lost_to(
                    wait_set, {r for r in wait_set.members if self.ranks[r].gone}
                )
        return ranks

    def unfinishable(self, known: Mapping[int, Wait]) -> dict[int, Wait]:
        """The `known` endless waits, and all that lead to one or to a rank that is gone."""
        found = dict(known)
        lost = {rank for rank, snapshot in self.ranks.items() if snapshot.gone} | found.keys()
        missing_from = defaultdict(list)
        for wait_set in self.wait_sets:
            for rank in wait_set.absent:
                missing_from[rank].append(wait_set)
        pending, endless = dict.fromkeys(self.wait_sets), set()
        while pending:
            wait_set, _ = pending.popitem()
            if wait_set not in endless and self._lost_to(wait_set, lost):
                endless.add(wait_set)
                for rank, wait in wait_set.waits.items():
                    waits = self.ranks[rank].can_wait and wait.evidence != BROKEN
                    if waits and rank not in found and self._is_certain(rank, wait):
                        found[rank] = wait
                        lost.add(rank)
                        pending.update(dict.fromkeys(missing_from[rank]))
        return found

    def is_unfinished(self, rank: int, wait: Wait, wait_set: WaitSet) -> bool:
        """Whether there is evidence that the call has not completed."""
        if wait.evidence == STALLED and not wait.cannot_be_dropped:
            return bool(self._needed(rank, wait, wait_set))
        return wait.evidence in (BLOCKED, STALLED) or wait.is_unfinished

    def members_of(self, group: str, member: int) -> dict[int, Snapshot]:
        members = unpack_ranks(self.ranks[member].positions[group].members)
        return {rank: self.ranks[rank] for rank in members if rank in self.ranks}

    def comparison(self, group: str, member: int) -> Comparison:
        if group not in self._comparisons:
            members = self.members_of(group, member).items()
            positions = {r: s.positions[group] for r, s in members if group in s.positions}
            self._comparisons[group] = Comparison(positions)
        return self._comparisons[group]

    def _lost_to(self, wait_set: WaitSet, lost: set[int]) -> set[int]:
        """Those of the `lost` ranks without which the set's wait cannot end."""
        rank, wait = next(iter(wait_set.waits.items()))
        if wait.op == "recv" and wait.peer is None:
            are_all_absent = len(wait_set.absent) == len(wait_set.members) - 1
            return set(wait_set.absent) if are_all_absent and wait_set.absent <= lost else set()
        # A rank that dies inside a collective has issued it, and has not finished its part.
        ends = (FAILED, CRASHED) if wait.is_unfinished else ()
        members = (self.ranks[member] for member in wait_set.members & lost)
        killed = {s.rank for s in members if s.presence == DEAD or s.phase in ends}
        inside = wait.evidence in (BLOCKED, BROKEN) or wait.is_unfinished
        needed = lost & self._needed(rank, wait, wait_set)
        return needed | killed if inside and needs_everyone(wait) else needed

    def _needed(self, rank: int, wait: Wait, wait_set: WaitSet) -> frozenset[int]:
        """The absent members without which the call cannot complete."""
        if self.ranks[rank].positions[wait.group].semantics.send_needs_receiver:
            return wait_set.absent
        if wait.meeting or wait.op == "recv" or needs_everyone(wait):
            return wait_set.absent
        return wait_set.absent & {source_of(wait)}

    def _is_certain(self, rank: int, wait: Wait) -> bool:
        """Whether the rank cannot go on until the call completes."""
        if self.ranks[rank].positions[wait.group].semantics.wait_means_done:
            return wait.evidence != ISSUED
        return wait.is_awaited

    def _thread_waits(self, rank: int, missed_in: WaitSet) -> bool:
        """Whether the thread of `rank` that would join `missed_in` is itself waiting."""
        wait, own = next(iter(missed_in.waits.values())), self._holding_back(rank)
        at = self.ranks[rank].positions.get(wait.group)
        if at is None or not at.is_used_in_background:
            return any(not wait_set.waits[rank].is_aside for wait_set in own)
        return any(wait_set.waits[rank].in_background or not wait.in_background for wait_set in own)

    def _keeping_from(self, rank: int, missed_in: WaitSet) -> list[WaitSet]:
        """A call that the script does not wait for still holds up what is queued behind it."""
        if holding_back := self._holding_back(rank):
            return holding_back
        is_host_held = any(w.is_queued and w.evidence != ISSUED for w in self.ranks[rank].waits)
        if rank in missed_in.absent and not is_host_held:
            return []
        own = ((q, q.waits[rank]) for q in self._by_rank.get(rank, ()) if q.absent)
        return [q for q, wait in own if wait.is_unfinished and wait.has_begun is not False]

    def _holding_back(self, rank: int) -> list[WaitSet]:
        return [q for q in self._by_rank.get(rank, ()) if self._holds_back(rank, q.waits[rank])]

    def _holds_back(self, rank: int, wait: Wait) -> bool:
        """Whether this wait may be why the rank is late for another."""
        snapshot = self.ranks[rank]
        if wait.has_begun is False:
            return False  # its GPU is busy with something else
        if wait.evidence == ISSUED and snapshot.presence == LIVE and not snapshot.error:
            # Where the host does the waiting, a rank that is not inside torch has moved on.
            return wait.is_awaited and not snapshot.positions[wait.group].semantics.wait_means_done
        return True

    def _is_real(self, snapshot: Snapshot, wait: Wait, wait_set: WaitSet) -> bool:
        if wait.evidence in (BLOCKED, BROKEN) and (wait.counted or wait.number):
            return True
        if wait.is_unfinished:
            return not wait.may_be_stale or self._is_confirmed(snapshot.rank, wait, wait_set)
        if wait.cannot_be_dropped or wait_set.abandoned:
            return True
        if wait_set.absent and wait.seconds >= SETTLED:
            return True
        may_be_inside = wait.runs_on_device or snapshot.rank in self.aborted_victims
        return may_be_inside and self._is_disputed(snapshot.rank, wait)

    def _is_confirmed(self, rank: int, wait: Wait, wait_set: WaitSet) -> bool:
        """Whether the other members bear out that a collective has not completed."""
        if wait_set.awaited or self._is_disputed(rank, wait):
            return True
        if wait_set not in self._unanimous:
            self._unanimous[wait_set] = len(wait_set.members) > 1 and all(
                self._agrees(self.ranks[member], wait) for member in wait_set.members
            )
        return self._unanimous[wait_set]

    def _agrees(self, member: Snapshot, wait: Wait) -> bool:
        return member.presence != LIVE or any(
            w.group == wait.group
            and w.op not in POINT_TO_POINT
            and (w.is_unfinished or w.evidence in (BLOCKED, BROKEN))
            and not is_later(w, wait)
            for w in self._open_waits(member)
        )

    def _is_disputed(self, rank: int, wait: Wait) -> bool:
        if wait.group not in self._disputed:
            self._disputed[wait.group] = self.comparison(wait.group, rank).disputed_places()
        span = span_of(wait, self.comparison(wait.group, rank).by_position)
        return any(place in span for place in self._disputed[wait.group])

    def _wait_set(self, snapshot: Snapshot, wait: Wait) -> WaitSet:
        members = unpack_ranks(snapshot.positions[wait.group].members)
        if wait.peer is not None:
            members = frozenset((snapshot.rank, wait.peer))
        members = frozenset(rank for rank in members if rank in self.ranks)
        absent, delayed = set(), set()
        for rank in members - {snapshot.rank}:
            its_waits = self._open_waits(self.ranks[rank])
            if is_absent(self.ranks[rank], its_waits, snapshot, wait):
                absent.add(rank)
            elif is_delayed(its_waits, snapshot.rank, wait):
                delayed.add(rank)
        if snapshot.presence == LIVE and not absent:
            absent = self._frozen_outside(members, wait)
        left = {rank for rank in absent if self.ranks[rank].has_left}
        peers = (self.ranks[rank] for rank in members - {snapshot.rank})
        if left and may_have_been_answered(snapshot, wait, list(peers)):
            absent -= left
        abandoned = any(self.ranks[rank].gone for rank in absent)
        return WaitSet(members, frozenset(absent), frozenset(absent | delayed), abandoned)

    def _frozen_outside(self, members: frozenset[int], wait: Wait) -> set[int]:
        """Only where no member that can speak has got past the call, and none is out of sight."""
        ranks = [self.ranks[rank] for rank in members]
        frozen = {s.rank for s in ranks if is_frozen_outside(s, wait)}
        is_held = frozen and all(s.presence != UNSEEN and self._agrees(s, wait) for s in ranks)
        return frozen if is_held else set()

    def _open_waits(self, snapshot: Snapshot) -> list[Wait]:
        if snapshot.presence == DEAD and snapshot.rank not in self.aborted_victims:
            return []
        victim = snapshot.error is not None and bool(snapshot.error.echo)
        if victim or snapshot.phase in (RUNNING, LEAVING, TERMINATED, FAILED):
            return [wait for wait in snapshot.waits if wait.group in snapshot.positions]
        return []


def needs_everyone(wait: Wait) -> bool:
    return needs_everyone_in(wait.op)


def source_of(wait: Wait) -> int | None:
    """The one rank whose data the call spreads, if it is of that kind."""
    root = parse_signature(wait.signature).root
    return int(root) if root and wait.op in ("broadcast", "scatter", DDP_FORWARD) else None


def span_of(wait: Wait, by_position: bool) -> range:
    """The places in its group's history of the collectives that a wait may be for."""
    if by_position:
        return range(wait.first, wait.last + 1) if wait.first else range(0)
    # A host that has run ahead may be held up by any of its earlier calls.
    ahead = wait.first != wait.last
    return range(1 if ahead else wait.number, wait.number + 1) if wait.number else range(0)


def _situation(snapshot: Snapshot, wait: Wait) -> Hashable:
    if wait.op in POINT_TO_POINT:
        return snapshot.rank, wait.key
    if wait.meeting:
        return wait.meeting, wait.number, wait.peer
    at = snapshot.positions[wait.group]
    what = wait.op, parse_signature(wait.signature).root, wait.last, wait.evidence
    if wait.is_unfinished and at.enqueued is not None and wait.last:
        # How far the host has run ahead makes no difference.
        return wait.group, what, wait.is_queued, wait.has_begun
    return (
        wait.group,
        what,
        wait.number,
        wait.is_queued,
        wait.counted,
        at.counter,
        at.calls,
        at.steps,
    )
