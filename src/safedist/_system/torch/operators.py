"""The operators of `torch.ops` by which DTensor and functional collectives issue and wait."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable

import torch
from torch.jit import _builtins

from .patching import AnyFunction, Patches, as_part_of, hide_from_compiler

WAITS = ("_c10d_functional::wait_tensor", "_c10d_functional::wait_tensors")
_ISSUING = ("_c10d_functional::", "_c10d_functional_autograd::", "_dtensor::shard_dim_alltoall")


class _StandIn(functools.partial):  # type: ignore[type-arg]
    """Calls a patch, and has the attributes of the native function, which torch hands on."""

    native: AnyFunction

    def __getattr__(self, name: str) -> Any:
        return getattr(self.native, name)


def issuing() -> list[str]:
    names = (name for name in torch._C._dispatch_get_all_op_names() if "." not in name)
    return [name for name in names if name.startswith(_ISSUING) and name not in WAITS]


def wrap(
    patches: Patches, names: Iterable[str], make: Callable[[AnyFunction], AnyFunction]
) -> None:
    """Wrap the native function behind each of those operators that this torch has.

    The operators themselves stay, since torch.compile knows them by their identity.
    """

    def stand_in_for(native: AnyFunction) -> AnyFunction:
        patch = as_part_of(torch._ops, make(native))
        hide_from_compiler(patch)
        stand_in = _StandIn(patch)
        stand_in.native = native
        # TorchScript looks an operator up by the id of its native function.
        if name := _builtins._find_builtin(native):
            _builtins._register_builtin(stand_in, name)
            patches.on_undo(lambda: _builtins._get_builtin_table().pop(id(stand_in)))
        return stand_in

    for name in names:
        if torch._C._jit_get_schemas_for_operator(name):
            operator = functools.reduce(getattr, name.split("::"), torch.ops)
            for owner in (operator, operator.default):
                patches.wrap(owner, "_op", stand_in_for)
