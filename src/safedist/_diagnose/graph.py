"""Who waits for whom."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Hashable, Iterable, Mapping

from .._ranks import unpack_ranks
from .signatures import parse_signature
from .snapshot import (
    BLOCKED,
    BROKEN,
    DDP_BACKWARD,
    DDP_CONSTRUCTOR,
    DEAD,
    FAILED,
    ISSUED,
    LIVE,
    POINT_TO_POINT,
    RUNNING,
    SILENT,
    STALLED,
    TERMINATED,
    UNSEEN,
    Position,
    Snapshot,
    Wait,
)

# Snapshots are taken up to a second apart, so a younger wait may be an artefact of that.
SETTLED = 1.5
# These cannot finish anywhere until every member has issued them, on any backend.
_NEEDS_EVERYONE = ("all_reduce", "all_gather", "reduce_scatter", "barrier")


@dataclass(eq=False)
class Queue:
    """Ranks that stand at the same point of one group, and those that have not come to it."""

    members: frozenset[int]
    absent: frozenset[int]
    #: Whether one of the absent ranks will never come.
    abandoned: bool
    waits: dict[int, Wait] = field(default_factory=dict)


class Graph:
    """The waits of a job. Ranks in the same situation share a queue, which keeps it linear."""

    def __init__(self, ranks: Mapping[int, Snapshot]) -> None:
        self.ranks = ranks
        queues: dict[Hashable, Queue] = {}
        for snapshot in ranks.values():
            for wait in _open_waits(snapshot):
                situation = _situation(snapshot, wait)
                if situation not in queues:
                    queues[situation] = self._queue(snapshot, wait)
                queue = queues[situation]
                if self._is_real(snapshot, wait, queue):
                    queue.waits.setdefault(snapshot.rank, wait)
        self.queues = [queue for queue in queues.values() if queue.waits]
        self._queues_of: dict[int, list[Queue]] = defaultdict(list)
        for queue in self.queues:
            for rank in queue.waits:
                self._queues_of[rank].append(queue)

    def wait_of(self, rank: int) -> Wait | None:
        """The wait that says most about where a rank is."""
        waits = [queue.waits[rank] for queue in self._queues_of.get(rank, ())]
        return max(waits, key=lambda wait: (wait.evidence != ISSUED, wait.seconds), default=None)

    def roots(self, start: Iterable[Queue]) -> set[int]:
        """Follow the waits from `start` to the ranks that wait for nobody."""
        absent = {rank for queue in self.reachable(start) for rank in queue.absent}
        return {rank for rank in absent if not self._holding_back(rank)}

    def reachable(self, start: Iterable[Queue]) -> list[Queue]:
        """`start`, and the queues in which the ranks stand that it waits for, and so on."""
        queues = list(start)
        seen = set(queues)
        for queue in queues:
            onward = (other for rank in queue.absent for other in self._holding_back(rank))
            fresh = [other for other in dict.fromkeys(onward) if other not in seen]
            seen.update(fresh)
            queues += fresh
        return queues

    def awaited(self) -> set[int]:
        """The ranks for which another is certainly waiting, or was."""
        ranks: set[int] = set()
        for queue in self.queues:
            if any(self._is_certain(rank, wait) for rank, wait in queue.waits.items()):
                ranks |= self._hopeless_for(queue, {r for r in queue.members if self.ranks[r].gone})
        return ranks

    def doomed(self, known: Mapping[int, Wait]) -> dict[int, Wait]:
        """The `known` hopeless waits, and all that lead to one or to a rank that is gone."""
        doomed = dict(known)
        lost = {rank for rank, snapshot in self.ranks.items() if snapshot.gone} | doomed.keys()
        missing_from = defaultdict(list)
        for queue in self.queues:
            for rank in queue.absent:
                missing_from[rank].append(queue)
        pending, hopeless = dict.fromkeys(self.queues), set()
        while pending:
            queue, _ = pending.popitem()
            if queue not in hopeless and self._hopeless_for(queue, lost):
                hopeless.add(queue)
                for rank, wait in queue.waits.items():
                    waits = rank not in lost and wait.evidence != BROKEN
                    if waits and self._is_certain(rank, wait):
                        doomed[rank] = wait
                        lost.add(rank)
                        pending.update(dict.fromkeys(missing_from[rank]))
        return doomed

    def is_unfinished(self, rank: int, wait: Wait, queue: Queue) -> bool:
        """Whether there is evidence that the call has not completed."""
        if wait.evidence == STALLED and not wait.cannot_be_dropped:
            return bool(queue.absent) and self._is_certain(rank, wait)
        return wait.evidence in (BLOCKED, STALLED)

    def _hopeless_for(self, queue: Queue, lost: set[int]) -> set[int]:
        """Those of the `lost` ranks without which the queue's wait cannot end."""
        wait = next(iter(queue.waits.values()))
        if wait.op == "recv" and wait.peer is None:
            return set(queue.absent) if queue.absent <= lost else set()
        # A rank that dies inside a collective has issued it, and has not finished its part.
        killed = {r for r in queue.members & lost if self.ranks[r].presence == DEAD}
        inside = wait.evidence in (BLOCKED, BROKEN) and needs_everyone(wait)
        return (lost & queue.absent) | (killed if inside else set())

    def _is_certain(self, rank: int, wait: Wait) -> bool:
        """Whether the rank cannot go on unless the absent members come."""
        if self.ranks[rank].positions[wait.group].backend == "gloo":
            return wait.evidence != ISSUED
        # On NCCL the host runs ahead of the GPU, and small sends and rooted collectives can
        # finish with no receiver.
        if wait.evidence in (BLOCKED, BROKEN):
            return bool(wait.meeting) or wait.op == "recv" or needs_everyone(wait)
        return needs_everyone(wait)

    def _holding_back(self, rank: int) -> list[Queue]:
        return [q for q in self._queues_of.get(rank, ()) if self._holds_back(rank, q.waits[rank])]

    def _holds_back(self, rank: int, wait: Wait) -> bool:
        """Whether this wait may be why the rank is late for another."""
        snapshot = self.ranks[rank]
        if wait.evidence == ISSUED and snapshot.presence == LIVE:
            # A gloo rank that is not inside torch has moved on from what it issued.
            return snapshot.positions[wait.group].backend != "gloo" or bool(snapshot.error)
        return True

    def _is_real(self, snapshot: Snapshot, wait: Wait, queue: Queue) -> bool:
        if wait.evidence in (BLOCKED, BROKEN) and (wait.counted or wait.number):
            return True
        if wait.cannot_be_dropped:
            return True
        on_gloo = snapshot.positions[wait.group].backend == "gloo"
        stands_still = wait.evidence == STALLED and snapshot.presence == LIVE
        if stands_still and not on_gloo and wait.seconds >= SETTLED:
            return True
        return queue.abandoned or (bool(queue.absent) and wait.seconds >= SETTLED)

    def _queue(self, snapshot: Snapshot, wait: Wait) -> Queue:
        members = unpack_ranks(snapshot.positions[wait.group].members)
        if wait.peer is not None:
            members = frozenset((snapshot.rank, wait.peer))
        members = frozenset(rank for rank in members if rank in self.ranks)
        others = (self.ranks[rank] for rank in members if rank != snapshot.rank)
        absent = [other for other in others if _is_absent(other, snapshot, wait)]
        return Queue(members, frozenset(o.rank for o in absent), any(o.gone for o in absent))


