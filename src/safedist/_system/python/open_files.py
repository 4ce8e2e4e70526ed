"""The files that a script has left open, for Python's own exit to write out."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
from stat import S_ISFIFO

from .objects import objects_of

#: By module and class, the files that are whole only once they are closed.
_PACKED = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile", "zipfile": "ZipFile"}


def flush_all() -> None:
    files = objects_of(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in (sys.stdout, sys.stderr, *logging.getLogger().handlers, *files):
        with contextlib.suppress(Exception):
            file.flush()


def writes_to_pipe() -> bool:
    """Whether a file is open for writing to a pipe, other than this process's own output."""
    for file in objects_of(io.FileIO):
        with contextlib.suppress(OSError, ValueError):
            if file.writable() and file.fileno() > 2 and S_ISFIFO(os.fstat(file.fileno()).st_mode):
                return True
    return False


def writes_packed_file() -> bool:
    kinds = (getattr(sys.modules.get(module), name, None) for module, name in _PACKED.items())
    for file in objects_of(*filter(None, kinds)):
        # A file whose constructor has failed lacks attributes.
        with contextlib.suppress(AttributeError, ValueError):
            if isinstance(file, io.IOBase):
                is_writing = not file.closed and file.writable()
            else:
                is_writing = file.fp is not None and file.mode != "r"
            if is_writing:
                return True
    return False
