"""Tensors that lie on several ranks: DTensor, and the ShardedTensor of FSDP1."""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

import torch

from . import groups


class Part(NamedTuple):
    """This rank's part of a tensor. One that is not distributed is whole on each rank."""

    #: The first of the ranks that have the tensor between them, and how many they are.
    owner: int
    holders: int
    #: The same on those ranks that may have replicas of this part.
    place: str
    local: Any


def is_distributed(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (_has_mesh(value) or _is_sharded_tensor(value))


def part_of(tensor: Any, rank: int) -> Part:
    if _has_mesh(tensor):
        mesh = tensor.device_mesh
        return Part(
            int(mesh.mesh.min()), mesh.size(), str(mesh.get_coordinate()), tensor.to_local()
        )
    if not _is_sharded_tensor(tensor):
        return Part(rank, 1, "", tensor)
    members = groups.members_of(tensor._process_group or groups.world())
    local = [shard.tensor for shard in tensor.local_shards()]
    return Part(min(members), len(members), f"{members.index(rank)} of {len(members)}", local)


def settled(tensor: Any) -> Any:
    """With any reduction done that it still awaits. torch would save one rank's summand."""
    if not _has_mesh(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    replicate = _dtensor_module().Replicate()
    return tensor.redistribute(
        placements=[replicate if p.is_partial() else p for p in tensor.placements]
    )


def layout_of(tensor: Any) -> list[int | None] | None:
    """For each dimension of its mesh, the tensor's dimension that is split. None if it is whole."""
    if _has_mesh(tensor):
        return [getattr(placement, "dim", None) for placement in tensor.placements]
    return [0] if _is_sharded_tensor(tensor) else None


def new_part(shape: list[int], dtype: Any, layout: list[int | None], beside: Any) -> Any:
    """An empty tensor on the ranks of the distributed `beside`, and split like it if it fits."""
    if _is_sharded_tensor(beside):
        group, first = beside._process_group, beside.metadata().shards_metadata[0]
        return import_module("torch.distributed.fsdp._shard_utils")._create_chunk_sharded_tensor(
            torch.empty(shape, dtype=dtype, device=first.placement.device().type),
            group.rank(),
            group.size(),
            torch.cuda.device_count() or 1,
            group,
        )
    if list(beside.shape) == shape and any(split is not None for split in layout):
        return torch.empty_like(beside, dtype=dtype)
    api, mesh = _dtensor_module(), beside.device_mesh
    splits = [None] * mesh.ndim + layout  # a mesh for replicas may have been added or dropped
    placements = [api.Replicate() if d is None else api.Shard(d) for d in splits[-mesh.ndim :]]
    return api.zeros(shape, dtype=dtype, device_mesh=mesh, placements=placements)


def _is_sharded_tensor(tensor: Any) -> bool:
    return type(tensor).__name__ == "ShardedTensor"


def _has_mesh(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def _dtensor_module() -> Any:
    return import_module(
        "torch.distributed." + ("tensor" if groups.release() >= (2, 5) else "_tensor")
    )
