"""The processes below a rank, and whether they do anything."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections import defaultdict

from .._state.obstacle import Process
from .descriptors import numbers_in
from .procfs import _CLEANERS, _stat, read
from .syscalls import syscall_of, wakeups

_FORKED_WITHOUT_EXEC = 0x40
#: Fields of /proc/PID/stat, counted from the state.
_PARENT, _GROUP, _STARTED = 1, 2, 19


def process(pid: int) -> Process | None:
    """Not from /proc/PID/cmdline, which hangs with a process that faults on a dead mount."""
    fields = _stat(pid)
    if not fields or fields[0] == "Z":
        return None
    return Process(pid, read(f"/proc/{pid}/comm").strip(), parent=int(fields[1]))


def trees(roots: list[int]) -> dict[int, list[int]]:
    """For each of `roots`, itself and its descendants, with parents before their children."""
    children = defaultdict(list)
    for pid in numbers_in("/proc"):
        if fields := _stat(pid):
            children[int(fields[1])].append(pid)
    found = {root: [root] for root in roots}
    for tree in found.values():
        for pid in tree:
            tree += children.pop(pid, [])
    return found


def orphans_of(pid: int) -> list[int]:
    """What it has started with `command &`: no longer below it, but still in its process group.

    A launcher ends that whole group.
    """
    stats = {other: fields for other in numbers_in("/proc") if (fields := _stat(other))}
    own = stats.get(pid)
    group = {other for other, fields in stats.items() if own and fields[_GROUP] == own[_GROUP]}
    return [
        other
        for other in group - {pid}
        if int(stats[other][_PARENT]) not in group
        if int(stats[other][_STARTED]) > int(stats[pid][_STARTED])
    ]


def is_in_tree(pid: int, root: int) -> bool:
    while pid != root and (found := process(pid)):
        pid = found.parent
    return pid == root


def is_cleaner(pid: int) -> bool:
    """Whether it removes shared memory once its parent is gone. This can hang on a dead mount."""
    return any(name in read(f"/proc/{pid}/cmdline") for name in _CLEANERS)


def catches(pid: int, number: int) -> bool:
    caught = re.search(r"SigCgt:\s*(\w+)", read(f"/proc/{pid}/status"))
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def kill_tree(root: int) -> None:
    """Parents go first, so that none reacts. A child with a session of its own is meant to stay."""
    session = _stat(root)[3:4]
    for pid in [pid for pid in trees([root])[root] if _stat(pid)[3:4] == session]:
        if pid == root or _stat(pid)[:1] == ["D"] or not is_cleaner(pid):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def threads_of(pid: int) -> list[int]:
    return numbers_in(f"/proc/{pid}/task")


def work_done(pid: int) -> tuple[object, ...]:
    """Changes whenever a thread of the process runs."""
    return (*_stat(pid)[11:13], *(wakeups(pid, thread) for thread in threads_of(pid)))


def is_locked_fork(pid: int) -> bool:
    """Whether it is a plain fork, each thread of which waits for another of them to wake it."""
    fields = _stat(pid)
    if not fields or not int(fields[6]) & _FORKED_WITHOUT_EXEC:
        return False
    calls = [syscall_of(pid, thread) for thread in threads_of(pid)]
    return bool(calls) and all(call and call.needs_own_process for call in calls)
