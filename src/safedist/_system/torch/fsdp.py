"""The models that FSDP has sharded, by its own notes on them. It calls no CUDA."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from typing import Any, Iterator, Tuple

from ..._core.evidence.model import TIED, Entry
from ..python.objects import instances_of

_FIRST = "torch.distributed.fsdp", "FullyShardedDataParallel"
_SECOND = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp"), "FSDPModule"
_WRAPPERS = re.compile(r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")

#: The id of the group over which a parameter is sharded, and the parameter.
_Sharded = Tuple[int, Entry]


def models_by_group() -> dict[int, list[list[Entry]]]:
    """Each model's parameters, by the id of the group over which they are sharded."""
    first = getattr(sys.modules.get(_FIRST[0]), _FIRST[1], None)
    second = [getattr(sys.modules.get(name), _SECOND[1], None) for name in _SECOND[0]]
    units = instances_of(*filter(None, [first, *second]))
    inner = {id(module) for unit in units for module in unit.modules() if module is not unit}
    found: dict[int, list[list[Entry]]] = defaultdict(list)
    for root in (unit for unit in units if id(unit) not in inner):
        by_group = defaultdict(list)
        read = _in_flat_parameters if first and isinstance(root, first) else _in_dtensors
        for group, entry in read(root):
            by_group[group].append(entry)
        for group, entries in by_group.items():
            found[group].append(entries)
    return {group: sorted(models) for group, models in found.items()}


def fsdp2_units(model: Any) -> list[Any]:
    """The modules in it that `fully_shard` was called on."""
    return [unit for unit in model.modules() if hasattr(type(unit), "_get_fsdp_state")]


def plain_name(name: str) -> str:
    """A tensor's name as it would be without FSDP1, activation checkpointing and torch.compile."""
    return _WRAPPERS.sub("", name)


def _in_flat_parameters(root: Any) -> Iterator[_Sharded]:
    for path, unit in root.named_modules():
        handle = vars(unit).get("_handle")  # from torch 2.1
        if handle is None:
            continue
        flat, group = handle.flat_param, id(handle.process_group)
        dtype, role = handle._orig_param_dtype, _role_of(flat)
        shapes = dict(zip(flat._fqns, flat._shapes))
        for name, shape in shapes.items():
            yield group, _entry(path, name, role, dtype, shape)
        for tie in flat._shared_param_infos:
            shape = shapes[_joined(tie.prim_module_name, tie.prim_param_name)]
            yield group, _entry(path, _joined(tie.module_name, tie.param_name), TIED, dtype, shape)


def _in_dtensors(root: Any) -> Iterator[_Sharded]:
    paths = {id(module): path for path, module in root.named_modules()}
    # Modules that are sharded together share one state.
    states = [unit._get_fsdp_state() for unit in fsdp2_units(root)]
    for state in {id(state): state for state in states}.values():
        parts = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for part in filter(None, parts):
            group = id(getattr(part.mesh_info, "shard_process_group", None))
            for held in part.fsdp_params:
                whole, place = held.sharded_param, held._module_info
                names = [(place.module, place.param_name, _role_of(whole))]
                ties = zip(place.shared_modules, place.shared_param_names)
                for module, name, role in [*names, *((*tie, TIED) for tie in ties)]:
                    path = paths.get(id(module), "")
                    yield group, _entry(path, name, role, whole.dtype, whole.shape)


def _role_of(parameter: Any) -> str:
    return "parameter" if parameter.requires_grad else "frozen"


def _entry(path: str, name: str, role: str, dtype: object, shape: Any) -> Entry:
    name = plain_name(_joined(path, name))
    return Entry(name, role, str(dtype).replace("torch.", ""), tuple(shape))


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
