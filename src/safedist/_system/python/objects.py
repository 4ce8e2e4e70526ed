"""Finding the live objects of a type."""

from __future__ import annotations

import gc
from itertools import chain, compress, starmap
from typing import Any


def objects_of(*kinds: type) -> list[Any]:
    """Every object of these types. The search runs no bytecode, so no other thread runs meanwhile.

    A thread that is filling a tuple gets a SystemError if anything else refers to that tuple.
    """
    objects: list[Any] = []
    is_wanted = {id(kind) for kind in kinds}.__contains__
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    found = compress(objects, map(is_wanted, map(id, map(type, objects))))
    let_go = starmap(objects.clear, [()])
    return list(chain(fill, found, let_go))[1:-1]
