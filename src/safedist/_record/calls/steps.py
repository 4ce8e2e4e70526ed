"""Steps and backward passes. DDP's collectives run in C++, and show only in a group's counter."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from sys import _getframe
from threading import get_ident
from time import monotonic
from types import FrameType
from typing import Any, Callable

from ..._base.log import log
from ..._base.text import shorten
from ..._core.history import signature_of
from ..._core.snapshot import (
    BACKWARD,
    DDP_CONSTRUCTOR,
    DDP_FORWARD,
    DDP_STEP,
    EVALUATION,
    MODULE_STATES,
    UNFINISHED_BACKWARD,
)
from ..._system.boxes.blackbox import ISSUED, RETURNED, SLOTS
from ..._system.python.stacks import caller
from ..._system.torch import ddp, methods
from ..._system.torch.methods import Method
from ..._system.torch_text.errors import echo_of
from ..._system.torch_text.frames import is_ddp
from .buckets import Buckets
from .groups import Group, OpenCall
from .recorder import Recorder
from .sites import CallSite, is_on_device

#: Searches for unused parameters. With several backward passes a step, each would cause one.
_MOST_SEARCHES = 3


class _Model:
    """One DDP model, without keeping it alive."""

    def __init__(self, reducer: Any, wrapper: Any, group: Group | None) -> None:
        self.reducer: Callable[[], Any] = weakref.ref(reducer) if reducer else lambda: None
        self.wrapper: Callable[[], Any] = weakref.ref(wrapper) if wrapper else lambda: None
        self.group = group
        self.steps = 0
        #: How many collectives its latest complete backward pass has issued.
        self.collectives = 1
        is_hooked = group is not None and group.has_hooks and group.nccl_only
        self.buckets = Buckets(group) if group and is_hooked else None


class Steps:
    """Owns each DDP model's count of steps. It runs on the thread that calls the model."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
        self._model = _Model(None, None, None)
        #: The thread that has begun the latest DDP step.
        self.thread = 0
        #: The group, the step and the time of the latest forward passes.
        self.forwards_ended: deque[tuple[str, int, float]] = deque(maxlen=64)
        self.counter_before_backward: int | None = None
        self._index_of_step = self._index_of_backward = self.backward_passes = self._searches = 0
        self._is_in_backward = self._expects_backward = False
        self._failed_pass = -1
        #: Those of the latest backward pass, whose group alone may have its hooks off.
        self._buckets: Buckets | None = None
        #: Listeners that get a DDP model that begins a step, and the arguments of a backward pass.
        #: Each also gets the frame of that call.
        self.on_step: list[Callable[[Any, FrameType], None]] = []
        self.on_backward: list[Callable[[Any, FrameType], None]] = []

    @property
    def number(self) -> int:
        """The latest DDP model's count of steps, or without DDP the count of backward passes."""
        return self._model.steps or self.backward_passes

    @property
    def group(self) -> Group | None:
        return self._model.group

    @property
    def wrapper(self) -> Any:
        """The DDP model that ran last, if it still exists."""
        return self._model.wrapper()

    @property
    def has_backward_failed(self) -> bool:
        """Whether the latest backward pass has raised, so that missing gradients say nothing."""
        return self._failed_pass == self.backward_passes

    def wrappers(self) -> list[Any]:
        """The DDP models that have run, and still exist."""
        return [w for model in list(self._models.values()) if (w := model.wrapper()) is not None]

    def number_of(self, wrapper: Any) -> int:
        return max((m.steps for m in self._models.values() if m.wrapper() is wrapper), default=0)

    def begin(self, reducer: Any, ddp_frame: FrameType) -> None:
        """Record that a DDP model begins a forward pass."""
        recorder = self._recorder
        if not recorder.active:
            return
        try:
            model = self._model if self._model.reducer() is reducer else self._models.get(reducer)
            if model is None:
                wrapper = ddp.running_in(ddp_frame)
                group = recorder.groups.group_of(getattr(wrapper, "process_group", None))
                group = group and group.part_for(getattr(wrapper, "device_type", "") == "cpu")
                model = self._models[reducer] = _Model(reducer, wrapper, group)
            model.steps += 1
            same_model, self._model = model is self._model, model
            self.thread, self.counter_before_backward = get_ident(), None
            group = model.group
            if group is not None:
                counter = group.step_start = group.counter_in_use()
                stack = recorder.stacks.number_of_usual(ddp_frame)
                unseen = group.unseen_after_forward if same_model else None
                has_reduced = None if unseen is None else unseen != counter - group.calls
                group.skips.note_forward(stack, model.steps, has_reduced)
                group.steps += 1
                group.last_call = group.unseen_after_forward = None
                site = self._describe(group, stack, ddp_frame)
                position = counter + 1 if group.shares_positions else 0
                self._index_of_step = recorder.note(site, group.steps, position, ISSUED)
                group.step_began_at = monotonic()
                # Beginning a step proves nothing, but beginning the next one does.
                if model.steps > 1:
                    recorder.progress += 1
                for listener in self.on_step:
                    listener(model.wrapper(), ddp_frame)
        except Exception as error:
            log.trouble("record a DDP step", error)

    def expect_backward(self) -> None:
        """Record that DDP's forward pass has ended, and that it awaits gradients."""
        group = self._model.group
        if group is not None and self._recorder.active:
            counter = self.counter_before_backward = group.counter_in_use()
            group.unseen_after_forward = counter - group.calls
            self.forwards_ended.append((group.name, group.steps, monotonic()))
            self._recorder.revise(self._index_of_step, RETURNED)
            self._expects_backward = True

    def begin_backward(self, frame: FrameType, arguments: tuple[Any, ...] = ()) -> bool:
        """Record a backward pass. False for one inside another, as checkpointing runs them."""
        recorder, group = self._recorder, self._model.group
        if self._is_in_backward or not recorder.active:
            return False
        self._is_in_backward = True
        self.backward_passes += 1
        try:
            stack = recorder.stacks.backward = recorder.stacks.number_of_usual(frame)
            if self._expects_backward and group is not None:
                group.backward_passes += 1
                group.backward_start = group.counter_in_use() + 1
                key = (stack, BACKWARD)
                site = group.sites.get(key) or group.add_site(key, BACKWARD, caller(frame))
                position = group.backward_start if group.shares_positions else 0
                self._index_of_backward = recorder.note(site, group.backward_passes, position)
            for listener in self.on_backward:
                listener(arguments, frame)
            buckets = self._model.buckets if self._expects_backward else None
            if buckets is not self._buckets:
                self.need_hooks()
                self._buckets = buckets
            if buckets is not None:
                callers = recorder.current
                buckets.begin_pass(stack, self.thread, len(callers) == (self.thread in callers))
        except Exception as error:
            log.trouble("record a backward pass", error)
        return True

    def need_hooks(self) -> None:
        """Turn torch's hooks on, where DDP's buckets have turned them off."""
        if (buckets := self._buckets) is not None:
            with log.guard("record a collective"):
                buckets.need_hooks()

    def fail_backward(self, error: BaseException) -> None:
        """Record that a backward pass has raised. The script may catch that."""
        self._failed_pass = self.backward_passes
        with log.guard("record a backward pass"):
            if (group := self._model.group) is not None and echo_of(error):
                group.failed_step, group.progress_at_failure = group.steps, self._recorder.progress

    def end_backward(self) -> None:
        model, group, stacks = self._model, self._model.group, self._recorder.stacks
        expected, self._expects_backward = self._expects_backward, False
        has_failed = self.has_backward_failed
        counter = group.counter_in_use() if expected and group is not None else 0
        if (buckets := self._buckets) is not None:
            try:
                if buckets is not model.buckets:  # another model has run inside this pass
                    buckets.need_hooks()
                buckets.end_pass(counter, has_failed)
            except Exception as error:
                log.trouble("record a backward pass", error)
        if expected and group is not None and group.is_counted:
            recorder = self._recorder
            if recorder.latest - self._index_of_backward < SLOTS and group.shares_positions:
                # The ring has none of DDP's buckets, and this rank may freeze before its next call.
                in_this_pass = counter + 1 - group.backward_start
                recorder.box.revise_issued(self._index_of_backward, in_this_pass)
            issued = counter - (self.counter_before_backward or 0)
            if issued >= model.collectives:
                model.collectives = issued
            elif self._searches < _MOST_SEARCHES and not has_failed:
                self._searches += 1
                with log.guard("look for unused parameters"):
                    self._note_unused(group, stacks.backward)
        stacks.backward, self._is_in_backward = 0, False
        if not has_failed and sys.exc_info()[1] is not None:
            self._recorder.handled.note_training(self._recorder.latest)

    def _note_unused(self, group: Group, stack: int) -> None:
        """Put the unused parameters in the black box: gloo may abort this rank's next call."""
        if self.wrapper is not None and (names := ddp.without_gradients(self.wrapper)):
            detail = shorten(" ".join(names), 500)
            site = CallSite(UNFINISHED_BACKWARD, group.name, None, detail, stack=stack)
            self._recorder.note(site, 0, 0)
            self._expects_backward = True  # a second one may bring the rest

    def begin_buffer_broadcast(
        self, process_group: Any, _: Method, args: Any, kwargs: Any
    ) -> OpenCall | None:
        recorder = self._recorder
        if not recorder.active or (recorder.long_calls and self._is_in_constructor()):
            return None
        try:
            group, frame = recorder.groups.group_of(process_group), _getframe(1)
            if group is not None:
                root, buffer = methods.root_of_buffers(args), methods.read_transfer(args)[0]
                if group.cpu_part is not None:
                    group = group.part_for(methods.runs_on_cpu(buffer))
                in_step = group.steps > 0 and group.unseen_after_forward is None
                via = EVALUATION if ddp.is_evaluating(self.wrapper, in_step) else ""
                recorder.handled.note(recorder.latest + 1)
                is_ddps = group.steps or is_ddp(_getframe(2).f_code.co_filename)
                op = DDP_FORWARD if is_ddps else MODULE_STATES
                # DDP has compared its buffers once, and adding them up would cost every step.
                size = 0 if is_ddps else methods.bytes_in_buffers(args)
                key = (recorder.stacks.number_of_usual(frame), op, root, via, size)
                if (site := group.sites.get(key)) is None:
                    signature = signature_of(
                        op, "uint8" if size else "", size, "", group.members[root]
                    )
                    site = group.add_site(key, op, caller(frame), signature=signature, via=via)
                    site.is_on_device = is_on_device(buffer)
                counted = group.count(process_group) if group.is_counted else None
                return recorder.begin(group, site, counted, None)
        except Exception as error:
            log.trouble("record a collective", error)
        return None

    def _is_in_constructor(self) -> bool:
        return any(call.site.op == DDP_CONSTRUCTOR for call in self._recorder.open_calls())

    def _describe(self, group: Group, stack: int, ddp_frame: FrameType) -> CallSite:
        via = EVALUATION if ddp.is_evaluating(self._model.wrapper(), in_step=True) else ""
        key = (stack, DDP_STEP, via)
        return group.sites.get(key) or group.add_site(key, DDP_STEP, caller(ddp_frame), via=via)
