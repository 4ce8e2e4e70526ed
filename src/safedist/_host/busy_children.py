"""The processes below a rank that may be at work although they use nothing just now."""

from __future__ import annotations

import os
from typing import Collection

from .._torch_source.housekeeping import is_logging_service
from . import descriptors, family, procfs, syscalls, tcp_traffic

_FILE_CALLS = ("write", "transfer", "open", "openat", "stat", "statat", "connect")


def descendants(servers: Collection[int]) -> dict[int, str]:
    """Their names by pid, less the `servers`, a logger's helpers, and all that are below those."""
    root, found = os.getpid(), {}
    for pid in family.trees([root])[root][1:]:
        process = family.process(pid)
        is_below_rank = process and (process.parent == root or process.parent in found)
        is_own = is_below_rank and pid not in servers
        if process and is_own and not is_logging_service(process.name):
            found[pid] = process.name
    return found


def will_go_on(pid: int) -> bool:
    """Whether it waits for a timer or a disk, and not for a request that may never come."""
    call = syscalls.syscall_of(pid, pid)
    if call is None:
        return procfs.is_in_disk_wait(pid)
    if call.name == "read":
        source = descriptors.target_of(pid, call.integer(0))
        return not source.startswith(("pipe:", "socket:", "/dev/"))
    return call.has_timer or call.name in _FILE_CALLS


def has_own_connection(pid: int, ignored_ports: Collection[int]) -> bool:
    """An upload may stand still for a while until its server answers."""
    own = (tcp_traffic.sockets_of(pid) or set()) - (tcp_traffic.sockets_of(os.getpid()) or set())
    return bool(tcp_traffic.bytes_moved(own, ignored_ports))
