"""The record of this rank's calls. It runs inside every collective, so it does little."""

from __future__ import annotations

import contextlib
import itertools
import sys
import weakref
import zlib
from threading import get_ident
from time import monotonic
from types import FrameType
from typing import Any, Callable, Iterator, Sequence

from .._diagnose.snapshot import DDP_STEP, POINT_TO_POINT, WORLD, Frame
from .._log import log
from .._ranks import pack_ranks
from .._report.report import to_json
from .._text import shorten
from .._torch import groups
from .blackbox import (
    ISSUED,
    ISSUING,
    LONGEST_DESCRIPTION,
    RAISED,
    RETURNED,
    SLOTS,
    WAITING,
    BlackBox,
)
from .group import Group
from .stacks import caller

_UNCOUNTED = (*POINT_TO_POINT, "monitored_barrier")
_MOST_REMEMBERED = 4096


class Description:
    """What repeats from call to call at one line, encoded once."""

    def __init__(
        self,
        op: str,
        group: str,
        detail: str,
        frame: FrameType | None,
        peer: int | None,
        meeting: str,
    ) -> None:
        self.op, self.detail, self.peer, self.meeting = op, detail, peer, meeting
        self.site = frame and Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        fields = {"op": op, "group": group, "detail": detail, "peer": peer, "meeting": meeting}
        self.encoded = to_json({**fields, "site": self.site}).encode()
        if len(self.encoded) > LONGEST_DESCRIPTION:
            self.encoded = to_json({**fields, "site": None}).encode()


class OpenCall:
    def __init__(self, group: Group, what: Description, index: int, number: int) -> None:
        self.group, self.what, self.index, self.number = group, what, index, number
        self.since, self.thread, self.state = monotonic(), get_ident(), ISSUING
        self.options: Any = None
        self.work: Any = None
        #: A timeout for this wait alone; 0 where torch enforces it and the script expects that.
        self.limit: float | None = None
        self.before: int | None = None
        self.polled = 0.0


