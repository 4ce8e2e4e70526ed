"""The collectives that C++ issues for DDP, DTensor, functional collectives and compiled code."""

from __future__ import annotations

import math
import sys
import weakref
from threading import get_ident, main_thread
from time import monotonic
from types import FrameType
from typing import Any, Sequence

from ..._base.log import log
from ..._core.history import signature_of
from ..._core.snapshot import DDP_BACKWARD, DDP_CONSTRUCTOR
from ..._system.boxes.blackbox import ISSUED, ISSUING, RETURNED
from ..._system.python import stacks
from ..._system.torch import hooks, methods
from ..._system.torch.flight_recorder import Entry
from ..._system.torch.patching import hide_from_compiler
from ..._system.torch_text import frames as torch_frames
from .groups import Group, NativeCall, OpenCall
from .recorder import Recorder
from .sites import CallSite, is_on_device, name_tensor, signature_for
from .steps import Steps

#: The collectives whose size in gloo's record is the one that the other members must have too.
_SIZED_ON_GLOO = ("all_reduce", "all_gather", "broadcast")


def follow(recorder: Recorder, steps: Steps, group: Group, process_group: Any) -> None:
    """Have each of the group's collectives noted on the thread that issues it, if torch can."""

    current, own_group = recorder.current, weakref.ref(process_group)

    def before(arguments: Any) -> None:
        if not recorder.active:
            return
        try:
            op_id = arguments.op_id
            group.op_ids.append(op_id)
            outer = current.get(get_ident())
            if outer is not None and (outer.state != ISSUING or outer.group is not group):
                outer = None
            elif outer and not outer.site.meeting and (group.waits_on_host or outer.op_id < 0):
                outer.op_id = op_id
                if group.waits_on_host or outer.is_logged:
                    return  # Python has made this call, and has recorded it
            _note(recorder, steps, group, arguments, op_id, outer, sys._getframe().f_back)
        except Exception as error:
            log.trouble("record a collective", error)

    def after(arguments: Any) -> None:
        if group.native_in_progress:
            call = group.native_in_progress.pop(arguments.op_id, None)
            if call is not None:
                call.state = RETURNED

    def set_hooks(are_on: bool) -> None:
        may_add = recorder.active and not group.is_aborted
        if (target := own_group()) is not None and (may_add or not are_on):
            hooks.switch(target, are_on, before, post_hook)

    post_hook = after if group.traits.lists_failed_calls else None
    if group.is_whole and hooks.exist(process_group):
        hide_from_compiler(before, after)
        group.has_hooks, group.set_hooks = True, set_hooks
        set_hooks(True)


def _note(
    recorder: Recorder,
    steps: Steps,
    group: Group,
    arguments: Any,
    op_id: int,
    outer: OpenCall | None,
    frame: FrameType | None,
) -> None:
    """Log a collective from C++. `outer` is this group's recorded call around it, if any."""
    method, tensor, root = hooks.read(arguments)
    if method is None or not group.is_counted or not (group.comparable or is_on_device(tensor)):
        return
    if methods.is_fake(tensor):
        return  # the hook runs before torch chooses the fake kernel
    from_python = outer is not None and not outer.site.meeting
    in_ddp = group.steps > 0 and (frame is None or torch_frames.is_ddp_issuing(frame))
    frame_of_script = frame and stacks.caller(frame)
    # On a GPU, backward runs on a thread of torch's while its caller waits.
    thread = get_ident() if frame_of_script else steps.thread or main_thread().ident or 0
    if outer is not None and from_python:
        site = outer.site  # one call that is several collectives
    else:
        stack = recorder.stacks.backward if frame is None else recorder.stacks.number_of(frame)
        if tensor is None:
            key: tuple[Any, ...] = (stack, method, root, in_ddp)
        else:
            key = (stack, method, root, in_ddp, tensor.dtype, tensor.shape)
        site = group.sites.get(key) or _describe(
            group, key, tensor, frame_of_script or stacks.caller(stacks.frame_of(thread))
        )
    call = _log(group, site, thread, op_id)
    group.other_native_calls += not from_python and site.op != DDP_BACKWARD
    if not (in_ddp or from_python or (outer is not None and outer.site.op == DDP_CONSTRUCTOR)):
        # The black box has DDP's steps in place of its buckets, which would flood it.
        recorder.note(site, 0, call.position, ISSUED)
        call.count = site.tally[0]


def _log(group: Group, site: CallSite, thread: int, op_id: int) -> OpenCall:
    call = NativeCall(group, site, group.next_position(), thread, monotonic())
    call.op_id = op_id
    if group.traits.lists_failed_calls:
        call.state, group.native_in_progress = ISSUING, {op_id: call}
    group.log.append(call)
    return call


def _describe(group: Group, key: tuple[Any, ...], tensor: Any, at: FrameType | None) -> CallSite:
    method, root, in_ddp = key[1:4]
    if in_ddp and method.op == "all_reduce" and tensor is not None:
        method = method._replace(op=DDP_BACKWARD)
    signature = signature_for(method, tensor, "", None if root is None else group.member(root))
    if getattr(tensor, "is_cuda", False):
        group.note_gpu(tensor.device.index)
    return group.add_site(key, method.op, at, detail=name_tensor(tensor), signature=signature)


def from_entries(group: Group, entries: Sequence[tuple[int, Entry]], thread: int) -> list[OpenCall]:
    """The calls from C++ as gloo's recorder lists them, for a torch that has no hooks."""
    calls: list[OpenCall] = []
    for position, entry in entries:
        op, detail = entry.op, ""
        signature = signature_of(op)
        if entry.shape is not None and op in _SIZED_ON_GLOO:
            in_ddp = group.steps > 0 and torch_frames.is_ddp_stack(entry.stack)
            op = DDP_BACKWARD if in_ddp and op == "all_reduce" else op
            detail = f"{entry.dtype}{entry.shape}"
            signature = signature_of(op, entry.dtype, math.prod(entry.shape))
        frame_of_script = next(iter(stacks.own_frames(entry.stack)), None)
        site = CallSite(op, group.name, frame_of_script, detail, signature=signature)
        calls.append(NativeCall(group, site, position, thread, monotonic()))
    return calls
