"""The states of sharded models and of their optimizers, in a form that suits any world.

torch's own `get_state_dict` and `set_state_dict` are not used. They step an optimizer that has no
state yet, drop the state of frozen parameters, and fail on some models of FSDP1. All names are
plain ones, so that a resume may add or drop a wrapper.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from typing import Any, Iterator, Mapping

import torch
import torch.distributed as dist

from . import training
from .fsdp import fsdp2_units, plain_name
from .shards import is_distributed


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass with no backward, FSDP2's root has whole copies for its parameters."""
    for unit in fsdp2_units(model):
        unit.reshard()


def buffer_names(model: torch.nn.Module) -> set[str]:
    return {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}


def is_extra_state(name: str) -> bool:
    return name.endswith("_extra_state")


def model_state(model: Any) -> dict[str, Any]:
    with _fsdp1_in(model):
        return {plain_name(name): value for name, value in model.state_dict().items()}


def set_model_state(model: Any, state: Mapping[str, Any]) -> None:
    with _fsdp1_in(model):
        own = model.state_dict()  # it has the wrappers' names, and the versions of the layers
        own.update({name: state[plain_name(name)] for name in own})
        model.load_state_dict(own)


def optimizer_state(model: Any, optimizer: Any) -> dict[str, Any]:
    """With the parameters by their names in the model."""
    with _fsdp1_in(model) as (fsdp, group):
        if fsdp is not None:
            packed = fsdp.optim_state_dict(model, optimizer, group=group)
            return _renamed(packed, {name: plain_name(name) for name in _keys_in(packed)})
    named = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    packed, parameters = optimizer.state_dict(), training.parameters_of(optimizer)
    return _renamed(packed, {key: named[id(p)] for key, p in zip(_keys_in(packed), parameters)})


def set_optimizer_state(model: Any, optimizer: Any, state: dict[str, Any]) -> None:
    with _fsdp1_in(model) as (fsdp, group):
        if fsdp is not None:
            names = _keys_in(fsdp.optim_state_dict(model, optimizer, group=group))
            state = _renamed(state, {plain_name(name): name for name in names})
            state = fsdp.optim_state_dict_to_load(model, optimizer, state, group=group)
    optimizer.load_state_dict(state)


def parameters_by_name(model: Any) -> dict[str, Any]:
    """As an optimizer's state has them. A hook may rename a model's state, and FSDP1's are flat."""
    own = {plain_name(name): p for name, p in model.named_parameters() if is_distributed(p)}
    return {**model_state(model), **own}


@contextlib.contextmanager
def _fsdp1_in(model: Any) -> Iterator[tuple[Any, Any]]:
    """Yields FSDP1's class and its group, with sharded states turned on. Or else None twice."""
    api = sys.modules.get("torch.distributed.fsdp")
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


def _keys_in(packed: Mapping[str, Any]) -> list[Any]:
    """What stands for each parameter in an optimizer's state."""
    return [key for group in packed["param_groups"] for key in group["params"]]


def _renamed(packed: Mapping[str, Any], names: Mapping[Any, str]) -> dict[str, Any]:
    return {
        **packed,
        "state": {names.get(key, key): own for key, own in packed["state"].items()},
        "param_groups": [
            {**group, "params": [names[key] for key in group["params"]]}
            for group in packed["param_groups"]
        ],
    }