class Recorder:
    def __init__(self, box: BlackBox, rank: int, world_size: int) -> None:
        self.active = True
        self.box = box
        self.groups: dict[str, Group] = {}
        #: Calls in which a thread is, or which one polls.
        self.open: dict[int, OpenCall] = {}
        self.meetings: dict[str, int] = {}
        self.latest = 0
        #: Grows whenever communication succeeds.
        self.progress = 0
        self.ddp_step = 0
        self.ddp_group: Group | None = None
        self.ddp_thread = 0
        self.counter_before_backward: int | None = None
        self.destroyed: list[Any] = []
        self.on_error: Callable[[OpenCall, BaseException], None] = lambda call, error: None
        self._rank, self._world_size = rank, world_size
        self._indices = itertools.count(1)
        self._by_object: dict[int, Group | None] = {}
        self._by_work: dict[int, OpenCall] = {}
        self._descriptions: dict[tuple[Any, ...], Description] = {}
        self._reducers: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()

    def group_named(self, name: str) -> Group | None:
        return self.groups.get(name)

    def threads(self) -> set[int]:
        """The threads that have communicated lately."""
        calls = (group.last_call for group in list(self.groups.values()))
        return {self.ddp_thread, *(call.thread for call in calls if call)}

    def group_of(self, process_group: Any) -> Group | None:
        """None for a group that torch does not list, whose members are unknown."""
        group = self._by_object.get(id(process_group))
        if group is None and groups.is_registered(process_group):
            members = groups.members_of(process_group)
            if members:
                name = WORLD if process_group is groups.world() else groups.name_of(process_group)
                group = self._add_group(name, members, groups.timeout_in_force(process_group))
                self._attach(group, process_group)
                group.comparable = False  # it may have been used before we saw it
        return group

    @contextlib.contextmanager
    def making(
        self, name: str, members: Sequence[int], timeout: float
    ) -> Iterator[Callable[[Any], None]]:
        """Record the making of a group; the caller passes the result to what is yielded."""
        if members and self._rank not in members:
            yield lambda made: None
            return
        group = self._add_group(
            name if members else WORLD, members or range(self._world_size), timeout
        )
        with self.meeting(group, "new_group" if members else "init", f"making {group.name}"):
            yield lambda made: self._attach(group, made)

    @contextlib.contextmanager
    def renumbering(self, process_group: Any) -> Iterator[None]:
        group = self._by_object.get(id(process_group))
        before = group.stop_counting() if group else 0
        try:
            yield
        finally:
            if group:
                group.resume_counting(before)

    @contextlib.contextmanager
    def meeting(
        self, group: Group, op: str, name: str = "", detail: str = "", timeout: float | None = None
    ) -> Iterator[int]:
        """Record a wait for the group's members that is no collective. Yields its number."""
        name = name or f"{op} of {group.name}"
        number = self.meetings[name] = self.meetings.get(name, 0) + 1
        call = self._open(group, Description(op, group.name, detail, _site(), None, name), number)
        call.limit = timeout
        try:
            yield number
        except BaseException as error:
            self.fail(call, error)
            raise
        self._close(call, RETURNED)

    def begin(
        self, process_group: Any, op: str, args: Any, kwargs: Any, tensor_at: int, has_peer: bool
    ) -> OpenCall | None:
        if not self.active:
            return None
        try:
            group = self._by_object.get(id(process_group)) or self.group_of(process_group)
            if group is None:
                return None
            tensor = args[tensor_at] if len(args) > tensor_at else None
            while isinstance(tensor, list):
                tensor = tensor[0] if tensor else None
            peer = group.members[args[1]] if has_peer and len(args) > 1 else None
            what = self._describe(op, group, tensor, peer)
            if op not in _UNCOUNTED:
                group.calls += 1
                call = group.last_call = self._open(group, what, group.calls)
                last = args[-1] if args else kwargs.get("opts")
                call.options = last if type(last).__name__.endswith("Options") else None
                return call
            # NCCL's counters treat send and recv differently from release to release.
            group.comparable &= group.backend == "gloo"
            before = group.stop_counting()
            call = self._open(group, what, 0)
            call.before, call.limit = before, None if op in POINT_TO_POINT else 0
            return call
        except Exception as error:
            log.trouble("record a collective", error)
            return None

    def issued(self, call: OpenCall, work: Any) -> None:
        if work is None:
            self.finish(call)
            return
        self._close(call, ISSUED)
        # Weak, because a Work keeps its tensors alive. Only the script's threads follow it.
        try:
            call.work = weakref.ref(work)
        except TypeError:
            return
        if len(self._by_work) >= _MOST_REMEMBERED:
            self._by_work = dict(list(self._by_work.items())[_MOST_REMEMBERED // 2 :])
        self._by_work[id(work)] = call

    def block(self, work: Any, timeout: Any) -> OpenCall | None:
        call = self._by_work.pop(id(work), None)
        if call is None or call.work() is not work:
            return None
        call.thread, call.polled, call.state = get_ident(), 0.0, WAITING
        if timeout:
            call.limit = 0
        if not call.number:
            call.since = monotonic()  # a send or recv is no wait until now
        self.open[call.index] = call
        if self.latest - call.index < SLOTS:
            self.box.mark(call.index, WAITING)
        return call

    def poll(self, work: Any, completed: bool) -> None:
        """A loop over is_completed() is a wait too."""
        call = self._by_work.get(id(work))
        if call is None or not call.number or call.work() is not work:
            return
        if completed:
            self.finish(call)
        else:
            call.thread, call.polled = get_ident(), monotonic()
            self.open[call.index] = call

    def finish(self, call: OpenCall) -> None:
        call.group.finished += 1
        self.progress += 1
        self._close(call, RETURNED)

    def fail(self, call: OpenCall, error: BaseException) -> None:
        self._close(call, RAISED)
        if self.active:
            with log.guard("report a backend's error"):
                self.on_error(call, error)

    def step(self, reducer: Any, ddp_frame: FrameType) -> None:
        if not self.active:
            return
        try:
            model = self._reducers.get(reducer)
            if model is None:
                model = [self.group_of(groups.group_of_ddp_frame(ddp_frame)), 0]
                self._reducers[reducer] = model
            group = self.ddp_group = model[0]
            self.ddp_step = model[1] = model[1] + 1
            self.ddp_thread, self.counter_before_backward = get_ident(), None
            if group is not None:
                group.steps += 1
                group.last_call = None
                what = self._describe(DDP_STEP, group, None, None)
                index = self.latest = next(self._indices)
                self.box.add(index, group.steps, RETURNED, monotonic(), what.encoded)
                # Beginning a step proves nothing, but beginning the next one does.
                self.progress += model[1] > 1
        except Exception as error:
            log.trouble("record a DDP step", error)

    def expect_backward(self) -> None:
        if self.active and self.ddp_group is not None:
            self.counter_before_backward = self.ddp_group.counter(self.destroyed)

    def _describe(self, op: str, group: Group, tensor: Any, peer: int | None) -> Description:
        frame = _site()
        dtype, shape = getattr(tensor, "dtype", None), getattr(tensor, "shape", None)
        key = (op, group, dtype, shape, peer, frame and (frame.f_code.co_filename, frame.f_lineno))
        what = self._descriptions.get(key)
        if what is None:
            if len(self._descriptions) >= _MOST_REMEMBERED:
                self._descriptions.clear()
            detail = "" if shape is None else f"{str(dtype).replace('torch.', '')}{list(shape)}"
            what = Description(op, group.name, shorten(detail, 100), frame, peer, "")
            self._descriptions[key] = what
            if getattr(tensor, "is_cuda", False):
                group.gpu = tensor.device.index
        return what

    def _open(self, group: Group, what: Description, number: int) -> OpenCall:
        index = self.latest = next(self._indices)
        call = self.open[index] = OpenCall(group, what, index, number)
        self.box.add(index, number, ISSUING, call.since, what.encoded)
        return call

    def _close(self, call: OpenCall, state: int) -> None:
        call.state = state
        self.open.pop(call.index, None)
        if self.latest - call.index < SLOTS:
            self.box.mark(call.index, state)
        if call.before is not None:
            call.group.resume_counting(call.before)
            call.before = None
        if self.destroyed:
            self.destroyed.clear()

    def _add_group(self, name: str, members: Sequence[int], timeout: float | None) -> Group:
        if name != WORLD:
            # Disjoint groups can share torch's name.
            name = f"group {name[:12]}-{zlib.crc32(pack_ranks(members).encode()):08x}"
        group = self.groups[name] = Group(name, members, timeout)
        return group

    def _attach(self, group: Group, process_group: Any) -> None:
        key = id(process_group)
        with log.guard("watch a new group"):
            if groups.is_registered(process_group):
                group.attach(process_group, lambda _: self._by_object.pop(key, None))
                self._by_object[key] = group


def _site() -> FrameType | None:
    return caller(sys._getframe(3))
