"""When idleness before init is worth a notice, and when it ends the job. No I/O and no clock."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import List, Optional, Sequence

from .._report.wording_before_init import IdleProcess, IdleWorker, Stall
from .._timing import IDLE_NOTICE

#: Workers that fell idle within this time of each other share a notice.
_TOGETHER = 4.0


@dataclass
class WorkerState:
    """A process that the agent has started, with all below it."""

    rank: int
    #: For how long none of them has worked, apart from attending the roll call.
    quiet_for: float = 0.0
    #: The ranks among them that wait in the roll call, and their world size if it is known.
    waiting: List[int] = field(default_factory=list)
    world_size: int = 0
    #: Those that have not come to the roll call. Filled in only once it has been quiet a while.
    absent: List[IdleProcess] = field(default_factory=list)
    has_ended: bool = False


@dataclass
class NodeState:
    """What an agent has seen of its workers."""

    host: str
    workers: List[WorkerState]
    #: None if idleness must not end this node's workers.
    stall_timeout: Optional[float] = None
    #: Counts the agent's looks, so that a state which is no longer kept up is known as such.
    serial: int = 0
    #: The number of the latest request for a last look that this state answers.
    answers: int = 0


def worth_a_notice(nodes: Sequence[NodeState | None], all_idle_after: float) -> Stall | None:
    """A node is None if nothing recent is known of it."""
    known = [node for node in nodes if node]
    if not any(worker.waiting for node in known for worker in node.workers):
        return _stall(known, all_idle_after) if _are_all_quiet(nodes, all_idle_after) else None
    return _stall(known, IDLE_NOTICE) and _stall(known, IDLE_NOTICE - _TOGETHER)


def stall_timeout_of(nodes: Sequence[NodeState | None]) -> float | None:
    """The longest of the nodes', if each has one."""
    limits = [node.stall_timeout if node else None for node in nodes]
    return None if None in limits else max(filter(None, limits), default=None)


def reason_to_end(nodes: Sequence[NodeState | None]) -> Stall | None:
    """None while anything works: an idle rank may be polling for its result."""
    limit, known = stall_timeout_of(nodes), [node for node in nodes if node]
    if limit is None or not _are_all_quiet(nodes, limit):
        return None
    workers = [worker for node in known for worker in node.workers]
    seen = sum(len(w.waiting) + len(w.absent) + w.has_ended for w in workers)
    # The ranks that none of these agents has started may be at work.
    return _stall(known, limit) if seen >= max(w.world_size for w in workers) else None


def _are_all_quiet(nodes: Sequence[NodeState | None], seconds: float) -> bool:
    return all(
        node and all(worker.has_ended or worker.quiet_for >= seconds for worker in node.workers)
        for node in nodes
    )


def _stall(nodes: Sequence[NodeState], seconds: float) -> Stall | None:
    workers = [worker for node in nodes for worker in node.workers]
    idle = [(n.host, w) for n in nodes for w in n.workers if w.absent and w.quiet_for >= seconds]
    if not idle:
        return None
    waiting = sorted(rank for worker in workers for rank in worker.waiting)
    ranks = sorted(worker.rank for _, worker in idle)
    is_one_each = all(w.waiting == [w.rank] and not w.absent for w in workers if w.waiting)
    if not is_one_each:
        missing = sorted(set(range(max(w.world_size for w in workers))) - set(waiting))
        may_work = any(w.has_ended or (w.quiet_for < seconds and not w.waiting) for w in workers)
        is_all = not may_work and len(missing) <= sum(len(w.absent) for _, w in idle)
        ranks = missing if is_all else []
    shown = [IdleWorker(worker.rank, host, worker.absent) for host, worker in idle]
    return Stall(shown, min(w.quiet_for for _, w in idle), waiting, ranks, is_one_each)
