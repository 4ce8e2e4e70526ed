"""What holds up the ranks that are late, who is behind a lock, and the words for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

from ..._base.durations import format_duration
from ..._base.ranks import name_ranks
from ..._core.evidence import obstacle as obstacles
from ..._core.evidence.obstacle import Obstacle, Process
from ..._core.snapshot import Evidence, Presence, Snapshot, Wait
from ..._core.waits.graph import Graph
from ..finding import it_or_them

_MOST_HOLDERS = 3
#: Any script is in such calls now and then, so they count only if they last.
_MAY_PASS = (obstacles.FILE, obstacles.SOCKET)
#: A rank that has been in one for fewer seconds than this was only caught in passing.
_NOTEWORTHY = 1.0
_DOING = {
    obstacles.PROMPT: "waiting for input on stdin",
    obstacles.DEBUGGER: "stopped in a debugger",
    obstacles.COMPILER: "compiling in torch.compile",
    obstacles.BUILD: "building a C++ extension",
    obstacles.BUILD_LOCK: "waiting for a C++ extension's lock file {target}",
    obstacles.FILE_LOCK: "waiting for the lock on {target}",
    obstacles.FORKED_LOCK: "waiting for a lock that none of its threads can release",
    obstacles.FILE: "{action} {target}",
}
_ON_SOCKET = {
    obstacles.READING: "waiting for data from {target}",
    obstacles.WRITING: "waiting for {target} to take data",
    obstacles.CONNECTING: "connecting to {target}",
    obstacles.ACCEPTING: "waiting for a connection on {target}",
}
_TO_TRY = {
    obstacles.PROMPT: "If that is a prompt, give the answer beforehand, in an argument or a "
    "variable, or ask before the job starts.",
    obstacles.DEBUGGER: "Remove the breakpoint. To debug without being ended, set "
    "SAFEDIST_ABORT=never and a long SAFEDIST_TIMEOUT.",
    obstacles.COMPILER: "TORCH_LOGS=recompiles shows whether it compiles again and again.",
    obstacles.BUILD: "Build it once before the job starts.",
    obstacles.FORKED_LOCK: "It was forked, and a lock that is held during a fork stays locked in "
    'the child. If this lock is older than the child, start it with "spawn" or "forkserver".',
}


@dataclass(frozen=True)
class Holder:
    """A process that holds a lock. It is `rank` itself, a child of `rank`, or of no rank."""

    process: Process
    rank: int | None
    is_rank_itself: bool


@dataclass(frozen=True)
class Holdup:
    """`rank` is held up by `obstacle`.

    A longer timeout is suggested for a compiler, a build, a build's lock file that somebody has
    open, and a child that works. It is also suggested for a file or a socket, unless that one call
    has lasted a third of the wait.
    """

    rank: int
    obstacle: Obstacle
    holders: Sequence[Holder]
    #: Whether this explains the wait. If not, the rank may only have been caught in passing.
    is_lasting: bool
    #: Whether more time may help, as for a compiler or a child that is at work.
    may_be_slow: bool

    @property
    def holding_ranks(self) -> list[int]:
        """The other ranks that themselves hold the lock."""
        ranks = (h.rank for h in self.holders if h.is_rank_itself)
        return [rank for rank in ranks if rank is not None and rank != self.rank]


@dataclass(frozen=True)
class LockCycle:
    """The `holders` wait, with a lock in hand, for the `waiters`, who wait for that lock.

    It is reported only at the timeout, because another thread could release the lock.
    """

    holdup: Holdup
    holders: Mapping[int, Wait]
    waiters: list[int]


def holdups_of(late: Sequence[Snapshot], graph: Graph, waits: Mapping[int, Wait]) -> list[Holdup]:
    waited = max((wait.seconds for wait in waits.values()), default=0.0)
    return [_holdup(s, s.obstacle, graph, waited) for s in late if s.obstacle]


def lock_cycle(holdups: Sequence[Holdup], graph: Graph) -> LockCycle | None:
    """The first lock whose holder waits, directly or not, for a rank that waits for the lock."""
    for holdup in holdups:
        holders = {
            rank: wait
            for rank in holdup.holding_ranks
            if (wait := graph.wait_of(rank))
            and wait.evidence != Evidence.ISSUED
            and not wait.trainer_continues
            if holdup.rank in graph.roots(graph.wait_sets_of({rank}))
        }
        if holders:
            alike = (h for h in holdups if h.obstacle.target == holdup.obstacle.target)
            waiters = [h.rank for h in alike if holders.keys() & h.holding_ranks]
            return LockCycle(holdup, holders, waiters)
    return None


def behind_locks(
    late: Sequence[Snapshot], holdups: Sequence[Holdup], graph: Graph
) -> list[Snapshot]:
    """The ranks to blame: in place of one that waits for a lock, a holder that waits for nobody."""
    holders = {holdup.rank: holdup.holding_ranks for holdup in holdups}
    blamed: set[int] = set()
    for snapshot in late:
        free = [
            rank
            for rank in holders.get(snapshot.rank, ())
            if graph.ranks[rank].presence == Presence.LIVE and not graph.wait_of(rank)
            if not holders.get(rank)
        ]
        blamed.update(free or [snapshot.rank])
    return [graph.ranks[rank] for rank in sorted(blamed)]


def _holdup(snapshot: Snapshot, obstacle: Obstacle, graph: Graph, waited: float) -> Holdup:
    neighbours = [s for s in graph.ranks.values() if s.host == snapshot.host]
    holders = [_holder(process, neighbours) for process in obstacle.holders or ()]
    kind = obstacle.kind
    is_lasting = kind not in _MAY_PASS or obstacle.seconds >= waited / 3
    may_be_slow = (
        not is_lasting
        or kind in (obstacles.COMPILER, obstacles.BUILD)
        or (kind == obstacles.BUILD_LOCK and bool(holders))
        or (obstacle.child is not None and obstacle.child.is_working)
    )
    return Holdup(snapshot.rank, obstacle, holders, is_lasting, may_be_slow)


def _holder(process: Process, neighbours: Sequence[Snapshot]) -> Holder:
    for pid in (process.pid, process.parent):
        # Containers can share a host's name, and give their ranks the same pid.
        ranks = [snapshot.rank for snapshot in neighbours if snapshot.pid == pid]
        if len(ranks) == 1:
            return Holder(process, ranks[0], is_rank_itself=pid == process.pid)
    return Holder(process, None, is_rank_itself=False)


def name_activity(snapshot: Snapshot) -> str:
    """What a rank is doing, for the line that begins its entry."""
    obstacle, doing = snapshot.obstacle, ""
    if obstacle and obstacle.child:
        doing = "" if snapshot.activity else f"waiting for child {_name(obstacle.child)}"
    elif obstacle:
        may_pass = obstacle.kind in _MAY_PASS
        doing = "" if may_pass and obstacle.seconds < _NOTEWORTHY else _doing(obstacle)
    return ", ".join(filter(None, (snapshot.activity, doing)))


def advice_on_holdup(holdup: Holdup) -> str:
    obstacle, who = holdup.obstacle, f"Rank {holdup.rank}"
    if obstacle.child and obstacle.kind == obstacles.CHILD:
        state = "is at work" if obstacle.child.is_working else "has not ended"
        return f"{who} waits for its child {_name(obstacle.child)}, which {state}. Look at its log."
    if obstacle.child:
        who += f"'s child {_name(obstacle.child)}"
    doing = _doing(obstacle) + (f", on the {obstacle.mount}" if obstacle.mount else "")
    if not holdup.is_lasting:
        return f"{who} was last seen {doing}."
    if obstacle.kind in _MAY_PASS and obstacle.seconds >= _NOTEWORTHY:
        lasted = format_duration(obstacle.seconds)
        fact = f"{who} is {doing}, and that one call has not returned for at least {lasted}."
    else:
        fact = f"{who} is {doing}{_held_by(holdup)}."
    return f"{fact} {_to_try(holdup)}".rstrip()


def summary_of_cycle(cycle: LockCycle) -> str:
    return (
        f"{name_ranks(cycle.waiters, 'waits', 'wait')} for the lock on "
        f"{cycle.holdup.obstacle.target}, which {name_ranks(cycle.holders, 'holds', 'hold')} "
        f"while waiting for {it_or_them(cycle.waiters)}"
    )


def advice_on_cycle(cycle: LockCycle) -> str:
    rank, wait = next(iter(cycle.holders.items()))
    return (
        f"Release the lock before rank {rank} enters {wait.op}: a rank that waits for the lock "
        "cannot get there. To let one rank go first, use safedist.main_first()."
    )


def _doing(obstacle: Obstacle) -> str:
    """What a process with this obstacle is doing. Empty for a kind that has no words here."""
    is_socket = obstacle.kind == obstacles.SOCKET
    text = _ON_SOCKET.get(obstacle.action, "") if is_socket else _DOING.get(obstacle.kind, "")
    return text.format(target=obstacle.target, action=obstacle.action)


def _to_try(holdup: Holdup) -> str:
    obstacle = holdup.obstacle
    if obstacle.kind == obstacles.BUILD_LOCK and obstacle.holders == []:
        return (
            "No process that it can see has that file open. Unless another host or container is "
            "building, a build that was killed has left it behind: delete it."
        )
    if obstacle.kind in (obstacles.FILE_LOCK, obstacles.BUILD_LOCK):
        whom = "why it is not released" if holdup.holders else "who holds it"
        return f"Find out {whom}."
    if obstacle.kind == obstacles.FILE:
        return "Check that mount and its server." if obstacle.mount else ""
    if obstacle.kind == obstacles.SOCKET:
        return "Check the other end, and give the call a time limit if it has none."
    return _TO_TRY.get(obstacle.kind, "")


def _held_by(holdup: Holdup) -> str:
    names = [_name_holder(holder, holdup.rank) for holder in holdup.holders[:_MOST_HOLDERS]]
    if more := len(holdup.holders) - len(names):
        names.append(f"{more} more")
    return f", which is held by {' and '.join(names)}" if names else ""


def _name_holder(holder: Holder, waiter: int) -> str:
    if holder.rank is None:
        return _name(holder.process)
    if not holder.is_rank_itself:
        return f"rank {holder.rank}'s child {_name(holder.process)}"
    return f"rank {holder.rank}" + (" itself" if holder.rank == waiter else "")


def _name(process: Process) -> str:
    return f"process {process.pid} ({process.name})"
