"""The patches on torch's methods that see every eager collective, however it was imported."""

from __future__ import annotations

from datetime import timedelta
from functools import partial
from sys import _getframe
from threading import get_ident
from time import monotonic
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist

from ..._base.log import log
from ..._core.snapshot import IN_FUTURE, IN_STORE, IN_UNRECORDED
from ..._system.boxes.blackbox import ISSUED, RETURNED, WAITING
from ..._system.torch import cuda, ddp, groups, hooks, methods, operators
from ..._system.torch.methods import Method
from ..._system.torch.patching import (
    AnyFunction,
    Patches,
    hide_from_compiler,
    hide_package_from_compiler,
)
from ..._system.torch_text.errors import echo_of
from ..._system.torch_text.frames import is_ddp_comm_hook
from . import transfers, uncounted
from .groups import Group, OpenCall
from .recorder import Recorder
from .steps import Steps

_IN_EVERY_RELEASE = ("allreduce", "allgather", "broadcast", "barrier", "send", "recv")


def record_collectives(patches: Patches, recorder: Recorder, steps: Steps) -> None:
    for owner in (Recorder, Steps, uncounted):
        hide_from_compiler(*(f for f in vars(owner).values() if _is_own_function(f)))
    hide_package_from_compiler()
    patches.on_undo(hooks.remove_all)
    group, store = dist.ProcessGroup, groups.bindings.Store
    work, future = getattr(groups.bindings, "Work", None), getattr(torch._C, "Future", None)
    reducer = getattr(dist, "Reducer", None)
    for name, method in methods.COLLECTIVES.items():
        patches.wrap(group, name, partial(_issuing_collective, recorder, method), _feature(name))
    for name, method in methods.UNCOUNTED.items():
        make = partial(_issuing, recorder, partial(uncounted.begin, recorder), method)
        patches.wrap(group, name, make, _feature(name))
    make = partial(_issuing, recorder, steps.begin_buffer_broadcast, methods.BUFFERS)
    patches.wrap(dist, "_broadcast_coalesced", make, "watching DDP's buffer broadcast")
    patches.wrap(work, "wait", partial(_waiting, recorder), "telling when a rank blocks")
    patches.wrap(work, "is_completed", partial(_polling, recorder))
    patches.wrap(work, "get_future", partial(_taking_future, recorder))
    patches.wrap(future, "wait", partial(_waiting_unrecorded, IN_FUTURE, recorder))
    patches.wrap(future, "done", partial(_polling_unrecorded, recorder))
    patches.wrap(store, "check", partial(_polling_unrecorded, recorder))
    for name in methods.BLOCKING_ON_STORE:
        patches.wrap(store, name, partial(_waiting_unrecorded, IN_STORE, recorder))
    for owner, name in (*methods.outside_groups(), *methods.in_rpc()):
        patches.wrap(owner, name, partial(_waiting_unrecorded, IN_UNRECORDED, recorder))
    patches.wrap(group, "_start_coalescing", partial(_starting_batch, recorder))
    patches.wrap(group, "_end_coalescing", partial(_ending_batch, recorder))
    patches.wrap(group, "abort", partial(_aborting, recorder))
    patches.wrap(reducer, "prepare_for_forward", partial(_stepping, steps), "counting DDP's steps")
    patches.wrap(
        reducer,
        "prepare_for_backward",
        partial(_expecting_backward, steps),
        "noticing a skipped backward",
    )
    natively = partial(_waiting_natively, recorder)
    patches.wrap(reducer, "_rebuild_buckets", lambda original: ddp.as_its_own(natively(original)))
    operators.wrap(patches, operators.WAITS, natively)
    if hooks.exist(group) and cuda.has_nccl():
        operators.wrap(patches, operators.issuing(), partial(_issuing_natively, steps))
    patches.wrap(*methods.BACKWARD, partial(_running_backward, recorder, steps))


def _is_own_function(value: object) -> bool:
    return hasattr(value, "__code__") and value.__module__.startswith("safedist.")


def _feature(name: str) -> str:
    """What is lost if a method cannot be patched. Empty for one that some releases lack."""
    return f"watching {name}" if name in _IN_EVERY_RELEASE else ""