def needs_everyone(wait: Wait) -> bool:
    return wait.op.startswith(_NEEDS_EVERYONE) or wait.op in (DDP_BACKWARD, DDP_CONSTRUCTOR)


def died_as_victim(snapshot: Snapshot) -> bool:
    """gloo and NCCL's watchdog abort the process whose collective failed, guilty or not."""
    if snapshot.presence != DEAD:
        return False
    if snapshot.error and snapshot.error.echo:
        return True
    return snapshot.signal == "SIGABRT" and any(
        wait.evidence != ISSUED or snapshot.positions[wait.group].backend != "gloo"
        for wait in snapshot.waits
    )


def _open_waits(snapshot: Snapshot) -> list[Wait]:
    if snapshot.presence == DEAD and not died_as_victim(snapshot):
        return []
    victim = snapshot.error is not None and bool(snapshot.error.echo)
    if victim or snapshot.phase in (RUNNING, TERMINATED, FAILED):
        return [wait for wait in snapshot.waits if wait.group in snapshot.positions]
    return []


def _situation(snapshot: Snapshot, wait: Wait) -> Hashable:
    if wait.op in POINT_TO_POINT:
        return snapshot.rank, wait.key
    if wait.meeting:
        return wait.meeting, wait.number, wait.peer
    at = snapshot.positions[wait.group]
    what = wait.op, parse_signature(wait.signature).root, wait.last
    return wait.group, what, wait.evidence, wait.counted, at.counter, at.calls, at.steps


