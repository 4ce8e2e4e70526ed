"""What an optimizer keeps on the host, such as its rates and Adam's count of steps."""

from __future__ import annotations

import ctypes
import io
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch

from ..._system.torch import states


class OptimizerMark(NamedTuple):
    groups: list[dict[str, Any]]
    #: For each value of the state: its parameter, its key and itself.
    entries: list[tuple[Any, str, Any]]
    #: The places in `entries` of the values that are single numbers on the host, and their bytes.
    places: list[int]
    numbers: bytes

    def applied_to(self, optimizer: Any) -> dict[str, Any]:
        """The optimizer's `state_dict` as it was. Its large tensors are the present ones."""
        packed = dict(optimizer.state_dict())
        groups = list(zip(self.groups, packed["param_groups"]))
        index_of = {id(p): i for was, now in groups for p, i in zip(was["params"], now["params"])}
        packed["param_groups"] = [{**was, "params": now["params"]} for was, now in groups]
        present, places, numbers = packed["state"], set(self.places), io.BytesIO(self.numbers)
        state: dict[object, Any] = {}
        for place, (parameter, key, value) in enumerate(self.entries):
            index = index_of.get(id(parameter), parameter)
            if place in places:
                data = numbers.read(value.element_size())
                value = states.from_bytes(data, value.dtype, value.shape)
            # An optimizer's own `state_dict` may have left a value out, or packed it.
            if key in state.setdefault(index, dict(present.get(index, {}))):
                state[index][key] = value
        return {**packed, "state": state}


class OptimizerMarks:
    """Makes the marks of one optimizer. Most values are the same objects from step to step."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._values: list[Any] = []
        self._entries: list[tuple[Any, str, Any]] = []
        self._places: list[int] = []
        #: The memory of the single numbers. Reading it so takes a tenth of an operator's time.
        self._memory: list[Any] = []

    def mark(self) -> OptimizerMark:
        state = self._optimizer.state
        values = list(chain.from_iterable(map(dict.values, state.values())))
        if len(values) != len(self._values) or not all(map(is_, values, self._values)):
            self._values = values
            self._entries = [
                (p, key, value) for p, own in state.items() for key, value in own.items()
            ]
            self._places = [place for place, value in enumerate(values) if _is_host_number(value)]
            self._memory = [_memory_of(values[place]) for place in self._places]
        groups = list(map(dict, self._optimizer.param_groups))
        return OptimizerMark(groups, self._entries, self._places, b"".join(self._memory))


def _is_host_number(value: Any) -> bool:
    is_number = isinstance(value, torch.Tensor) and not value.is_cuda and value.numel() == 1
    return is_number and value.device.type == "cpu" and value.layout == torch.strided


def _memory_of(tensor: torch.Tensor) -> Any:
    return memoryview((ctypes.c_char * tensor.element_size()).from_address(tensor.data_ptr()))
