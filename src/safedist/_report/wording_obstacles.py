"""The words for what a stuck rank is stuck on."""

from __future__ import annotations

from .._diagnose.holdups import Holder, Holdup, LockCycle
from .._durations import format_duration
from .._ranks import name_ranks
from .._state import obstacle as obstacles
from .._state.obstacle import Obstacle, Process
from .._state.snapshot import Snapshot

_MOST_HOLDERS = 3
#: A rank that has been in a read for less than this was only caught in passing.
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


def name_activity(snapshot: Snapshot) -> str:
    """What a rank is doing, for the line that begins its entry."""
    obstacle, doing = snapshot.obstacle, ""
    if obstacle and obstacle.child:
        doing = "" if snapshot.activity else f"waiting for child {_name(obstacle.child)}"
    elif obstacle:
        may_pass = obstacle.kind in (obstacles.FILE, obstacles.SOCKET)
        doing = "" if may_pass and obstacle.seconds < _NOTEWORTHY else _doing(obstacle)
    return ", ".join(filter(None, (snapshot.activity, doing)))


def advice_on_holdup(holdup: Holdup) -> str:
    obstacle, who = holdup.obstacle, f"Rank {holdup.rank}"
    if obstacle.child and obstacle.kind == obstacles.CHILD:
        state = "is at work" if obstacle.child.is_working else "has not ended"
        return f"{who} waits for its child {_name(obstacle.child)}, which {state}."
    if obstacle.child:
        who += f"'s child {_name(obstacle.child)}"
    doing = _doing(obstacle) + (f", on the {obstacle.mount}" if obstacle.mount else "")
    if not holdup.is_lasting:
        return f"{who} was last seen {doing}."
    if obstacle.kind in (obstacles.FILE, obstacles.SOCKET) and obstacle.seconds >= _NOTEWORTHY:
        lasted = format_duration(obstacle.seconds)
        fact = f"{who} is {doing}, and that one call has not returned for at least {lasted}."
    else:
        fact = f"{who} is {doing}{_held_by(holdup)}."
    return f"{fact} {_to_try(holdup)}".rstrip()


def summary_of_cycle(cycle: LockCycle) -> str:
    them = "it" if len(cycle.waiters) == 1 else "them"
    return (
        f"{name_ranks(cycle.waiters, 'waits', 'wait')} for the lock on "
        f"{cycle.holdup.obstacle.target}, which {name_ranks(cycle.holders, 'holds', 'hold')} "
        f"while waiting for {them}"
    )


def advice_on_cycle(cycle: LockCycle) -> str:
    rank, wait = next(iter(cycle.holders.items()))
    return (
        f"Release the lock before rank {rank} enters {wait.op}: a rank that waits for the lock "
        "cannot get there. To let one rank go first, use safedist.main_first()."
    )


def _doing(obstacle: Obstacle) -> str:
    """Empty for a kind that a later version has written."""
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
        return "Check the other end, and give the call a time limit of its own."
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
