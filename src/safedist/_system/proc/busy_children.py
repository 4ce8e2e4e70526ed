"""The processes that a rank has started, which may be at work although they use nothing now."""

from __future__ import annotations

import os
from typing import Collection

from ..torch_text.frames import COMPILER_POOL, is_housekeeping_thread, is_logging_service
from . import descriptors, procfs, syscalls

_FILE_CALLS = ("write", "transfer", "open", "openat", "stat", "statat", "connect")
#: A process outside the job may hold the lock, and let go of it at any time.
_LOCK_CALLS = ("flock", "fcntl")


def started_by_rank(left_out: Collection[int]) -> dict[int, str]:
    """The processes' names by pid, less `left_out`, helpers that save nothing, and all below."""
    rank, found = os.getpid(), {}
    roots = [rank, *procfs.orphans_of(rank)]
    for pid in (pid for tree in procfs.trees(roots).values() for pid in tree if pid != rank):
        process = procfs.process(pid)
        is_below = process and (pid in roots or process.parent == rank or process.parent in found)
        if process and is_below and pid not in left_out and not _is_helper(pid, process.name):
            found[pid] = process.name
    return found


def _is_helper(pid: int, name: str) -> bool:
    is_compiler = procfs.has_in_command(pid, COMPILER_POOL)
    return is_compiler or is_logging_service(name) or procfs.is_cleaner(pid)


def will_go_on(pid: int) -> bool:
    """Whether some thread of the process runs, or waits for a timer, a disk or a file's lock.

    Any other wait is for a request that may never come.
    """
    return any(_will_thread_go_on(pid, thread) for thread in procfs.threads_of(pid))


def _will_thread_go_on(pid: int, thread: int) -> bool:
    call, stat = syscalls.syscall_of(pid, thread), procfs.stat_of(pid, thread)
    if stat is None or is_housekeeping_thread(stat.name):
        return False
    if call is None:
        return stat.state in ("R", "D")
    if call.name == "read":
        source = descriptors.target_of(pid, call.integer(0))
        return not source.startswith(("pipe:", "socket:", "/dev/"))
    return call.has_timer or call.name in (*_FILE_CALLS, *_LOCK_CALLS)


def has_own_connection(pid: int, ignored_ports: Collection[int]) -> bool:
    """Whether it has a connection that the rank lacks: an upload may be waiting for its server."""
    own = (descriptors.sockets_of(pid) or set()) - (descriptors.sockets_of(os.getpid()) or set())
    return bool(descriptors.bytes_moved(own, ignored_ports))
