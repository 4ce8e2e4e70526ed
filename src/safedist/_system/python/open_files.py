"""Writing out the files that a script has left open, as Python's own exit would."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import sys
from itertools import chain, compress, starmap
from typing import Any

#: By module and class, the files that are whole only once they are closed.
_PACKED = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile", "zipfile": "ZipFile"}


def flush_all() -> None:
    files = _objects_of(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in (sys.stdout, sys.stderr, *logging.getLogger().handlers, *files):
        with contextlib.suppress(Exception):
            file.flush()


def finish_all() -> None:
    """Flush every file, and close the packed ones. Only for a script that has ended."""
    flush_all()
    kinds = (getattr(sys.modules.get(module), name, None) for module, name in _PACKED.items())
    for file in _objects_of(*filter(None, kinds)):
        with contextlib.suppress(Exception):
            file.close()
    flush_all()


def _objects_of(*kinds: type) -> list[Any]:
    """Every object of these types. The search runs no bytecode, so no other thread runs meanwhile.

    A thread that is filling a tuple gets a SystemError if anything else refers to that tuple.
    """
    objects: list[Any] = []
    is_wanted = {id(kind) for kind in kinds}.__contains__
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    found = compress(objects, map(is_wanted, map(id, map(type, objects))))
    let_go = starmap(objects.clear, [()])
    return list(chain(fill, found, let_go))[1:-1]
