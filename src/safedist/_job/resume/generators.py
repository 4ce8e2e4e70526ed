"""The states of a rank's default random generators: Python's, NumPy's, torch's and its GPU's."""

from __future__ import annotations

import _random
import ctypes
import pickle
import random
import sys
from typing import Any, Mapping

import torch

from ..._system.torch import cuda, states
from . import contents

#: The bytes of NumPy's MT19937: 624 words and a position.
_MT19937_SIZE = 2500


class Generators:
    """Reads the states as bytes, in every step. Most steps leave the two slow ones as they are."""

    def __init__(self) -> None:
        self._python: tuple[object, bytes] = None, b""
        self._numpy: tuple[object, bytes] = None, b""
        self._on_gpu: torch.Generator | None = None
        self._pythons = vars(random)["_inst"]
        self._pythons_memory = _memory_at(id(self._pythons), _random.Random.__basicsize__)
        self._numpys: tuple[object, memoryview | None] = None, None

    def read(self) -> dict[str, bytes]:
        memory = self._pythons_memory.tobytes(), self._pythons.gauss_next
        if memory != self._python[0]:
            self._python = memory, pickle.dumps(random.getstate())
        found = {"python": self._python[1], "torch": _state_of(torch.default_generator)}
        if (numpys := sys.modules.get("numpy.random")) is not None:
            if (words := self._numpys_words(numpys)) is None or words != self._numpy[0]:
                self._numpy = words, pickle.dumps(numpys.get_state())
            found["numpy"] = self._numpy[1]
        if self._on_gpu is None and cuda.is_in_use():
            self._on_gpu = torch.cuda.default_generators[torch.cuda.current_device()]
        if self._on_gpu is not None:
            found["cuda"] = _state_of(self._on_gpu)
        return found

    def _numpys_words(self, numpys: Any) -> bytes | None:
        """None if the script has put another kind of generator in place."""
        if (generator := numpys.mtrand._rand._bit_generator) is not self._numpys[0]:
            is_usual = type(generator) is numpys.MT19937
            memory = _memory_at(generator.ctypes.state_address, _MT19937_SIZE) if is_usual else None
            self._numpys = generator, memory
        return None if self._numpys[1] is None else self._numpys[1].tobytes()


def _state_of(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def _memory_at(address: int, size: int) -> memoryview:
    """A generator's bytes are ten times as quick to read as its state."""
    return memoryview((ctypes.c_char * size).from_address(address))


def as_saved(read: Mapping[str, bytes]) -> Any:
    """What a checkpoint holds of them. `read` is from this process or one of its node."""
    decoders: Any = {"python": pickle.loads, "numpy": pickle.loads}
    return contents.on_host({n: decoders.get(n, states.from_bytes)(b) for n, b in read.items()})


def present_state() -> Any:
    return as_saved(Generators().read())


def restore(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(contents.as_it_was(state["numpy"]))
    if "cuda" in state and cuda.is_in_use():
        torch.cuda.set_rng_state(state["cuda"])
