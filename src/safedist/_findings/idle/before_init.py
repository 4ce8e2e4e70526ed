"""When idleness before init is worth a notice, when it ends the job, and the words for both."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import List, Optional, Sequence

from ..._base.durations import format_duration
from ..._base.frames import Frame, frame_line
from ..._base.ranks import name_ranks
from ..._base.timing import IDLE_NOTICE
from ..._core.evidence.obstacle import Obstacle
from ..._core.snapshot import Snapshot
from .. import causes, kinds
from ..machine.cause import blaming
from ..notice import Notice
from ..obstacles.holdups import name_activity
from ..report import Report

_MOST_LINES, _MOST_HOSTS = 16, 4
_BEFORE = "before init_process_group"

#: Workers that fell idle within this time of each other share a notice.
_TOGETHER = 4.0


@dataclass
class IdleProcess:
    """Where one process of a worker stands, as far as that can be seen from outside."""

    pid: int
    name: str
    is_python: bool = False
    #: The user's own frames, innermost first.
    frames: List[Frame] = field(default_factory=list)
    obstacle: Optional[Obstacle] = None
    #: The process's state, as the kernel gives it.
    state: str = ""


@dataclass
class WorkerState:
    """A process that the agent has started, with all below it."""

    rank: int
    #: For how long none of its processes has worked, apart from attending the roll call.
    quiet_for: float = 0.0
    #: Its ranks that wait in the roll call, and their world size if it is known.
    waiting: List[int] = field(default_factory=list)
    world_size: int = 0
    #: Its processes that have not come to the roll call, once it has been quiet for a while.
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


@dataclass
class StallBeforeInit:
    """Workers that have been idle for `seconds`, and the ranks that wait in the roll call."""

    #: Each worker comes after the name of its host.
    idle: Sequence[tuple[str, WorkerState]]
    seconds: float
    waiting: Sequence[int]
    #: The job's ranks that are idle. Empty where a worker starts several, and it is unknown which.
    ranks: Sequence[int]
    is_one_rank_each: bool = True


def worth_a_notice(
    nodes: Sequence[NodeState | None], all_idle_after: float
) -> StallBeforeInit | None:
    """The stall to tell of, if any. A node is None if nothing recent is known of it."""
    known = [node for node in nodes if node]
    if not any(worker.waiting for node in known for worker in node.workers):
        return _stall(known, all_idle_after) if _are_all_quiet(nodes, all_idle_after) else None
    return _stall(known, IDLE_NOTICE) and _stall(known, IDLE_NOTICE - _TOGETHER)


def stall_timeout_of(nodes: Sequence[NodeState | None]) -> float | None:
    """The longest of the nodes' stall timeouts. None unless each node has one."""
    limits = [node.stall_timeout if node else None for node in nodes]
    return None if None in limits else max(filter(None, limits), default=None)


def reason_to_end(nodes: Sequence[NodeState | None]) -> StallBeforeInit | None:
    """The stall that ends the job. None while any rank works: an idle one may be polling for it."""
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


def _stall(nodes: Sequence[NodeState], seconds: float) -> StallBeforeInit | None:
    """The workers that have been idle for `seconds`, and who waits for them."""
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
    return StallBeforeInit(idle, min(w.quiet_for for _, w in idle), waiting, ranks, is_one_each)


def notice(stall: StallBeforeInit, ends_after: float | None) -> Notice:
    lines = _evidence(stall)[:_MOST_LINES]
    pythons = [(host, p) for host, worker in stall.idle for p in worker.absent if p.is_python]
    if pythons and not any(process.frames for _, process in pythons):
        host, first = pythons[0]
        lines.append(f"To see the line, run on {host}: sudo py-spy dump --pid {first.pid}")
    if ends_after is not None:
        lines.append(f"The job ends once no rank has worked for {format_duration(ends_after)}.")
    return Notice("stall", _summary(stall), [f"  {line}" for line in lines])


def report(stall: StallBeforeInit, stall_timeout: float) -> Report:
    advice = (
        "Find out what is being waited for there. If so long a pause is normal, raise "
        f"SAFEDIST_STALL_TIMEOUT, which is {format_duration(stall_timeout)}."
    )
    lines = _evidence(stall)
    kind = kinds.RANK_STUCK if stall.waiting else kinds.NO_PROGRESS
    culprits = list(stall.ranks) if stall.waiting else []
    found = Report(
        kind, culprits, _summary(stall), advice, lines[:_MOST_LINES], lines[_MOST_LINES:]
    )
    hosts = [host for host, _ in stall.idle] if culprits else []
    return blaming(found, causes.UNKNOWN, hosts)


def _summary(stall: StallBeforeInit) -> str:
    lasted = format_duration(stall.seconds)
    if not stall.waiting:
        return f"every rank has been idle for {lasted} {_BEFORE}, and none waits for another"
    who = name_ranks(stall.ranks) if stall.ranks else "a worker's child process"
    verb = "have" if len(stall.ranks) > 1 else "has"
    return (
        f"{who} on {_hosts(stall.idle)} {verb} been idle for {lasted} {_BEFORE}, while "
        f"{name_ranks(stall.waiting, 'waits', 'wait')} in it"
    )


def _evidence(stall: StallBeforeInit) -> list[str]:
    """Workers that stand in the same place share an entry."""
    groups = defaultdict(list)
    for host, worker in stall.idle:
        places = dict.fromkeys(tuple(_place(process)) for process in worker.absent)
        groups[tuple(line for place in places for line in place)].append((host, worker))
    lines = []
    for place, workers in groups.items():
        who = name_ranks([worker.rank for _, worker in workers])
        if not stall.is_one_rank_each:
            who = "below " + who.replace("rank", "worker")
        lines += [f"{who} on {_hosts(workers)}", *(f"  {line}" for line in place)]
    return lines


def _place(process: IdleProcess) -> list[str]:
    obstacle, doing = process.obstacle, ""
    if obstacle is not None:
        doing = name_activity(Snapshot(0, obstacle=obstacle))
        doing += f", on the {obstacle.mount}" if obstacle.mount else ""
    if process.frames:
        return [*map(frame_line, process.frames), *filter(None, [doing])]
    return [f"{process.name} is {doing or process.state}"]


def _hosts(workers: Sequence[tuple[str, WorkerState]]) -> str:
    hosts = list(dict.fromkeys(host for host, _ in workers))
    return ", ".join(hosts[:_MOST_HOSTS]) + (", ..." if len(hosts) > _MOST_HOSTS else "")
