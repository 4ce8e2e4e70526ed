"""torch's hooks on a group, which also see the collectives that C++ issues. From torch 2.14."""

from __future__ import annotations

from enum import Enum
from typing import Any, Callable

from . import groups
from .methods import Method

_Hook = Callable[[Any], None]
_ID = 0x73616665
_GATHER, _SCATTER = Method("all_gather"), Method("reduce_scatter", 1)
# `tensor_at` is 0 for the input and 1 for the output: the tensor that the Python call goes by.
_METHODS = {
    **dict.fromkeys(("ALLREDUCE", "ALLREDUCE_COALESCED"), Method("all_reduce")),
    **dict.fromkeys(("ALLGATHER", "ALLGATHER_BASE", "ALLGATHER_COALESCED"), _GATHER),
    "ALLGATHER_INTO_TENSOR_COALESCED": _GATHER,
    **dict.fromkeys(("REDUCE_SCATTER", "REDUCE_SCATTER_BASE"), _SCATTER),
    "REDUCE_SCATTER_TENSOR_COALESCED": _SCATTER,
    **dict.fromkeys(("ALLTOALL", "ALLTOALL_BASE"), Method("all_to_all", sized=False)),
    "BROADCAST": Method("broadcast", rooted=True),
    "REDUCE": Method("reduce", rooted=True),
    "GATHER": Method("gather", rooted=True),
    "SCATTER": Method("scatter", 1, rooted=True),
    "BARRIER": Method("barrier", sized=False),
}
# pybind11 finds an enum's name by a search, which takes ten times as long as reading its value.
_BY_VALUE = {
    member.value: _METHODS.get(name)
    for name, member in getattr(groups.bindings, "HookOpName", Enum).__members__.items()
}


def exist(process_group: Any) -> bool:
    return hasattr(process_group, "register_pre_hook")


def switch(process_group: Any, are_on: bool, before: _Hook, after: _Hook | None) -> None:
    """No other thread may be making a call on the group."""
    if are_on:
        process_group.register_pre_hook(_ID, before)
        if after is not None:
            process_group.register_post_hook(_ID, after)
    else:
        process_group.unregister_pre_hook(_ID)
        if after is not None:
            process_group.unregister_post_hook(_ID)


def remove(process_group: Any) -> None:
    """Unhook a group. One that outlives Python crashes the process as it drops a Python hook."""
    if exist(process_group):
        process_group.unregister_pre_hook(_ID)
        process_group.unregister_post_hook(_ID)


def remove_all() -> None:
    for process_group in groups.registered():
        remove(process_group)


def read(arguments: Any) -> tuple[Method | None, Any, int | None]:
    """The collective if it is one, its tensor if it has just one, and its root in the group."""
    method = _BY_VALUE.get(arguments.name.value)
    if method is None:
        return None, None, None
    tensors = arguments.output_tensors if method.tensor_at else arguments.input_tensors
    return (
        method,
        tensors[0] if len(tensors) == 1 else None,
        arguments.root if method.rooted else None,
    )
