"""What a thread of this process that stands still may be waiting for."""

from __future__ import annotations

import os
from typing import Sequence

from .._background import native_id_of
from .._frames import Frame
from .._host import descriptors, syscalls
from .._torch_source.frames import is_torchs
from .pace.stack_reading import read_stack

#: A thread that stands in one of these waits for Python's own locks, queues or children.
_WAITS_OF_PYTHON = ("/threading.py", "/selectors.py", "/queues.py", "/synchronize.py")
#: Their managing threads wait for results from children, which are measured themselves.
_POOLS = ("/concurrent/futures/process.py", "/multiprocessing/pool.py")
_WAITS_OF_POOLS = ("/selectors.py", "/multiprocessing/connection.py")


def may_wait_for_gpu(thread: int) -> bool:
    """CUDA mostly spins while it waits, which is work. But it can be told to sleep."""
    reading = read_stack(thread)
    if reading is None or reading.file.endswith(_WAITS_OF_PYTHON):
        return False
    call = syscalls.syscall_of(os.getpid(), native_id_of(thread))
    if call is not None and call.name == "poll" and (polled := call.only_polled()):
        return not descriptors.target_of(os.getpid(), polled[0]).startswith(("socket:", "pipe:"))
    if call is not None and (call.is_sleep or call.name not in ("futex", "poll", "select")):
        return False
    # An executor's idle thread waits on a queue of C's, with no frame but Python's own.
    return reading.line is not None or is_torchs(reading.file)


def is_parked(thread: int, stack: Sequence[Frame]) -> bool:
    """Whether only another thread or a child can give it something to do."""
    outside = [frame for frame in stack if not frame.file.endswith(_WAITS_OF_POOLS)]
    if outside and outside[-1].file.endswith(_POOLS):
        return True
    call = syscalls.syscall_of(os.getpid(), native_id_of(thread))
    return call is not None and (call.needs_own_process or call.name == "wait4")
