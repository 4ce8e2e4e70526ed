"""Functions of the C library whose arguments are all integers or addresses."""

from __future__ import annotations

import ctypes
import os
from functools import lru_cache
from typing import Any

#: The other functions return an int.
_RETURN_ADDRESS = ("malloc", "mmap")


def call(name: str, *arguments: int) -> int:
    """Other threads run meanwhile. Raises OSError if the function returns -1."""
    result: int = _function(name)(*map(ctypes.c_long, arguments))
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def address_of(name: str) -> int:
    return ctypes.cast(_function(name), ctypes.c_void_p).value or 0


def lasting(data: bytes) -> int:
    """The address of a copy of `data` that stays valid even while Python shuts down."""
    address = call("malloc", len(data))
    ctypes.memmove(address, data, len(data))
    return address


@lru_cache(maxsize=None)
def _function(name: str) -> Any:
    # Before glibc 2.34, the timers are in a library of their own.
    library = ctypes.CDLL("librt.so.1" if name.startswith("timer_") else None, use_errno=True)
    function = library[name]
    function.restype = ctypes.c_long if name in _RETURN_ADDRESS else ctypes.c_int
    return function