def _is_absent(other: Snapshot, waiter: Snapshot, wait: Wait) -> bool:
    """Whether `other` has not come to the point at which `waiter` waits."""
    if other.presence == UNSEEN:
        return False
    if other.presence == SILENT and not other.positions:
        return wait.evidence != ISSUED  # nothing is known, so it is a suspect
    if wait.meeting:
        return other.meetings.get(wait.meeting, 0) < wait.number
    inside = [w for w in _open_waits(other) if w.group == wait.group and w.evidence != ISSUED]
    theirs = other.positions.get(wait.group)
    if wait.ordinal and theirs is not None and theirs.transfers is not None:
        answer = "recv" if wait.op == "send" else "send"
        return theirs.transfers.get(f"{answer} {waiter.rank} {wait.tag}", 0) < wait.ordinal
    if wait.op in POINT_TO_POINT and wait.ordinal and wait.evidence in (ISSUED, STALLED):
        return False  # it may have completed long ago
    if wait.op in POINT_TO_POINT:
        return not any(
            w.op in POINT_TO_POINT and w.op != wait.op and w.peer in (waiter.rank, None)
            for w in inside
        )
    mine = waiter.positions[wait.group]
    if theirs is None:
        return True
    if mine.skewed:
        # The counts tell nothing, and the other one may have done its part and moved on.
        is_over = wait.evidence == BROKEN or wait.seconds >= (wait.timeout or math.inf)
        return is_over and wait.evidence != ISSUED and not inside
    # A rank that has issued more since waits only for those that lack what it waits on.
    if wait.last and theirs.counter is not None and theirs.counter >= wait.last and wait.counted:
        return False
    if wait.evidence == BLOCKED and not wait.last and 0 < wait.number <= theirs.calls < mine.calls:
        return False
    lead = _lead(mine, theirs)
    if lead:
        return lead > 0
    if wait.counted and mine.counter is not None and theirs.counter is not None:
        return False
    # The counts are level but may not include this call, so go by where the other one is.
    if wait.evidence == ISSUED or any(w.op not in POINT_TO_POINT and not w.meeting for w in inside):
        return False
    if wait.number:
        return theirs.calls < mine.calls
    return other.gone or theirs.backend == "gloo"


def _lead(mine: Position, theirs: Position) -> int:
    """Positive if `mine` is ahead, negative if behind, 0 if level or undecided."""
    if mine.counter is not None and theirs.counter is not None:
        return mine.counter - theirs.counter
    calls, steps = mine.calls - theirs.calls, mine.steps - theirs.steps
    # Under DDP's join(), a rank that ran out of data makes calls where the others make steps.
    return 0 if calls * steps < 0 else calls or steps
