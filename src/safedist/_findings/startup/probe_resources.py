"""Checks of shared memory and of the limit on open files, before a job starts."""

from __future__ import annotations

import contextlib
import os

from .checkin import Problem

with contextlib.suppress(ImportError):  # without it, no job is checked
    import resource

#: Descriptors for the script, its loaders and Python itself.
_SPARE_FILES = 64


def shared_memory() -> list[int] | None:
    """The bytes of /dev/shm, free and in all. None if that is unknown or unlimited."""
    with contextlib.suppress(OSError):
        status = os.statvfs("/dev/shm")
        if status.f_blocks:  # 0 means no limit
            return [status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize]
    return None


def make_room_for(files: int) -> None:
    """Raise the soft limit by the `files` that safedist itself opens, if they come near it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4 * files:
        with contextlib.suppress(OSError, ValueError):
            wanted = soft + files if hard < 0 else min(soft + files, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def can_serve(world_size: int) -> bool:
    """Whether the store's sockets fit. Old torch aborts when they do not."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with contextlib.suppress(OSError):
        return limit < 0 or limit >= 2 * world_size + len(os.listdir("/proc/self/fd"))
    return True


def short_of_files(world_size: int, connects_to_all: bool, hosts_store: bool) -> Problem | None:
    """A problem if the limit on open files leaves too little room for the job's sockets.

    gloo holds a socket for every other rank, and the store's host two for each rank. One of those
    two is safedist's, so it is no reason to refuse a job.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    peers, clients = (world_size - 1) * connects_to_all, world_size * hosts_store
    needed = peers + 2 * clients
    if limit < 0 or limit >= needed + _SPARE_FILES:
        return None
    return Problem(
        "files",
        limit < peers + clients,
        f"the limit on open files is {limit}, and {world_size} ranks take {needed} sockets",
        "Connections fail with 'Too many open files'.",
        f"Run `ulimit -n {max(4 * needed, 65536)}` before the launcher.",
    )
