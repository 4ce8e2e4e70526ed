"""Seeing every eager collective, however the script imported it."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from . import groups
from .patching import AnyFunction, Patches, hide_from_compiler

if TYPE_CHECKING:
    from .._watch.recorder import Recorder

# ProcessGroup's methods, under every name they have had, and what users call them.
_METHODS = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": (
        "allgather",
        "_allgather_base",
        "all_gather_single",
        "allgather_coalesced",
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced",
    ),
    "reduce_scatter": (
        "reduce_scatter",
        "_reduce_scatter_base",
        "reduce_scatter_single",
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced",
    ),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "broadcast": ("broadcast",),
    "reduce": ("reduce",),
    "gather": ("gather", "gather_single", "gather_into_tensor"),
    "scatter": ("scatter",),
    "barrier": ("barrier",),
    "monitored_barrier": ("monitored_barrier",),
    "send": ("send",),
    "recv": ("recv", "recv_anysource"),
}
# These take their output first; the input says more.
_INPUT_SECOND = ("all_gather", "all_to_all", "gather")


def record_collectives(patches: Patches, recorder: Recorder) -> None:
    hide_from_compiler(*(f for f in vars(type(recorder)).values() if hasattr(f, "__code__")))
    for op, names in _METHODS.items():
        for name in names:
            make = functools.partial(_issuing, recorder, op, name)
            patches.wrap(
                dist.ProcessGroup, name, make, f"watching {op}" if name == names[0] else ""
            )
    work = getattr(groups.bindings, "Work", None)
    patches.wrap(work, "wait", functools.partial(_waiting, recorder), "telling when a rank blocks")
    patches.wrap(work, "is_completed", functools.partial(_polling, recorder))
    reducer = getattr(dist, "Reducer", None)
    make = functools.partial(_stepping, recorder)
    patches.wrap(reducer, "prepare_for_forward", make, "counting DDP's steps")
    if groups.checks_before_issuing():
        patches.wrap(reducer, "prepare_for_backward", functools.partial(_arming, recorder))


def _issuing(recorder: Recorder, op: str, name: str, original: AnyFunction) -> AnyFunction:
    tensor_at = int(op in _INPUT_SECOND)
    has_peer = name in ("send", "recv")

    def issue(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = recorder.begin(self, op, args, kwargs, tensor_at, has_peer)
        if call is None:
            return original(self, *args, **kwargs)
        try:
            work = original(self, *args, **kwargs)
        except BaseException as error:
            recorder.fail(call, error)
            raise
        recorder.issued(call, work)
        return work

    return issue


def _waiting(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = recorder.block(self, args[0] if args else kwargs.get("timeout"))
        if call is None:
            return original(self, *args, **kwargs)
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            recorder.fail(call, error)
            raise
        recorder.finish(call)
        return result

    return wait


def _polling(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def is_completed(self: Any) -> Any:
        completed = original(self)
        recorder.poll(self, completed)
        return completed

    return is_completed


def _stepping(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    # The reducer is the one place to see a step that puts nothing on the model or on DDP's type.
    def prepare_for_forward(self: Any, *args: Any) -> Any:
        recorder.step(self, sys._getframe(1))
        return original(self, *args)

    return prepare_for_forward


def _arming(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def prepare_for_backward(self: Any, *args: Any) -> Any:
        recorder.expect_backward()
        return original(self, *args)

    return prepare_for_backward
