"""Whether a path lies on a file system that depends on a server, and so can go dead."""

from __future__ import annotations

import os
import re
from pathlib import PurePosixPath

from .procfs import read

_NETWORK = re.compile(r"nfs|lustre|gpfs|beegfs|ceph|cifs|smb|weka|panfs|afs|fuse\.(?!.*overlay)")
_LOCAL = re.compile(r"ext[234]|xfs|btrfs|zfs|f2fs|tmpfs|ramfs|overlay")


def network_mount(pid: int, path: str) -> str:
    """Name the network mount of a process's path, as in "nfs4 mount /data". Empty if it has none.

    The path is taken as it is spelled: following its links could hang.
    """
    return network_mount_among(_mount_table(f"/proc/{pid}/mounts"), path)


def shared_mount(path: str) -> str:
    """Name the mount of a path of this process, unless its kind is known to be a host's own."""
    kinds, real = _mount_table("/proc/self/mounts"), os.path.realpath(path)
    folder = _mount_of(kinds, real)
    return "" if _LOCAL.fullmatch(kinds.get(folder, "")) else f"{kinds.get(folder)} mount {folder}"


def is_on_network(path: str, mounts: str = "/proc/self/mounts") -> bool:
    """Whether one of this process's paths, with its links followed, lies on a network mount."""
    return bool(network_mount_among(_mount_table(mounts), os.path.realpath(path)))


def network_mount_among(kinds: dict[str, str], path: str) -> str:
    """As `network_mount`, given the kind of file system that is mounted on each folder."""
    folder = _mount_of(kinds, path)
    return f"{kinds[folder]} mount {folder}" if folder and _NETWORK.match(kinds[folder]) else ""


def _mount_of(kinds: dict[str, str], path: str) -> str:
    file = PurePosixPath(os.path.normpath(path))
    return next((str(above) for above in (file, *file.parents) if str(above) in kinds), "")


def _mount_table(file: str) -> dict[str, str]:
    rows = (line.split() for line in read(file).splitlines())
    return {_unescape(row[1]): row[2] for row in rows}


def _unescape(folder: str) -> str:
    """The kernel writes a space, a tab, a newline and a backslash as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match.group(1), 8)), folder)
