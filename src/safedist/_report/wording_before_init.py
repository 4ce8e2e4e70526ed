"""The words for workers that are idle before they have joined the job. Only an agent sees them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import List, Optional, Sequence

from .._durations import format_duration
from .._frames import Frame, frame_line
from .._ranks import name_ranks
from .._state import causes, kinds
from .._state.obstacle import Obstacle
from .._state.snapshot import Snapshot
from .notice import Notice
from .report import Report
from .wording_causes import blaming
from .wording_obstacles import name_activity

_MOST_LINES, _MOST_HOSTS = 16, 4
_BEFORE = "before init_process_group"


@dataclass
class IdleProcess:
    """Where one process of a worker stands, as far as that can be seen from outside."""

    pid: int
    name: str
    is_python: bool = False
    #: The user's own frames, innermost first.
    frames: List[Frame] = field(default_factory=list)
    obstacle: Optional[Obstacle] = None
    #: What the kernel says of it.
    state: str = ""


@dataclass
class IdleWorker:
    #: As the launcher counts.
    rank: int
    host: str
    processes: Sequence[IdleProcess]


@dataclass
class Stall:
    """Workers that have been idle for `seconds`, and the ranks that wait in the roll call."""

    idle: Sequence[IdleWorker]
    seconds: float
    waiting: Sequence[int]
    #: The job's ranks that are idle. Empty where a worker starts several, and it is unknown which.
    ranks: Sequence[int]
    is_one_rank_each: bool = True


def notice(stall: Stall, ends_after: float | None) -> Notice:
    lines = _evidence(stall)[:_MOST_LINES]
    pythons = [(w.host, p) for w in stall.idle for p in w.processes if p.is_python]
    if pythons and not any(process.frames for _, process in pythons):
        host, first = pythons[0]
        lines.append(f"To see the line, run on {host}: sudo py-spy dump --pid {first.pid}")
    if ends_after is not None:
        lines.append(f"The job ends once no rank has worked for {format_duration(ends_after)}.")
    return Notice("stall", _summary(stall), [f"  {line}" for line in lines])


def report(stall: Stall, stall_timeout: float) -> Report:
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
    hosts = [worker.host for worker in stall.idle] if culprits else []
    return blaming(found, causes.UNKNOWN, hosts)


def _summary(stall: Stall) -> str:
    lasted = format_duration(stall.seconds)
    if not stall.waiting:
        return f"every rank has been idle for {lasted} {_BEFORE}, and none waits for another"
    who = name_ranks(stall.ranks) if stall.ranks else "a worker's child process"
    verb = "have" if len(stall.ranks) > 1 else "has"
    return (
        f"{who} on {_hosts(stall.idle)} {verb} been idle for {lasted} {_BEFORE}, while "
        f"{name_ranks(stall.waiting, 'waits', 'wait')} in it"
    )


def _evidence(stall: Stall) -> list[str]:
    """Workers that stand in the same place share an entry."""
    groups = defaultdict(list)
    for worker in stall.idle:
        places = dict.fromkeys(tuple(_place(process)) for process in worker.processes)
        groups[tuple(line for place in places for line in place)].append(worker)
    lines = []
    for place, workers in groups.items():
        who = name_ranks([worker.rank for worker in workers])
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


def _hosts(workers: Sequence[IdleWorker]) -> str:
    hosts = list(dict.fromkeys(worker.host for worker in workers))
    return ", ".join(hosts[:_MOST_HOSTS]) + (", ..." if len(hosts) > _MOST_HOSTS else "")
