"""Shared memory and file descriptors."""

from __future__ import annotations

import contextlib
import os

from .._state.checkin import Problem

with contextlib.suppress(ImportError):  # without it, no job is checked
    import resource

_MIB = 1 << 20
#: NCCL takes a few segments of 6 to 10 MB for each GPU: Docker's 64 MB is enough for 2, not for 3.
_SHM_PER_GPU = 30 * _MIB
_SHM_WHEN_FULL = 8 * _MIB
#: For the script, its loaders and Python itself.
_SPARE_FILES = 64


def shared_memory() -> list[int] | None:
    """Bytes that are free, and in all."""
    with contextlib.suppress(OSError):
        status = os.statvfs("/dev/shm")
        if status.f_blocks:  # 0 means no limit
            return [status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize]
    return None


def short_of_shared_memory(shm: list[int] | None, gpus: int, least: int = 0) -> Problem | None:
    """`gpus` are those of this host that NCCL connects."""
    needed = max(_SHM_PER_GPU * gpus * (gpus > 1), _SHM_WHEN_FULL, least)
    if shm is None or shm[0] >= needed:
        return None
    free, size = (value // _MIB for value in shm)
    users = f"NCCL on {gpus} GPUs and DataLoader workers" if gpus > 1 else "DataLoader workers"
    fix = (
        "Give the container more: `docker run --shm-size=1g`, or in Kubernetes an emptyDir with "
        "medium Memory at /dev/shm."
    )
    return Problem(
        "shm",
        False,
        f"/dev/shm has {free} MB free of {size} MB",
        f"{users} pass data through it, and fail with a system or bus error when it is full.",
        fix if shm[1] < max(needed, 1024 * _MIB) else "Remove what dead jobs have left in it.",
    )


def make_room_for(files: int) -> None:
    """Raise the soft limit by what safedist itself opens, if that comes near it."""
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
    """gloo holds a socket for every other rank, and the store's host two for each rank.

    One of those two is safedist's, so it is no reason to refuse a job.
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
