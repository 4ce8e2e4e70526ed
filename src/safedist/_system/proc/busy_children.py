"""The processes that a rank has started, which may be at work although they use nothing now."""

from __future__ import annotations

import os
from typing import Collection

from ..torch_text.frames import is_logging_service
from . import descriptors, procfs, syscalls

_FILE_CALLS = ("write", "transfer", "open", "openat", "stat", "statat", "connect")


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
    return is_logging_service(name) or procfs.is_cleaner(pid)


def will_go_on(pid: int, may_poll: bool) -> bool:
    """Whether it runs or waits for a timer or a disk, and not for a request that may never come.

    With `may_poll`, a poll is such a request although it has a limit, as a loader's worker's has.
    """
    call = syscalls.syscall_of(pid, pid)
    if call is None:
        return procfs.runs_or_awaits_disk(pid)
    if call.name == "read":
        source = descriptors.target_of(pid, call.integer(0))
        return not source.startswith(("pipe:", "socket:", "/dev/"))
    return (call.has_timer and not (may_poll and call.name == "poll")) or call.name in _FILE_CALLS


def has_own_connection(pid: int, ignored_ports: Collection[int]) -> bool:
    """Whether it has a connection that the rank lacks: an upload may be waiting for its server."""
    own = (descriptors.sockets_of(pid) or set()) - (descriptors.sockets_of(os.getpid()) or set())
    return bool(descriptors.bytes_moved(own, ignored_ports))
