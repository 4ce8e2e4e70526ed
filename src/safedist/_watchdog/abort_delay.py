"""Holding back torch's own abort for the few seconds that a report needs."""

from __future__ import annotations

import ctypes
import signal

from .._observe.endings import get_handler, set_handler


class AbortDelay:
    """Only for a process whose backend has failed, and which torch is about to abort.

    torch's hook for that takes the GIL, so with the GIL held the abort would never come. libc's
    sleep(), as the handler of SIGABRT, is called with the signal's number and sleeps for 6 s.
    """

    def __init__(self) -> None:
        self._sleep = ctypes.cast(ctypes.CDLL(None).sleep, ctypes.c_void_p).value
        self._replaced: int | None = None

    def begin(self) -> None:
        if get_handler(signal.SIGABRT) != self._sleep:
            self._replaced = set_handler(signal.SIGABRT, self._sleep)

    def end(self) -> None:
        if get_handler(signal.SIGABRT) == self._sleep:
            set_handler(signal.SIGABRT, self._replaced)
