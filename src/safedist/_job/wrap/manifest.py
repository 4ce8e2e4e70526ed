"""Reading a module's manifest. It touches no values."""

from __future__ import annotations

import zlib
from typing import Any, Mapping, Sequence

import torch

from ..._findings.model.manifest import Entry, Manifest
from ..._system.torch import ddp

_DTYPES: dict[torch.dtype, str] = {}
_LAZY = (torch.nn.UninitializedParameter, torch.nn.parameter.UninitializedBuffer)


def build_manifest(
    module: torch.nn.Module, arguments: Mapping[str, Any]
) -> tuple[Manifest, list[torch.Tensor]]:
    """Leaves out whatever DDP, with these arguments, never sends between ranks.

    Also returns the trained parameters that have a dimension of size 1, whose stride is arbitrary.
    """
    parameters, buffers = ddp.shared_tensors(module)
    with_frozen = ddp.syncs_in_constructor(arguments)
    parameters = [pair for pair in parameters if with_frozen or pair[1].requires_grad]
    entries = [_entry(n, "parameter" if p.requires_grad else "frozen", p) for n, p in parameters]
    with_size_1: list[torch.Tensor] = [
        tensor
        for entry, (_, tensor) in zip(entries, parameters)
        if 1 in entry.shape and entry.role == "parameter"
        if type(tensor) is torch.nn.Parameter and tensor.layout == torch.strided
    ]
    if ddp.syncs_buffers(arguments):
        entries += [_entry(name, "buffer", buffer) for name, buffer in buffers]
    return Manifest(entries, ddp.shared_arguments(arguments, bool(buffers))), with_size_1


def _entry(name: str, role: str, tensor: torch.Tensor) -> Entry:
    if type(tensor) is not torch.nn.Parameter and isinstance(tensor, _LAZY):
        return Entry(name, role, "uninitialized", ())
    dtype = _DTYPES.get(tensor.dtype) or _DTYPES.setdefault(tensor.dtype, str(tensor.dtype)[6:])
    shape = tuple(tensor.shape)
    # Gradients are reduced in memory order. Other tensors are broadcast element by element.
    if role != "parameter" or tensor.layout != torch.strided or tensor.is_contiguous():
        return Entry(name, role, dtype, shape)
    stride = tuple(0 if size == 1 else step for size, step in zip(shape, tensor.stride()))
    return Entry(name, role, dtype, shape, stride)


def digest_strides(parameters: Sequence[torch.Tensor]) -> str:
    return f"{zlib.crc32(repr([parameter.stride() for parameter in parameters]).encode()):08x}"


def even_out_size_1_strides(parameters: Sequence[torch.Tensor]) -> None:
    """Give dimensions of size 1 their usual stride.

    DDP's constructor refuses ranks that differ in those strides, though no element lies elsewhere.
    """
    for parameter in parameters:
        usual = torch.empty(parameter.shape, device="meta").stride()
        steps = zip(parameter.shape, parameter.stride(), usual)
        stride = [default if size == 1 else step for size, step, default in steps]
        parameter.data = parameter.data.as_strided(parameter.shape, stride)
