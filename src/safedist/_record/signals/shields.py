"""Keeping a loader's workers alive through SIGTERM and SIGUSR1, which schedulers send to all.

Each worker has a handler for a signal of safedist's own, which turns those two off. Until the
script calls `should_stop`, nobody sends it. This module imports no torch: a fork server loads it.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import weakref
from multiprocessing import forkserver
from typing import Any

from ..._system.proc import procfs
from ..._system.python import native
from ..._system.python.native import NativeHandler
from .endings import set_handler
from .stop_signals import NUMBERS

#: The first raises a process's shield. The second ends it as its parent's SIGTERM would have.
_RAISE, _END = (getattr(signal, "SIGRTMIN", signal.NSIG) + offset for offset in (11, 12))
_ON_IMPORT = f"{__package__}.shield_on_import"
_server: Any = vars(forkserver)["_forkserver"]


def prepare(is_raised: bool) -> None:
    """Call this in the process that is to be shielded, after it has set its own handlers."""
    # A handler that does nothing, since the programs that a worker starts would inherit SIG_IGN.
    ignore, install = native.address_of("getpid"), native.address_of("signal")
    with contextlib.suppress(OSError):
        set_handler(_END, NativeHandler([(native.address_of("_exit"), 0)]).address)
        handler = NativeHandler([(install, number, ignore) for number in NUMBERS])
        native.call("signal", _RAISE, handler.address)
        if is_raised:
            os.kill(os.getpid(), _RAISE)


def lower() -> None:
    """Undo `prepare` in a fork server's child."""
    for number in (*NUMBERS, _END):
        set_handler(number, None)
    # The rank may have seen the server's handler in this child, and be about to send the signal.
    set_handler(_RAISE, int(signal.SIG_IGN))


class Shields:
    """Owns the list of this rank's workers. The script's threads call it."""

    def __init__(self) -> None:
        self.are_raised = False
        self._unshielded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._shielded_server = 0

    def before_start(self, process: Any) -> None:
        """Have a fork server that is about to start prepare too: its workers end when it does."""
        if _uses_fork_server(process) and _ON_IMPORT not in _server._preload_modules:
            _server._preload_modules = [*_server._preload_modules, _ON_IMPORT]

    def add(self, process: Any) -> None:
        self._unshielded.add(process)
        if self.are_raised:
            self.raise_all()

    def raise_all(self) -> None:
        """A worker that has not prepared yet is left for the next call."""
        self.are_raised = True
        for process in list(self._unshielded) if self._unshielded else ():
            popen = process._popen
            if popen is None or popen.returncode is not None:
                self._unshielded.discard(process)
                continue
            _end_by_own_signal(popen)
            if _raise_in(popen.pid):
                self._unshielded.discard(process)
            server = _uses_fork_server(process) and _server._forkserver_pid
            if server and server != self._shielded_server and _raise_in(server):
                self._shielded_server = server


def _uses_fork_server(process: Any) -> bool:
    return (process._start_method or multiprocessing.get_start_method()) == "forkserver"


def _raise_in(pid: int) -> bool:
    is_prepared = procfs.catches(pid, _RAISE)
    if is_prepared:
        with contextlib.suppress(OSError):
            os.kill(pid, _RAISE)
    return is_prepared


def _end_by_own_signal(popen: Any) -> None:
    """The loader and Python's exit both end a worker with `terminate`, and then wait for it."""
    held = weakref.proxy(popen)  # a cycle would keep the worker's pipes open

    def terminate() -> None:
        held._send_signal(_END if procfs.catches(held.pid, _END) else signal.SIGTERM)

    popen.terminate = terminate
