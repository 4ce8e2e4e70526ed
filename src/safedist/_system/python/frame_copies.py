"""Stand-ins for other threads' frames on free-threaded Python, where touching one can crash.

They have a frame's file, line, function and caller, and no variables.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import itertools
import os
import sys
from functools import lru_cache
from types import CodeType
from typing import Any, Iterable

from ..._base.background import all_threads
from . import dumps, native

#: The file and the function of a frame that could not be read. It counts as the script's.
UNKNOWN = "<unknown>"
#: From this release on, faulthandler.dump_traceback pauses the other threads while it reads.
_PAUSES_THREADS = sys.version_info >= (3, 14)
_FILE_NAME, _CLOSE_ON_EXEC = ctypes.create_string_buffer(b"safedist-stacks"), 1
_readings = itertools.count(1)


class FrameCopy:
    def __init__(self, file: str, line: int, function: str, caller: FrameCopy | None) -> None:
        self.f_code, self.f_lineno, self.f_back = _code_of(file, function), line, caller
        #: A thread that cannot be read must never seem to stand still.
        self.f_lasti = -next(_readings) if file == UNKNOWN else line
        self.f_locals: dict[str, Any] = {}


def has_gil() -> bool:
    """A free-threaded Python may turn the GIL on while it runs, but never off."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def copy_frames() -> dict[int, FrameCopy]:
    """The innermost frame of each thread."""
    dump = _dump() if _PAUSES_THREADS else ""
    dumped = dumps.places_in(dump)
    unread = {t.ident for t in all_threads() if t.ident and t.ident not in dumped}
    copies = {ident: _unknown() for ident in unread}
    for ident, places in dumped.items():
        if places:
            copies[ident] = _link(places, _unknown() if dumps.may_be_cut(places) else None)
    return copies


def _dump() -> str:
    with contextlib.suppress(OSError):
        # A Python that was built for an old C library has no os.memfd_create.
        descriptor = native.call("memfd_create", ctypes.addressof(_FILE_NAME), _CLOSE_ON_EXEC)
        with os.fdopen(descriptor, "rb") as file:
            faulthandler.dump_traceback(file)
            file.seek(0)
            return file.read().decode(errors="replace")
    return ""


def _link(places: Iterable[dumps.RawFrame], frame: FrameCopy | None) -> FrameCopy:
    for place in places:
        frame = FrameCopy(*place, frame)
    return frame or _unknown()


def _unknown() -> FrameCopy:
    return FrameCopy(UNKNOWN, 0, UNKNOWN, None)


@lru_cache(maxsize=None)
def _code_of(file: str, function: str) -> CodeType:
    """Always the same object for one function, as a real frame has."""
    return compile("", "", "exec").replace(co_filename=file, co_name=function)