def _issuing_collective(recorder: Recorder, method: Method, original: AnyFunction) -> AnyFunction:
    """The patch on a method that issues a collective.

    This and `_waiting` run in every collective, so their usual path is spelled out.
    """
    tensor_at, reduces, rooted = method.tensor_at + 1, method.reduces, method.rooted
    by_object, ring, begin = recorder.groups.by_object, recorder.ring, recorder.begin
    option_types, code_of = methods.OPTIONS, methods.code_of_reduction
    table, fake_work = recorder.stacks, methods.FAKE_WORK

    def issue(*args: Any, **kwargs: Any) -> Any:
        call = None
        group: Group | None
        try:
            self = args[0]  # a parameter of its own would have to be packed with the rest again
            try:
                group, tensor, options = by_object[id(self)], args[tensor_at], args[-1]
                if type(tensor) is list:
                    tensor = tensor[0]
                dtype, shape = tensor.dtype, tensor.shape
            except (LookupError, AttributeError):
                group, options = recorder.groups.group_of(self), None
                tensor, dtype, shape = methods.first_tensor(args, tensor_at)
            if type(options) not in option_types:
                options = methods.options_in(args, kwargs)
            if group is not None and recorder.active:
                if options is None:
                    choice = -1
                else:
                    choice = code_of(options.reduceOp) if reduces else 0
                    if rooted:
                        choice += options.rootRank << 8
                if group.cpu_part is not None and methods.runs_on_cpu(tensor, options):
                    group = group.cpu_part
                key = issue, choice, dtype, shape, table.backward
                site = group.routes.find(key) or recorder.describe(
                    group, method, tensor, options, key
                )
                if site is not None:
                    if group.comparable:
                        counted = group.read_counter(self)
                    else:
                        counted = group.count(self) if group.is_counted else None
                    call = begin(group, site, counted, options)
        except Exception as error:
            log.trouble("record a collective", error)
        if call is None:
            with recorder.unrecorded_wait(IN_UNRECORDED):
                return original(*args, **kwargs)
        try:
            work = original(*args, **kwargs) if kwargs else original(*args)
        except BaseException as error:
            recorder.fail_to_issue(call, error)
            raise
        if (
            recorder.latest != call.index
            or recorder.destroyed
            or call.group.tie
            or type(work) is fake_work
        ):
            recorder.issued(call, work)
        elif work is None:  # NCCL's answer to a call that is not asynchronous
            call.group.finished += 1
            recorder.progress += 1
            call.state = ring[call.slot] = RETURNED
        else:
            call.work = ref(work)
            call.state = ring[call.slot] = ISSUED
        return work

    return issue


def _issuing(
    recorder: Recorder, begin: AnyFunction, method: Any, original: AnyFunction
) -> AnyFunction:
    """The patch on any other call that issues something. `begin` records the call."""

    def issue(group: Any, *args: Any, **kwargs: Any) -> Any:
        is_fake = methods.is_fake(methods.read_transfer(args)[0])
        call = None if is_fake else begin(group, method, args, kwargs)
        if call is None:
            with recorder.unrecorded_wait(IN_UNRECORDED):
                return original(group, *args, **kwargs)
        try:
            work = original(group, *args, **kwargs)
        except BaseException as error:
            recorder.fail_to_issue(call, error)
            raise
        recorder.issued(call, work)
        return work

    return issue


