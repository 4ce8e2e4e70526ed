"""The states of sharded models, and their tensors in a folder of torch.distributed.checkpoint.

torch's own `get_state_dict` and `set_state_dict` are not used. They step an optimizer that has no
state yet, drop the state of frozen parameters, and fail on some models of FSDP1.
"""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
from importlib import import_module
from typing import Any, Iterator, Mapping, NamedTuple, Tuple, Union

import torch
import torch.distributed as dist

from . import groups, training

_PACKAGE, _FSDP = "torch.distributed.checkpoint", "torch.distributed.fsdp"
#: A name is the same with and without these, so that a resume may add or drop a wrapper.
_WRAPPERS = re.compile(r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")

#: Where a tensor lies in a nested state: keys as text, and places in lists.
Path = Tuple[Union[str, int], ...]


class Part(NamedTuple):
    """This rank's part of a tensor. One that is not distributed is whole on each rank."""

    #: The first of the ranks that have the tensor between them, and how many they are.
    owner: int
    holders: int
    #: The same on those ranks that may have replicas of this part.
    place: str
    local: Any


def can_save() -> bool:
    return groups.release() >= (2, 3)


def is_distributed(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (_has_mesh(value) or _is_first_fsdps(value))


def part_of(tensor: Any, rank: int) -> Part:
    if _has_mesh(tensor):
        mesh = tensor.device_mesh
        return Part(
            int(mesh.mesh.min()), mesh.size(), str(mesh.get_coordinate()), tensor.to_local()
        )
    if not _is_first_fsdps(tensor):
        return Part(rank, 1, "", tensor)
    members = groups.members_of(tensor._process_group or groups.world())
    local = [shard.tensor for shard in tensor.local_shards()]
    return Part(min(members), len(members), f"{members.index(rank)} of {len(members)}", local)


def settled(tensor: Any) -> Any:
    """With any reduction done that it still awaits. torch would save one rank's summand."""
    if not _has_mesh(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    replicate = _tensors().Replicate()
    return tensor.redistribute(
        placements=[replicate if p.is_partial() else p for p in tensor.placements]
    )


def layout_of(tensor: Any) -> list[int | None] | None:
    """For each dimension of its mesh, the tensor's dimension that is split. None if it is whole."""
    if _has_mesh(tensor):
        return [getattr(placement, "dim", None) for placement in tensor.placements]
    return [0] if _is_first_fsdps(tensor) else None


def new_part(shape: list[int], dtype: Any, layout: list[int | None], beside: Any) -> Any:
    """An empty tensor on the ranks of the distributed `beside`, and split like it if it fits."""
    if _is_first_fsdps(beside):
        group, device = beside._process_group, torch.cuda.current_device()
        return import_module(f"{_FSDP}._shard_utils")._create_chunk_sharded_tensor(
            torch.empty(shape, dtype=dtype, device=device),
            group.rank(),
            group.size(),
            torch.cuda.device_count(),
            group,
        )
    if list(beside.shape) == shape and any(split is not None for split in layout):
        return torch.empty_like(beside, dtype=dtype)
    api, mesh = _tensors(), beside.device_mesh
    splits = [None] * mesh.ndim + layout  # a mesh for replicas may have been added or dropped
    placements = [api.Replicate() if d is None else api.Shard(d) for d in splits[-mesh.ndim :]]
    return api.zeros(shape, dtype=dtype, device_mesh=mesh, placements=placements)


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass with no backward, FSDP2's root has whole copies for its parameters."""
    for layer in model.modules():
        if hasattr(type(layer), "_get_fsdp_state"):
            layer.reshard()  # type: ignore[operator]


def plain_name(name: object) -> str:
    return _WRAPPERS.sub("", str(name))


def buffer_names(model: torch.nn.Module) -> set[str]:
    return {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}


def is_extra_state(name: str) -> bool:
    return name.endswith("_extra_state")


def model_state(model: Any) -> dict[str, Any]:
    with _first_fsdp(model):
        return {plain_name(name): value for name, value in model.state_dict().items()}


def set_model_state(model: Any, state: Mapping[str, Any]) -> None:
    with _first_fsdp(model):
        own = model.state_dict()  # it has the wrappers' names, and the versions of the layers
        own.update({name: state[plain_name(name)] for name in own})
        model.load_state_dict(own)


def optimizer_state(model: Any, optimizer: Any) -> dict[str, Any]:
    """With the parameters by their names in the model."""
    with _first_fsdp(model) as (fsdp, group):
        if fsdp is not None:
            return dict(fsdp.optim_state_dict(model, optimizer, group=group))
    named = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    packed = optimizer.state_dict()
    indices = (index for own in packed["param_groups"] for index in own["params"])
    names = {i: named[id(p)] for i, p in zip(indices, training.parameters_of(optimizer))}
    return {
        **packed,
        "state": {names.get(index, index): own for index, own in packed["state"].items()},
        "param_groups": [
            {**own, "params": [names[index] for index in own["params"]]}
            for own in packed["param_groups"]
        ],
    }


def set_optimizer_state(model: Any, optimizer: Any, state: dict[str, Any]) -> None:
    with _first_fsdp(model) as (fsdp, group):
        if fsdp is not None:
            state = fsdp.optim_state_dict_to_load(model, optimizer, state, group=group)
    optimizer.load_state_dict(state)


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def save(tensors: Mapping[Path, Any], folder: str) -> None:
    """Raises OSError on every rank if any could not write."""
    api: Any = import_module(_PACKAGE)
    by_key = {key_of(path): tensor for path, tensor in tensors.items()}

    # With the paths, torch's tools can put the folder together as a nested state.
    class Planner(api.DefaultSavePlanner):  # type: ignore[misc]
        def create_local_plan(self) -> Any:
            self.mappings = {key_of(path): path for path in tensors}
            return super().create_local_plan()

    class Writer(api.FileSystemWriter):  # type: ignore[misc]
        def write_data(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().write_data(*args, **kwargs)
            except RuntimeError as error:
                # torch hides a full disk behind a failed check of its own.
                raise error.__context__ or error from None

    try:
        api.save(by_key, storage_writer=Writer(folder), planner=Planner())
    except api.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(getattr(cause, "strerror", None) or str(cause).partition("\n")[0]) from None


def load(by_key: dict[str, Any], folder: str) -> None:
    """Fill the tensors in place."""
    api: Any = import_module(_PACKAGE)

    # `load` itself wants the same keys on every rank.
    class Planner(api.DefaultLoadPlanner):  # type: ignore[misc]
        def set_up_planner(self, _: object, *args: Any, **kwargs: Any) -> None:
            super().set_up_planner(by_key, *args, **kwargs)

    api.load({}, storage_reader=api.FileSystemReader(folder), planner=Planner())


@contextlib.contextmanager
def _first_fsdp(model: Any) -> Iterator[tuple[Any, Any]]:
    """Yields FSDP1's class and its group, with sharded states turned on. Or else None twice."""
    api = sys.modules.get(_FSDP)
    wrappers = api.FullyShardedDataParallel.fsdp_modules(model) if api else []
    if api is None or not wrappers:
        yield None, None
        return
    fsdp, first = api.FullyShardedDataParallel, wrappers[0]
    is_hybrid = "HYBRID" in first.sharding_strategy.name
    configs = api.ShardedStateDictConfig(False), api.ShardedOptimStateDictConfig(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FSDP.state_dict_type", FutureWarning)
        with fsdp.state_dict_type(model, api.StateDictType.SHARDED_STATE_DICT, *configs):
            yield fsdp, dist.group.WORLD if is_hybrid else first.process_group


def _is_first_fsdps(tensor: Any) -> bool:
    return type(tensor).__name__ == "ShardedTensor"


def _has_mesh(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def _tensors() -> Any:
    """Where DTensor's functions are."""
    return import_module(
        "torch.distributed." + ("tensor" if groups.release() >= (2, 5) else "_tensor")
    )
