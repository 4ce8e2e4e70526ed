"""Calls of the C library, and a signal handler that needs neither the GIL nor a frame.

Python offers no such thing. Its own handlers wait for the main thread, a callback of ctypes takes
the GIL, and faulthandler's reads frames, which crashes on a thread that is entering a function.
So the handler is a loop over a list of C calls, given here as machine code of the kind that ctypes
makes for a callback. In C it is:

    for (struct call *call = *slot; call->function; call++)
        call->function(call->a, call->b, call->c, call->d);
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
from functools import lru_cache
from typing import Any, Sequence

#: The functions that return an address. The others return an int.
_RETURN_ADDRESS = ("malloc", "mmap")

#: A C function's address, and up to four integers or addresses for it.
Call = Sequence[int]

_WORDS_IN_CALL = 5
#: The loop for each kind of processor. The address of `slot` is appended to it.
_LOOPS = {
    "x86_64": bytes.fromhex(
        "f30f1efa"  # endbr64
        "53"  # push rbx
        "488b1d2c000000"  # mov rbx, [the address of slot]
        "488b1b"  # mov rbx, [rbx]
        "488b03"  # next: mov rax, [rbx]
        "4885c0"  # test rax, rax
        "7418"  # jz done
        "488b7b08"  # mov rdi, [rbx + 8]
        "488b7310"  # mov rsi, [rbx + 16]
        "488b5318"  # mov rdx, [rbx + 24]
        "488b4b20"  # mov rcx, [rbx + 32]
        "ffd0"  # call rax
        "4883c328"  # add rbx, 40
        "ebe0"  # jmp next
        "5b"  # done: pop rbx
        "c3"  # ret
        "cccccccccccccc"  # padding
    ),
    "aarch64": bytes.fromhex(
        "fd7bbea9"  # stp x29, x30, [sp, -32]!
        "f30b00f9"  # str x19, [sp, 16]
        "93010058"  # ldr x19, the address of slot
        "730240f9"  # ldr x19, [x19]
        "700240f9"  # next: ldr x16, [x19]
        "d00000b4"  # cbz x16, done
        "608640a9"  # ldp x0, x1, [x19, 8]
        "628e41a9"  # ldp x2, x3, [x19, 24]
        "00023fd6"  # blr x16
        "73a20091"  # add x19, x19, 40
        "faffff17"  # b next
        "f30b40f9"  # done: ldr x19, [sp, 16]
        "fd7bc2a8"  # ldp x29, x30, [sp], 32
        "c0035fd6"  # ret
    ),
}


def call(name: str, *arguments: int) -> int:
    """Call a function of the C library without the GIL. Raises OSError if it returns -1."""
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


class NativeHandler:
    """A signal handler that makes a list of C calls.

    Its memory is never freed, since a handler that was installed over it may chain to it.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        """Raises OSError on another kind of processor, and where memory may not be executable."""
        machine = os.uname().machine
        if machine not in _LOOPS or sys.maxsize < 2**32:
            raise OSError(f"there is no signal handler for {machine}")
        self._slot = ctypes.c_void_p.from_address(lasting(bytes(8)))
        self.set_calls(calls)
        code = _LOOPS[machine] + struct.pack("P", ctypes.addressof(self._slot))
        self.address = _executable(code)

    def set_calls(self, calls: Sequence[Call]) -> None:
        """Replace the list, whole. Each call must be safe in a signal handler."""
        words = [word for call in (*calls, ()) for word in (*call, *[0] * 5)[:_WORDS_IN_CALL]]
        self._slot.value = lasting(struct.pack(f"{len(words)}P", *words))


def _executable(code: bytes) -> int:
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = call("mmap", 0, len(code), mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)
    ctypes.memmove(address, code, len(code))
    call("mprotect", address, len(code), mmap.PROT_READ | mmap.PROT_EXEC)
    return address
