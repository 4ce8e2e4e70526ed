"""Reading a module's manifest. It touches no values."""

from __future__ import annotations

import zlib
from typing import Any, Iterator, Mapping

import torch

from .._torch import ddp
from .manifest import Entry, Manifest

_DTYPES: dict[torch.dtype, str] = {}
_LAZY = (torch.nn.UninitializedParameter, torch.nn.parameter.UninitializedBuffer)


def survey(module: torch.nn.Module, arguments: Mapping[str, Any]) -> Manifest:
    """Leaves out whatever DDP, with these arguments, never sends between ranks."""
    ignored, with_frozen = ddp.ignored_names(module), ddp.syncs_in_constructor(arguments)
    entries = [
        _entry(name, "parameter" if parameter.requires_grad else "frozen", parameter)
        for name, parameter in module.named_parameters()
        if name not in ignored and (with_frozen or parameter.requires_grad)
    ]
    buffers = [(name, buffer) for name, buffer in module.named_buffers() if name not in ignored]
    if ddp.syncs_buffers(arguments):
        entries += [_entry(name, "buffer", buffer) for name, buffer in buffers]
    return Manifest(entries, ddp.shared_arguments(arguments, bool(buffers)))


def _entry(name: str, role: str, tensor: torch.Tensor) -> Entry:
    name = ddp.plain_name(name)
    if isinstance(tensor, _LAZY):
        return Entry(name, role, "uninitialized", ())
    dtype = _DTYPES.get(tensor.dtype) or _DTYPES.setdefault(tensor.dtype, str(tensor.dtype)[6:])
    shape = tuple(tensor.shape)
    # Gradients are reduced in memory order. Other tensors are broadcast element by element.
    if role != "parameter" or tensor.layout != torch.strided or tensor.is_contiguous():
        return Entry(name, role, dtype, shape)
    stride = tuple(0 if size == 1 else step for size, step in zip(shape, tensor.stride()))
    return Entry(name, role, dtype, shape, stride)


def idle_strides(module: torch.nn.Module) -> str:
    """A digest of the strides that address nothing: those of dimensions of size 1."""
    strides = repr([parameter.stride() for parameter in _with_idle_strides(module)])
    return f"{zlib.crc32(strides.encode()):08x}"


def even_out_idle_strides(module: torch.nn.Module) -> None:
    """DDP's constructor refuses ranks that differ in them, though no element lies elsewhere."""
    for parameter in _with_idle_strides(module):
        usual = torch.empty(parameter.shape, device="meta").stride()
        steps = zip(parameter.shape, parameter.stride(), usual)
        stride = [default if size == 1 else step for size, step, default in steps]
        parameter.data = parameter.data.as_strided(parameter.shape, stride)


def _with_idle_strides(module: torch.nn.Module) -> Iterator[torch.nn.Parameter]:
    ignored = ddp.ignored_names(module)
    for name, parameter in module.named_parameters():
        plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
        if plain and parameter.requires_grad and 1 in parameter.shape and name not in ignored:
            yield parameter


def only_gpu(module: torch.nn.Module) -> int | None:
    """The GPU that holds all of the parameters, if there is one."""
    first = next(module.parameters(), None)
    if first is None or not first.is_cuda:
        return None
    return first.device.index if len({p.device for p in module.parameters()}) == 1 else None
