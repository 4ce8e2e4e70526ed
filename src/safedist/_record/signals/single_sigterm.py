"""Sending SIGTERM to a script that handles it, in a launcher's place.

The launcher may send its own before or after. A second signal would enter the handler again and
cut its save short, so the script gets only the first of the two.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import struct
import threading

from ..._system.python import native
from ..._system.python.native import Call, NativeHandler
from .endings import get_handler, set_handler

#: The layout of glibc's `struct sigaction`, and the flag of a handler that takes three arguments.
_ACTION_SIZE, _FLAGS_AT, _SA_SIGINFO = 152, 136, 4


class SingleSigterm:
    """Owns a native handler in front of the script's. It runs on the watchdog's thread."""

    def __init__(self) -> None:
        self._has_come = ctypes.c_ubyte.from_address(native.lasting(bytes(1)))
        self._handler: NativeHandler | None = None
        self._pass_on: list[Call] = []

    def watch(self) -> None:
        """Note from now on whether SIGTERM comes. Call this before any rank is ended."""
        if self._handler is not None or _takes_signal_info():
            return
        with contextlib.suppress(OSError):
            self._pass_on = [(get_handler(signal.SIGTERM), signal.SIGTERM)]
            note = (native.address_of("memset"), ctypes.addressof(self._has_come), 1, 1)
            self._handler = NativeHandler([note, *self._pass_on])
            set_handler(signal.SIGTERM, self._handler.address)

    def send(self) -> None:
        """Send SIGTERM to the main thread and ignore the next, unless one has come already."""
        if self._has_come.value:
            return
        if self._handler is not None:
            ignore_next = (native.address_of("signal"), signal.SIGTERM, native.address_of("getpid"))
            self._handler.set_calls([ignore_next, *self._pass_on])
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _takes_signal_info() -> bool:
    """Whether a library's handler is in place to which the signal cannot be passed on."""
    action = ctypes.create_string_buffer(_ACTION_SIZE)
    native.call("sigaction", signal.SIGTERM, 0, ctypes.addressof(action))
    return bool(struct.unpack_from("i", action, _FLAGS_AT)[0] & _SA_SIGINFO)
