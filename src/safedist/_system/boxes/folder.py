"""The folder in which one host's ranks keep their black boxes and agree who prints."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import re
import shutil
import signal
import stat
import tempfile
import time
from time import monotonic
from typing import Callable, Iterator

from ..._base.platform import missing_interfaces
from ..proc import mounts

with contextlib.suppress(ImportError):  # without it, no job is watched
    import fcntl

#: A neighbour sends this to a frozen rank for its stack. None where there are no such signals.
STACK_SIGNAL = signal.SIGRTMIN + 9 if hasattr(signal, "SIGRTMIN") else None
#: The signals that end a job from outside, and the suffixes of the files that grow when they come.
ENDINGS = {"SIGTERM": "term", "SIGHUP": "hup"}
#: The folder in which `safedist status` leaves its requests, and the version of the answers.
REQUESTS, ANSWER_SCHEMA = ".safedist-status", 1
_PATIENCE = 2.0
_KEPT_FOR, _MOST_KEPT = 7 * 86400, 10


class NodeFolder:
    """Owns the path of one job's folder on this host. Any thread may call it."""

    def __init__(self, token: str, host: str, since: float = 0.0) -> None:
        """Give `since`, a wall-clock time, if earlier jobs may have had the same token."""
        self._since = since
        #: None until `create` has succeeded.
        self.path: str | None = None
        #: Lets a rank that waits for another show that it is alive.
        self.while_waiting: Callable[[], None] = lambda: None
        self._name = f"{token}-{_digest(host)}"

    def create(self) -> None:
        path = _prefix() + self._name
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        if not _is_mine(path):
            raise PermissionError(f"{path} is not this user's private folder")
        self.path = path

    def stem(self, rank: int) -> str:
        """The path of a rank's files, without the suffix."""
        if self.path is None:
            raise FileNotFoundError("there is no folder for black boxes")
        return os.path.join(self.path, f"rank-{rank}")

    @contextlib.contextmanager
    def first_to(self, task: str) -> Iterator[bool]:
        """Yield True on one rank of this node. The others wait until that one is through."""
        try:
            if self.path is None:
                raise FileNotFoundError
            path = os.path.join(self.path, f"{_digest(task)}.done")
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError:
            yield True  # twice is better than never
            return
        try:
            deadline = monotonic() + _PATIENCE
            while not (locked := try_lock(descriptor, fcntl.LOCK_EX)) and monotonic() < deadline:
                time.sleep(0.01)
                self.while_waiting()
            status = os.fstat(descriptor)
            first = locked and (not status.st_size or status.st_mtime < self._since)
            yield first
            if first:
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, status.st_size + 1)
        finally:
            os.close(descriptor)

    def leave(self, rank: int) -> None:
        if self.path is not None:
            remove_files(self.stem(rank))

    def sweep(self) -> None:
        """Of the folders that killed jobs left behind, keep the latest few, for a week."""
        kept = 0
        for folder in local_folders():
            with contextlib.suppress(OSError):
                if folder != self.path and not any(map(is_locked, boxes_in(folder))):
                    age = time.time() - os.stat(folder).st_mtime
                    has_boxes = bool(boxes_in(folder))
                    kept += int(has_boxes)
                    if age > _KEPT_FOR or (has_boxes and kept > _MOST_KEPT):
                        shutil.rmtree(folder)


def local_folders() -> list[str]:
    """This user's folders on this host, of running jobs and of killed ones, the latest first."""
    if missing_interfaces():
        return []
    found = {}
    prefixes = {_prefix(), _prefix_in(tempfile.gettempdir())}
    for folder in (path for prefix in prefixes for path in glob.glob(glob.escape(prefix) + "*")):
        with contextlib.suppress(OSError):
            if _is_mine(folder):
                found[folder] = os.stat(folder).st_mtime
    return sorted(found, key=found.__getitem__, reverse=True)


def boxes_in(folder: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), "rank-*.box")))


def make_own_folder() -> str:
    """A private folder that is swept up with the black boxes if its owner is killed."""
    parent, name = os.path.split(_prefix())
    return tempfile.mkdtemp(prefix=name + "agent-", dir=parent)


def remove_files(stem: str) -> None:
    """Remove a rank's files, and their folder if no black box is left in it."""
    for path in glob.glob(glob.escape(stem) + ".*"):
        with contextlib.suppress(OSError):
            os.unlink(path)
    folder = os.path.dirname(stem)
    if not glob.glob(os.path.join(glob.escape(folder), "rank-*")):
        shutil.rmtree(folder, ignore_errors=True)


def is_locked(box: str) -> bool:
    """Whether the rank that writes this black box is alive. Never ask about one's own."""
    if missing_interfaces():
        return False
    with open(box, "rb") as file:
        return not try_lock(file.fileno(), fcntl.LOCK_SH)


def is_locked_by_safedist(path: str) -> bool:
    """Whether an open file is a black box or a mark of `first_to`, and so not the script's."""
    return bool(re.search(r"/safedist-\d+-[^/]*/[^/]*\.(box|done)( \(deleted\))?$", path))


def try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _prefix() -> str:
    """How this user's folders begin. The watchdog writes there, so the mount must not go dead."""
    wanted = tempfile.gettempdir()
    local = (path for path in (wanted, "/tmp", "/dev/shm") if not mounts.is_on_network(path))
    return _prefix_in(next((path for path in local if os.access(path, os.W_OK)), wanted))


def _prefix_in(folder: str) -> str:
    return os.path.join(folder, f"safedist-{os.getuid()}-")


def _is_mine(path: str) -> bool:
    status = os.lstat(path)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:10]
