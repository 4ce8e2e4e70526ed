"""Stopping the script's threads for good, while safedist's own go on.

Every thread gets a trace and a profile function. Python calls one of them before the next line,
call or `except` of that thread, and it never returns. A thread that is in C code finishes that.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import sys
import threading
import traceback
from ctypes import c_int, c_void_p, py_object
from itertools import chain, repeat, takewhile, tee
from types import FrameType
from typing import Any, Iterator

from ..._base.background import all_threads, is_own_thread, is_started_by_script
from ..._base.platform import PACKAGE_FOLDER
from . import native, stacks

#: The report and the hooks need the locks that a thread may hold while it is below one of these.
_HOLD_LOCKS = (
    PACKAGE_FOLDER,
    os.path.join(os.path.dirname(threading.__file__), "logging", ""),
    "<frozen importlib",
)
#: These hold their locks only in their own lines, and every thread has the first at its root.
_HOLD_LOCKS_BRIEFLY = (threading.__file__, queue.__file__)
_CALLED_BY_SAFEDIST = ("/structlog/", "/tenacity/")
_C_CALL = 4
_ALL_SIGNALS = ctypes.create_string_buffer(b"\xff" * 128)

#: The process in which the script has been halted, or 0.
_halted_in = 0
#: The only threads that are to stop. None stands for all of the script's.
_chosen: set[int | None] | None = None


def halt_script() -> None:
    """Stop the script. Any thread or signal handler may call it. A later thread may still run."""
    global _halted_in, _chosen
    if not _halted_in:
        _chosen = None
        _trace_all_threads()
        _halted_in = os.getpid()


def halt_daemon_threads() -> None:
    """Stop the script's daemon threads, as Python does after the last atexit function."""
    global _chosen
    own = filter(is_started_by_script, all_threads())
    daemons = {t.ident for t in own if t.daemon and t is not threading.current_thread()}
    if daemons and not _halted_in:
        _chosen = daemons
        _trace_all_threads()


def stop_here_if_safe(frame: FrameType | None) -> None:
    """Stop the calling thread, which stands in `frame`. If it holds a lock, that comes later."""
    if frame is not None and not _may_hold_lock(frame):
        _stop(frame)


def _stop(frame: FrameType) -> None:
    if _halted_in not in (0, os.getpid()):
        os._exit(1)  # a child that the script was just forking would otherwise stay for ever
    stacks.note_stopped(frame)
    while True:
        # A signal would bring the main thread back to Python, and into the script's handler.
        with contextlib.suppress(BaseException):
            native.call("pthread_sigmask", 0, ctypes.addressof(_ALL_SIGNALS), 0)  # 0 is SIG_BLOCK
            native.call("pause")


def _may_hold_lock(frame: FrameType) -> bool:
    return frame.f_code.co_filename in _HOLD_LOCKS_BRIEFLY or _is_below_lock_holder(frame)


def _is_below_lock_holder(frame: FrameType) -> bool:
    """Whether a caller may hold a lock that safedist needs.

    Code of the script or of a package is stopped whoever has called it.
    """
    for step, _ in traceback.walk_stack(frame):
        file = step.f_code.co_filename
        if file.startswith(_HOLD_LOCKS):
            return True
        is_users = stacks.is_script(file) or stacks.is_package(file)
        if is_users and not any(name in file for name in _CALLED_BY_SAFEDIST):
            return False
    return False


@ctypes.PYFUNCTYPE(c_int, c_void_p, py_object, c_int, c_void_p)  # type: ignore[untyped-decorator]
def _on_event(_: None, frame: FrameType, event: int, argument: int) -> int:
    if is_own_thread() or (_chosen is not None and threading.get_ident() not in _chosen):
        sys.settrace(None)
        sys.setprofile(None)
    elif event == _C_CALL and _starts_thread(argument) and not _is_below_lock_holder(frame):
        _stop(frame)  # the new thread would have no trace function
    else:
        stop_here_if_safe(frame)
    return 0


def _starts_thread(function: int) -> bool:
    name = getattr(ctypes.cast(function, py_object).value, "__name__", "")
    return name in ("start_new_thread", "start_joinable_thread")


def _api(name: str, arguments: int) -> Any:
    """A function of Python's C interface that takes addresses. It is called with the GIL held."""
    return ctypes.PYFUNCTYPE(c_void_p, *[c_void_p] * arguments)((name, ctypes.pythonapi))


def _trace_all_threads() -> None:
    if sys.version_info >= (3, 12):
        _api("PyEval_SetProfileAllThreads", 2)(_on_event, None)
        _api("PyEval_SetTraceAllThreads", 2)(_on_event, None)
    else:
        _trace_thread_by_thread()


def _trace_thread_by_thread() -> None:
    """Set the trace functions before Python 3.12.

    The loop is made of iterators and runs no bytecode, so no thread can end in the middle.
    """
    own_state = _api("PyThreadState_Get", 0)()
    interpreter = _api("PyInterpreterState_Main", 0)()
    seen: list[int] = []
    first = map(_api("PyInterpreterState_ThreadHead", 1), [interpreter])
    states = tee(takewhile(bool, chain(first, map(_api("PyThreadState_Next", 1), seen))), 3)
    tracer = repeat(_on_event), repeat(None)
    steps: list[Iterator[object]] = [map(seen.append, states[0])]
    if sys.version_info >= (3, 9):
        steps.append(map(_api("_PyEval_SetProfile", 3), states[1], *tracer))
        steps.append(map(_api("_PyEval_SetTrace", 3), states[2], *tracer))
    else:
        # Python 3.8 can set them only for the current thread.
        steps.append(map(_api("PyThreadState_Swap", 1), states[1]))
        steps.append(map(_api("PyEval_SetProfile", 2), *tracer))
        steps.append(map(_api("PyEval_SetTrace", 2), *tracer))
        steps.append(map(_api("PyThreadState_Swap", 1), repeat(own_state)))
    list(zip(*steps))
