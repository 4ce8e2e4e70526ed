"""Noticing SIGTERM and fatal signals, with no Python handler and no need for the GIL.

faulthandler's C handler writes the stacks to a file, which the watchdog and the neighbours look
at. To Python, SIGTERM still has its default action: a script that installs a handler later
replaces ours and is never asked to chain to it, and the wakeup fd stays free.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import time
from typing import NoReturn

from . import processes

#: A neighbour sends this to a frozen rank for its stack. None where there are no such signals.
STACK_SIGNAL = signal.SIGRTMIN + 9 if hasattr(signal, "SIGRTMIN") else None
_WORKER_PATIENCE = 0.25

_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class Signals:
    def __init__(self) -> None:
        self._term_file = self._fault_file = -1
        self._workers_path = ""
        self._handlers: dict[int, int] = {}

    def install(self, stem: str) -> None:
        """Take only what nobody else has taken. Stacks go to `stem`.term and `stem`.fault."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._term_file = os.open(f"{stem}.term", flags, 0o600)
        self._fault_file = os.open(f"{stem}.fault", flags, 0o600)
        self._workers_path = f"{stem}.workers"
        # Process 1 ignores a SIGTERM for which it has no handler, and must go on doing so.
        if _is_free(signal.SIGTERM) and os.getpid() != 1:
            # Next in the chain is libc's alarm(), called with the signal's number. So if the GIL
            # is never free again, SIGALRM still ends the process 15 s later.
            _set_handler(signal.SIGTERM, ctypes.cast(ctypes.CDLL(None).alarm, ctypes.c_void_p))
            self._register(signal.SIGTERM, self._term_file, chain=True)
        if STACK_SIGNAL is not None and _is_free(STACK_SIGNAL):
            self._register(STACK_SIGNAL, self._fault_file, chain=False)
        if not faulthandler.is_enabled():
            faulthandler.enable(self._fault_file)
            self._handlers[signal.SIGSEGV] = _get_handler(signal.SIGSEGV)

    def offer_stack_to_parent(self) -> None:
        """In a forked DataLoader worker, after `uninstall`."""
        if STACK_SIGNAL is not None and self._workers_path and _is_free(STACK_SIGNAL):
            with contextlib.suppress(OSError):
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                descriptor = os.open(self._workers_path, flags, 0o600)
                faulthandler.register(STACK_SIGNAL, descriptor, all_threads=False)

    def stack_of_worker(self, pid: int) -> str:
        """Only of one that sleeps: then its frames hold still, and it comes to no harm."""
        if STACK_SIGNAL is None or not processes.sleeps_with_handler(pid, STACK_SIGNAL):
            return ""
        with contextlib.suppress(OSError), open(self._workers_path, errors="replace") as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, STACK_SIGNAL)
            text, deadline = "", time.monotonic() + _WORKER_PATIENCE
            while " in _worker_loop" not in text and time.monotonic() < deadline:
                time.sleep(0.005)
                text += file.read()
            return text
        return ""

    def catches_sigterm(self) -> bool:
        return self._owns(signal.SIGTERM)

    def got_sigterm(self) -> bool:
        try:
            return self._term_file >= 0 and os.fstat(self._term_file).st_size > 0
        except OSError:
            return False

    def uninstall(self) -> None:
        if self._owns(signal.SIGSEGV):
            faulthandler.disable()
        for number in (signal.SIGTERM, STACK_SIGNAL):
            if number is not None and self._owns(number):
                faulthandler.unregister(number)
                _set_handler(number, None)
        # A handler that was installed over ours may chain to it, and so write to these files.
        if not any(_get_handler(number) for number in self._handlers):
            for descriptor in (self._term_file, self._fault_file):
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        self._handlers.clear()
        self._term_file = self._fault_file = -1

    def _register(self, number: int, descriptor: int, chain: bool) -> None:
        faulthandler.register(number, descriptor, chain=chain)
        self._handlers[number] = _get_handler(number)

    def _owns(self, number: int) -> bool:
        return number in self._handlers and _get_handler(number) == self._handlers[number]


def _is_free(number: int) -> bool:
    if _get_handler(number):
        return False
    # faulthandler may still believe that a handler which has since been replaced is in place.
    faulthandler.unregister(number)
    _set_handler(number, None)
    return True


def die_of_sigterm() -> NoReturn:
    """End as the process would have without safedist."""
    _set_handler(signal.SIGTERM, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)
