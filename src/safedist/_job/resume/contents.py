"""States as a checkpoint holds them: plain values and tensors on the host, shared with nothing."""

from __future__ import annotations

import copy
import io
import pickle
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from typing import Any, Callable, Mapping, MutableSequence

import torch

from ..._system.torch import host_copies, shards, states

#: The keys of a checkpoint that name no object, and the key of a rank's random generators.
STEP, BY_RANK, RANDOM = "step", "by_rank", "random generators"
#: Among a rank's own states: the step that they are from, if that is not the checkpoint's.
AS_OF = "as of step"
#: And the objects that differed by rank, where only the writer's could be saved.
WRITERS = "only the writer's"
#: Among the own states of a mark, and in no file: `Changes.changed_outside_ddp`.
CHANGED = "changed in place"
_NUMPY, _PATH = "numpy dtype", "pathlib path"
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SAMPLED, _BLOCK, _BLOCKS_AT_ONCE = 4096, 256, 1 << 14


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, with `convert` applied to all in them that is not plain."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list or kind is tuple:
        return kind([item if type(item) in _PLAIN else mapped(item, convert) for item in value])
    if not isinstance(value, dict):
        return convert(value)
    # A copy keeps the versions of a module's layers, which its state has as an attribute.
    result = copy.copy(value) if kind in (OrderedDict, Counter) else {}
    for key, item in value.items():
        result[key] = item if type(item) in _PLAIN else mapped(item, convert)
    return result


def on_host(state: Any) -> Any:
    """A copy that later steps leave alone. Tied tensors stay tied. It waits for the GPU."""
    copies: dict[object, torch.Tensor] = {}

    def convert(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return _plain(value)
        is_plain = host_copies.readable(value) is value
        key = (
            (value.data_ptr(), value.shape, value.stride(), value.dtype) if is_plain else id(value)
        )
        if key not in copies:
            copies[key] = value.detach().to("cpu", copy=True)
        return copies[key]

    return mapped(state, convert)


def plain(state: Any) -> Any:
    """As `on_host`, but its tensors are the state's own."""
    return mapped(state, lambda v: v if isinstance(v, torch.Tensor) else _plain(v, plain))


def _plain(value: Any, convert: Callable[[Any], Any] = on_host) -> Any:
    """`weights_only` refuses these types, which schedulers, samplers and configs often hold.

    `convert` is for what a container holds.
    """
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        return value.item()
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufcSU":
        data = states.from_bytes(value.tobytes())
        return {_NUMPY: value.dtype.str, "shape": list(value.shape), "bytes": data}
    if isinstance(value, Path):
        return {_PATH: str(value)}
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return convert(list(value))
    return convert(dict(value)) if isinstance(value, Mapping) else copy.deepcopy(value)


def as_it_was(state: Any, present: Any = None) -> Any:
    """Undo `on_host`. Tensors and containers take after their counterparts in `present`."""
    if isinstance(state, torch.Tensor):
        return state.to(present.device) if isinstance(present, torch.Tensor) else state
    if type(state) in (list, tuple):
        others = present if type(present) is type(state) and len(present) == len(state) else ()
        items = type(state)(map(as_it_was, state, others or [None] * len(state)))
        return deque(items, present.maxlen) if isinstance(present, deque) else items
    if not isinstance(state, dict):
        return state
    if _NUMPY in state:
        import numpy

        flat = numpy.frombuffer(states.bytes_of(state["bytes"]), state[_NUMPY])
        return flat.reshape(state["shape"]).copy()
    if _PATH in state:
        return Path(state[_PATH])
    known = present if isinstance(present, dict) else {}
    result = (
        defaultdict(known.default_factory) if isinstance(known, defaultdict) else copy.copy(state)
    )
    for key, item in state.items():
        result[key] = as_it_was(item, known.get(key))
    return result


def digest(state: Any) -> int:
    """Equal for equal states. Large tensors stay on their device, and it waits for the GPU."""

    def convert(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return zlib.crc32(to_bytes(_plain(value)))
        if (bits := host_copies.bits_of(value)) is not None:
            return tuple(value.shape), _sum_of(bits)
        has_data = value.device.type != "meta"
        return has_data and zlib.crc32(to_bytes(value.detach().to("cpu", copy=True)))

    return zlib.crc32(repr(mapped(state, convert)).encode(errors="backslashreplace"))


def _sum_of(bits: torch.Tensor) -> int:
    """From a sample, and from the sum of each block."""
    total = zlib.crc32(states.bytes_of(host_copies.spread(bits, _SAMPLED).cpu()))
    for part in bits.reshape(-1).split(_BLOCK * _BLOCKS_AT_ONCE):
        whole = len(part) - len(part) % _BLOCK
        sums = torch.cat([part[:whole].view(whole // _BLOCK, _BLOCK).sum(1), part[whole:].long()])
        total = zlib.crc32(states.bytes_of(sums.cpu()), total)
    return total


def is_loadable(state: Any) -> bool:
    """Whether `resume` could read it back. The tensors are left out of the trial."""
    try:
        from_bytes(
            to_bytes(mapped(state, lambda v: None if isinstance(v, torch.Tensor) else _plain(v)))
        )
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def not_finite(tensors: Mapping[str, Any]) -> list[str]:
    """The names of those that have a NaN or an infinity in this rank's part."""
    own = ((name, host_copies.readable(tensor)) for name, tensor in tensors.items())
    floats = ((name, t) for name, t in own if t is not None and t.dtype in _FLOATS)
    return [name for name, tensor in floats if not torch.isfinite(tensor).all()]


def without(state: Any, is_left_out: Callable[[Any, Any], bool]) -> Any:
    """Nested dicts, less the entries whose key and value `is_left_out` holds for."""
    if not isinstance(state, Mapping):
        return state
    return {k: without(v, is_left_out) for k, v in state.items() if not is_left_out(k, v)}


def has_weights(state: Any) -> bool:
    """Whether it holds a tensor of floats, unlike a loader's position."""
    return any(isinstance(v, torch.Tensor) and v.is_floating_point() for v in _leaves_of(state))


def has_shards(state: Any) -> bool:
    return any(map(shards.is_distributed, _leaves_of(state)))


def _leaves_of(state: Any) -> list[Any]:
    leaves: list[Any] = []
    mapped(state, leaves.append)
    return leaves


def to_bytes(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    return states.load(io.BytesIO(data))


def from_own_bytes(data: bytes) -> Any:
    """For bytes that a collective has brought, which torch's own calls unpickle too."""
    return states.load_trusted(io.BytesIO(data))
