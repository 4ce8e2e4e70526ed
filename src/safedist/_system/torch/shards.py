"""Sharded states as torch.distributed.checkpoint takes them: leaves, each under its path."""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
from importlib import import_module
from itertools import chain
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple, Union

import torch
import torch.distributed as dist

from . import groups, training

_PACKAGE, _FSDP = "torch.distributed.checkpoint", "torch.distributed.fsdp"
#: A name is the same with and without these, so that a resume may add or drop a wrapper.
_WRAPPERS = re.compile(r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")

Path = Tuple[Union[str, int], ...]


class SavedTensor(NamedTuple):
    shape: Sequence[int]
    dtype: Any


class Part(NamedTuple):
    """This rank's part of a leaf. A leaf that is no distributed tensor is whole on each rank."""

    #: The first of the ranks that have the leaf between them, and how many they are.
    owner: int
    holders: int
    #: The same on those ranks that may have replicas of this part.
    place: str
    local: Any


def can_save() -> bool:
    return groups.release() >= (2, 3)


def is_distributed(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and (
        hasattr(leaf, "device_mesh") or type(leaf).__name__ == "ShardedTensor"
    )


def part_of(leaf: Any, rank: int) -> Part:
    if not is_distributed(leaf):
        return Part(rank, 1, "", leaf)
    if (mesh := getattr(leaf, "device_mesh", None)) is not None:
        return Part(int(mesh.mesh.min()), mesh.size(), str(mesh.get_coordinate()), leaf.to_local())
    members = groups.members_of(leaf._process_group or groups.world())
    local = [shard.tensor for shard in leaf.local_shards()]
    return Part(min(members), len(members), f"{members.index(rank)} of {len(members)}", local)


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass with no backward, FSDP2's root has whole copies for its parameters."""
    for layer in model.modules():
        if hasattr(type(layer), "_get_fsdp_state"):
            layer.reshard()  # type: ignore[operator]


def buffer_names(model: torch.nn.Module) -> set[str]:
    return {_WRAPPERS.sub("", name) for name, _ in model.named_buffers(remove_duplicate=False)}


def state_of(model: Any, kept: Any) -> Any:
    """The state of `model`, or of its optimizer `kept`, with the parameters by their names."""
    if kept is model:
        return import_module(f"{_PACKAGE}.state_dict").get_model_state_dict(model)
    # torch's own call would fill an empty state by a step, and that changes the training.
    with _first_fsdp(model) as (fsdp, group):
        if fsdp is not None:
            return fsdp.optim_state_dict(model, kept, group=group)
    named = {id(parameter): _WRAPPERS.sub("", n) for n, parameter in model.named_parameters()}
    packed = kept.state_dict()
    indices = (index for own in packed["param_groups"] for index in own["params"])
    names = {i: named[id(p)] for i, p in zip(indices, training.parameters_of(kept))}
    return {
        **packed,
        "state": {names.get(index, index): own for index, own in packed["state"].items()},
        "param_groups": [
            {**own, "params": [names[index] for index in own["params"]]}
            for own in packed["param_groups"]
        ],
    }


def set_state(model: Any, kept: Any, state: Any) -> None:
    if kept is model:
        import_module(f"{_PACKAGE}.state_dict").set_model_state_dict(model, state)
        return
    # torch's own call drops the state of frozen parameters, and fails on checkpointed layers.
    with _first_fsdp(model) as (fsdp, group):
        if fsdp is not None:
            state = fsdp.optim_state_dict_to_load(model, kept, state, group=group)
    kept.load_state_dict(state)


def fill_state(model: Any, optimizer: Any, names: Iterable[object]) -> None:
    """Give the named parameters a state to load into, by a step with no effect.

    One that is frozen now may have been trained later. The others get none, which saves memory.
    """
    wanted = {_WRAPPERS.sub("", str(name)) for name in names}
    chosen = {id(p) for name, p in model.named_parameters() if wanted & _names_in(name, p)}
    parameters = training.parameters_of(optimizer)
    rates = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr")]
    gradients = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if id(parameter) in chosen else None
        for group, rate in rates:
            group["lr"] = rate * 0
        if any(parameter.grad is not None for parameter in parameters):
            optimizer.step()
    finally:
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
        for group, rate in rates:
            group["lr"] = rate


def leaves_of(state: Any, path: Path) -> dict[Path, Any]:
    """As torch names them from 2.4. Before, the paths depend on where the state has tensors."""
    items: Iterable[tuple[str | int, Any]]
    if isinstance(state, Mapping):
        items = ((str(key), item) for key, item in state.items())
    elif isinstance(state, list) and _has_inner_leaves(state):
        items = enumerate(state)
    else:
        return {path: state}
    return dict(chain.from_iterable(leaves_of(item, (*path, key)).items() for key, item in items))


def state_from(leaves: dict[Path, Any], present: Any) -> Any:
    """Undo `leaves_of`. That has made text of each key, so the keys take after `present`'s."""
    paths = {_key_of(path): path for path in leaves}
    nested = import_module(f"{_PACKAGE}._nested_dict").unflatten_state_dict(_by_key(leaves), paths)
    return _with_keys_of(present, nested)


def save(leaves: dict[Path, Any], folder: str) -> None:
    """Raises OSError on every rank if any could not write."""
    api: Any = import_module(_PACKAGE)

    class Planner(api.DefaultSavePlanner):  # type: ignore[misc]
        def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
            super().set_up_planner(*args, **kwargs)
            self.mappings = {_key_of(path): path for path in leaves}

    class Writer(api.FileSystemWriter):  # type: ignore[misc]
        def write_data(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().write_data(*args, **kwargs)
            except RuntimeError as error:
                # torch hides a full disk behind a failed check of its own.
                raise error.__context__ or error from None

    try:
        api.save(_by_key(leaves), storage_writer=Writer(folder), planner=Planner())
    except api.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(getattr(cause, "strerror", None) or str(cause).partition("\n")[0]) from None


def load(targets: dict[Path, Any], folder: str) -> dict[Path, Any]:
    """Tensors are filled in place. For any other leaf the target is None."""
    api: Any = import_module(_PACKAGE)
    loaded = _by_key(targets)

    # `load` itself wants the same keys on every rank.
    class Planner(api.DefaultLoadPlanner):  # type: ignore[misc]
        def set_up_planner(self, _: object, *args: Any, **kwargs: Any) -> None:
            super().set_up_planner(loaded, *args, **kwargs)

    api.load({}, storage_reader=api.FileSystemReader(folder), planner=Planner())
    return {path: loaded[_key_of(path)] for path in targets}


def leaves_in(folder: str) -> dict[Path, SavedTensor | None]:
    """None stands for a leaf that is no tensor."""
    metadata = import_module(_PACKAGE).FileSystemReader(folder).read_metadata()
    return {
        tuple(metadata.planner_data[key]): (
            SavedTensor(entry.size, entry.properties.dtype) if hasattr(entry, "size") else None
        )
        for key, entry in metadata.state_dict_metadata.items()
    }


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


def _has_inner_leaves(item: Any) -> bool:
    if isinstance(item, list):
        return any(map(_has_inner_leaves, item))
    return isinstance(item, (Mapping, torch.Tensor))


def _names_in(name: str, parameter: Any) -> set[str]:
    """A flat parameter of FSDP1's stands for several."""
    prefix, dot, last = name.rpartition(".")
    return {_WRAPPERS.sub("", prefix + dot + own) for own in getattr(parameter, "_fqns", [last])}


def _key_of(path: Path) -> str:
    return ".".join(map(str, path))


def _by_key(leaves: dict[Path, Any]) -> dict[str, Any]:
    return {_key_of(path): leaf for path, leaf in leaves.items()}


def _with_keys_of(present: Any, state: Any) -> Any:
    if not (isinstance(state, dict) and isinstance(present, dict)):
        return state
    known = {str(key): key for key in present}
    keys = (known.get(key, key) for key in state)
    return {key: _with_keys_of(present.get(key), item) for key, item in zip(keys, state.values())}