def _waiting(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    current, ring = recorder.current, recorder.ring
    wait_unrecorded = _waiting_unrecorded(IN_UNRECORDED, recorder, original)

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = current.get(get_ident())
        if (
            call is None
            or call.index != recorder.latest
            or not call.slot
            or call.work() is not self
            or (args or kwargs or recorder.long_calls or recorder.destroyed)
        ):
            call = recorder.block(self, args[0] if args else kwargs.get("timeout"))
            if call is None:
                return wait_unrecorded(self, *args, **kwargs)
            try:
                result = original(self, *(args if args or kwargs else _own_limit(call)), **kwargs)
            except BaseException as error:
                recorder.fail(call, error)
                raise
            recorder.finish(call)
            return result
        call.state = ring[call.slot] = WAITING
        try:
            result = original(self)
        except BaseException as error:
            recorder.fail(call, error)
            raise
        if call.index == recorder.latest:
            call.group.finished += 1
            recorder.progress += 1
            call.state = ring[call.slot] = RETURNED
        else:
            recorder.finish(call)
        return result

    return wait


def _own_limit(call: OpenCall) -> tuple[timedelta, ...]:
    """The arguments of `wait` that make a recv from any rank raise when plain torch would.

    Only gloo can end that call, and the group's own timeout has safedist's margin added.
    """
    is_from_anyone = call.site.op == "recv" and call.site.peer is None
    timeout = is_from_anyone and call.group.backend == "gloo" and call.group.timeout_now()
    return (timedelta(seconds=timeout),) if timeout else ()


def _polling(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def is_completed(self: Any) -> Any:
        completed = original(self)
        recorder.poll(self, completed)
        return completed

    return is_completed


def _polling_unrecorded(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def poll(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_ready = original(self, *args, **kwargs)
        if not is_ready:
            recorder.gave_up_at[get_ident()] = monotonic()
        return is_ready

    return poll


def _taking_future(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def get_future(self: Any) -> Any:
        recorder.note_future(self, is_ddp_comm_hook(_getframe(1).f_code.co_filename))
        return original(self)

    return get_future


def _waiting_unrecorded(activity: str, recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        with recorder.unrecorded_wait(activity):
            return original(self, *args, **kwargs)

    return wait


def _starting_batch(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def start(self: Any, *args: Any, **kwargs: Any) -> Any:
        group = recorder.groups.by_object.get(id(self))
        count = group.next_position() if group else 0
        original(self, *args, **kwargs)
        if group is not None and not group.waits_on_host:
            group.batch = [], count

    return start


def _ending_batch(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def end(self: Any, *args: Any, **kwargs: Any) -> Any:
        calls = transfers.take_batch(recorder.groups.by_object.get(id(self)))
        if not calls:
            return original(self, *args, **kwargs)
        with uncounted.launching(recorder, calls) as launched:
            work = original(self, *args, **kwargs)
        launched(work)
        return work

    return end


def _aborting(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    def abort(self: Any) -> Any:
        if (group := recorder.groups.by_object.get(id(self))) is not None:
            hooks.remove(self)
            group.is_aborted = not group.waits_on_host  # gloo's calls go on
        return original(self)

    return abort


def _stepping(steps: Steps, original: AnyFunction) -> AnyFunction:
    # The reducer is the one place to see a step that puts nothing on the model or on DDP's type.
    def prepare_for_forward(self: Any, *args: Any) -> Any:
        steps.begin(self, _getframe(1))
        return original(self, *args)

    return prepare_for_forward


def _expecting_backward(steps: Steps, original: AnyFunction) -> AnyFunction:
    def prepare_for_backward(self: Any, *args: Any) -> Any:
        steps.expect_backward()
        return original(self, *args)

    return prepare_for_backward


def _issuing_natively(steps: Steps, original: AnyFunction) -> AnyFunction:
    """The patch on an operator whose collective only torch's hooks can record."""

    def issue(*args: Any, **kwargs: Any) -> Any:
        steps.need_hooks()
        return original(*args, **kwargs)

    return issue


def _waiting_natively(recorder: Recorder, original: AnyFunction) -> AnyFunction:
    """The patch on a function that waits for other ranks in C++, with no recorded call."""

    def wait(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            _pass_on(recorder, error)
            raise

    return wait


def _pass_on(recorder: Recorder, error: BaseException) -> None:
    """Prepare an error from C++ for the script, and take the patch's frame out of its traceback."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    recorder.on_unrecorded_error(error)
    if echo := echo_of(error):
        recorder.native_echo = monotonic(), echo


def _running_backward(recorder: Recorder, steps: Steps, original: AnyFunction) -> AnyFunction:
    def backward(*args: Any, **kwargs: Any) -> Any:
        is_outermost = methods.accumulates(kwargs) and steps.begin_backward(_getframe(1), args)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            _pass_on(recorder, error)
            steps.fail_backward(error)
            raise
        finally:
            if is_outermost:
                steps.end_backward()

    return backward
