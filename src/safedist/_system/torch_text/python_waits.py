"""The files of Python's own library in which a thread stands while it waits, and for what."""

from __future__ import annotations

from enum import Enum, auto


class Awaited(Enum):
    """What a thread waits for."""

    THREAD = auto()  # a lock, an event or the end of another thread
    TASK = auto()  # as an executor's idle thread does
    CHILD = auto()
    DESCRIPTOR = auto()  # a pipe or a socket
    SHARED_LOCK = auto()  # a lock or a queue between processes
    POOL_RESULT = auto()  # as the threads that manage a pool of processes do


_BY_FILE = {
    "/threading.py": Awaited.THREAD,
    "/concurrent/futures/thread.py": Awaited.TASK,
    "/subprocess.py": Awaited.CHILD,
    "/multiprocessing/popen_fork.py": Awaited.CHILD,
    "/selectors.py": Awaited.DESCRIPTOR,
    "/multiprocessing/connection.py": Awaited.DESCRIPTOR,
    "/multiprocessing/queues.py": Awaited.SHARED_LOCK,
    "/multiprocessing/synchronize.py": Awaited.SHARED_LOCK,
    "/multiprocessing/pool.py": Awaited.POOL_RESULT,
    "/concurrent/futures/process.py": Awaited.POOL_RESULT,
}


def awaited_in(file: str) -> Awaited | None:
    """What a thread that stands still in this file waits for. None if it is no such file."""
    return next((what for end, what in _BY_FILE.items() if file.endswith(end)), None)
