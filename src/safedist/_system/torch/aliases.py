"""Counting the changes that a script makes to parameters through `.data`.

torch counts each change in place. But `.data` gives a second tensor on the same memory, with a
count of its own. So a property on `Parameter` keeps those tensors, to read their counts.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import Any, Iterable

import torch
from torch.nn import Parameter

from .host_copies import readable
from .patching import hide_from_compiler, is_compiling
from .states import count_changes

#: An evaluation may read `.data` in every pass, and no step ends meanwhile.
_MOST_KEPT = 4096

#: By the id of a parameter.
_owners: weakref.WeakValueDictionary[int, Aliases] = weakref.WeakValueDictionary()


class Aliases:
    """Owns the tensors that `.data` has given for some parameters, until it is told to let go."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._parameters = [p for p in parameters if readable(p) is p]
        self._kept: deque[torch.Tensor] = deque()
        self._dropping = threading.Lock()
        #: Assignments to `.data`, and the changes through aliases that are gone.
        self._past = 0
        _owners.update(dict.fromkeys(map(id, self._parameters), self))
        if "data" not in vars(Parameter):
            hide_from_compiler(_get, _set)
            Parameter.data = _PROPERTY  # type: ignore[assignment]
        weakref.finalize(self, _unpatch_if_unused).atexit = False

    def count_changes(self) -> int:
        """Any thread may ask. Beside `let_go` it may be too high, but never too low."""
        return (count_changes(list(self._kept)) if self._kept else 0) + self._past

    def let_go(self) -> None:
        """Keep only the counts. A later change through an alias from before is not seen."""
        if self._kept and self._dropping.acquire(blocking=False):
            try:
                while self._kept:
                    self._past += count_changes([self._kept[0]])
                    self._kept.popleft()
            finally:
                self._dropping.release()

    def note_alias(self, alias: torch.Tensor) -> None:
        if len(self._kept) >= _MOST_KEPT:
            self.let_go()
        # This shares the alias's count, but not a graph that the script may attach to that.
        self._kept.append(alias.detach())

    def note_assignment(self) -> None:
        self._past += 1
        self.let_go()  # or the parameter's earlier memory would stay in use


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


_PROPERTY = property(_get, _set)
