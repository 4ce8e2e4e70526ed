"""Counting the changes that a script makes to parameters through `.data`.

torch counts each change in place. But `.data` gives a second tensor on the same memory, with a
count of its own. So a property on `Parameter` keeps those tensors, to read their counts.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from typing import Any, Iterable

import torch
from torch.nn import Parameter

from .host_copies import readable
from .patching import hide_from_compiler, is_compiling
from .states import count_changes

#: An evaluation may read `.data` in every pass, so this many new ones are looked through at once.
_MOST_NEW = 4096

#: By the id of a parameter.
_owners: weakref.WeakValueDictionary[int, Aliases] = weakref.WeakValueDictionary()


class Aliases:
    """Owns the tensors that `.data` has given for some parameters, while those may be written."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._parameters = [p for p in parameters if readable(p) is p]
        self._kept: deque[torch.Tensor] = deque()
        self._dropping = threading.Lock()
        #: Assignments to `.data`, and the changes through aliases that are gone.
        self._past, self._limit = 0, _MOST_NEW
        _owners.update(dict.fromkeys(map(id, self._parameters), self))
        if "data" not in vars(Parameter):
            hide_from_compiler(_get, _set)
            Parameter.data = _PROPERTY  # type: ignore[assignment]
        weakref.finalize(self, _unpatch_if_unused).atexit = False

    def count_changes(self) -> int:
        """Any thread may ask. Beside `drop_unused` it may be too high, but never too low."""
        return (count_changes(list(self._kept)) if self._kept else 0) + self._past

    def drop_unused(self) -> None:
        """Let go of those that the script no longer has, and keep their counts."""
        if not self._kept or not self._dropping.acquire(blocking=False):
            return
        try:
            for _ in range(len(self._kept)):
                if _references_to_first(self._kept) > _UNUSED:
                    self._kept.append(self._kept[0])
                else:
                    self._past += count_changes([self._kept[0]])
                self._kept.popleft()
            self._limit = len(self._kept) + _MOST_NEW
        finally:
            self._dropping.release()

    def note_alias(self, alias: torch.Tensor) -> None:
        self._kept.append(alias)
        if len(self._kept) > self._limit:
            self.drop_unused()

    def note_assignment(self) -> None:
        self._past += 1
        self.drop_unused()  # or the parameter's earlier memory would stay in use


def _get(parameter: Any) -> Any:
    alias = super(Parameter, parameter).data
    if not is_compiling() and (owner := _owners.get(id(parameter))) is not None:
        owner.note_alias(alias)
    return alias


def _set(parameter: Any, value: Any) -> None:
    owner = None if is_compiling() else _owners.get(id(parameter))
    address = owner and parameter.data_ptr()
    super(Parameter, type(parameter)).data.__set__(parameter, value)
    # `Module.to` assigns also where it has nothing to move.
    if owner is not None and parameter.data_ptr() != address:
        owner.note_assignment()


def _unpatch_if_unused() -> None:
    if not list(_owners.values()) and vars(Parameter).get("data") is _PROPERTY:
        del Parameter.data


def _references_to_first(items: deque[Any]) -> int:
    return sys.getrefcount(items[0])


_PROPERTY = property(_get, _set)
_UNUSED = _references_to_first(deque([object()]))
