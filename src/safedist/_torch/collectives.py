"""Seeing every eager collective, however the script imported it."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from . import arguments, groups
from .patching import AnyFunction, Patches, hide_from_compiler

if TYPE_CHECKING:
    from .._watch.recorder import Recorder

_IN_EVERY_RELEASE = ("allreduce", "allgather", "broadcast", "barrier", "send", "recv")


def record_collectives(patches: Patches, recorder: Recorder) -> None:
    for part in (recorder, recorder.steps):
        hide_from_compiler(*(f for f in vars(type(part)).values() if hasattr(f, "__code__")))
    for table, begin in (
        (arguments.COLLECTIVES, recorder.begin),
        (arguments.UNCOUNTED, recorder.begin_uncounted),
    ):
        for name, method in table.items():
            make = functools.partial(_issuing, recorder, begin, method)
            feature = f"watching {name}" if name in _IN_EVERY_RELEASE else ""
            patches.wrap(dist.ProcessGroup, name, make, feature)
    make = functools.partial(_issuing, recorder, recorder.begin_buffer_broadcast, arguments.BUFFERS)
    patches.wrap(dist, "_broadcast_coalesced", make, "watching DDP's buffer broadcast")
    work, reducer = getattr(groups.bindings, "Work", None), getattr(dist, "Reducer", None)
    for owner, name, maker, feature in (
        (work, "wait", _waiting, "telling when a rank blocks"),
        (work, "is_completed", _polling, ""),
        (reducer, "prepare_for_forward", _stepping, "counting DDP's steps"),
        (reducer, "prepare_for_backward", _arming, "noticing a skipped backward"),
    ):
        patches.wrap(owner, name, functools.partial(maker, recorder), feature)


def _issuing(
    recorder: Recorder, begin: AnyFunction, method: Any, original: AnyFunction
) -> AnyFunction:
    def issue(group: Any, *args: Any, **kwargs: Any) -> Any:
        call = begin(group, method, args, kwargs)
        if call is None:
            return original(group, *args, **kwargs)
        try:
            work = original(group, *args, **kwargs)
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
        recorder.steps.begin(self, sys._getframe(1))
        return original(self, *args)

    return prepare_for_forward


def _arming(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def prepare_for_backward(self: Any, *args: Any) -> Any:
        recorder.steps.expect_backward()
        return original(self, *args)

    return prepare_for_backward
