"""Noticing a change that no count shows, as one by NumPy or through a `.data` taken long before.

Every step keeps a few elements of each parameter. A few steps keep fingerprints of all elements.
"""

from __future__ import annotations

from collections import deque
from typing import Any, Mapping

import torch

from ..._system.torch import host_copies, states
from .fingerprints import Fingerprints
from .shadows import Shadow, Shadows

_ELEMENTS = 16
#: For a check: the steps that get fingerprints while an update is late.
_MOST_TRIES = 4
_address = torch.Tensor.data_ptr


class Samples:
    """Owns a view into each parameter, and the copies of those."""

    def __init__(self, parameters: list[Any]) -> None:
        self._parameters: list[Any] = [p for p in parameters if host_copies.readable(p) is p]
        self._addresses = [0] * len(self._parameters)
        self._views: list[Any] = [None] * len(self._parameters)
        self._shadows = Shadows()

    def copy(self) -> Shadow:
        addresses = list(map(_address, self._parameters))
        if addresses == self._addresses:
            return self._shadows.copy_again()
        each = zip(self._parameters, self._views, addresses, self._addresses)
        self._views = [view if now == was else _sample_of(p) for p, view, now, was in each]
        self._addresses = addresses
        return self._shadows.copy(self._views)

    def match(self, shadow: Shadow, copies: Mapping[int, torch.Tensor]) -> bool:
        """Whether the parameters' `copies`, which go by their ids, have what the shadow has."""
        sampled = shadow.on_host()
        return all(
            states.bytes_of(_sample_of(copies[id(parameter)])) == states.bytes_of(sampled[id(view)])
            for parameter, view in zip(self._parameters, shadow.tensors)
            if id(parameter) in copies
        )


class HiddenChanges:
    """Owns the evidence that the script changes weights between a step's end and the next update.

    A script that has done so once may do so in any step, also in rows that no sample has.
    """

    def __init__(self) -> None:
        #: Fingerprints from a step's end, and from before the update after it. The same twice if
        #: there was none: only reading them frees their memory.
        self._pairs: deque[tuple[Fingerprints, Fingerprints]] = deque()
        self._is_found = self._is_wanted = False
        #: The steps that have ended since the latest update, and between the two latest.
        self._steps, self._period = 0, 1

    def at_end_of_step(self, tensors: list[Any], is_due: bool) -> Fingerprints | None:
        """Where gradients accumulate, a check that is due awaits the step before an update."""
        self._steps, self._is_wanted = self._steps + 1, self._is_wanted or is_due
        is_last = 0 <= self._steps - self._period < _MOST_TRIES
        return Fingerprints(tensors) if self._is_wanted and is_last else None

    def before_update(self, at_end: Fingerprints | None, now: Fingerprints | None) -> None:
        """An optimizer is about to step. `now` is None if a change has been counted."""
        self._steps, self._period = 0, self._steps
        if at_end is not None:
            self._is_wanted = False
            self._add(at_end, now or at_end)

    def without_update(self, at_end: Fingerprints | None) -> None:
        """The next step has ended with none. What has changed by then, such as an EMA, may."""
        if at_end is not None:
            self._add(at_end, at_end)

    def are_seen(self, at_end: Fingerprints | None, copies: Mapping[int, torch.Tensor]) -> bool:
        """In any step so far, or in the parameters' `copies` since the step of `at_end`."""
        self._take_in()
        if self._is_found or at_end is None:
            return self._is_found
        before, now = at_end.by_id(), Fingerprints(copies.values()).by_id()
        return any(before.get(place) != now.get(id(copy)) for place, copy in copies.items())

    def _add(self, before: Fingerprints, after: Fingerprints) -> None:
        self._take_in()
        self._pairs.append((before, after))

    def _take_in(self) -> None:
        while self._pairs and self._pairs[0][1].has_landed():
            before, after = self._pairs.popleft()
            self._is_found |= before.in_order() != after.in_order()


def _sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """The first in memory: a GPU joins views in one kernel only if they have no gaps."""
    count = min(tensor.numel(), _ELEMENTS) if host_copies.has_no_gaps(tensor) else 1
    return tensor.detach().as_strided((count,), (1,))
