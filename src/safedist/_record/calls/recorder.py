"""The record of this rank's calls. It runs inside every collective, so it does little."""

from __future__ import annotations

import contextlib
import itertools
import math
from sys import _getframe
from threading import get_ident
from time import monotonic
from types import FrameType
from typing import Any, Callable, Iterator
from weakref import ref

from ..._base.log import log
from ..._core.snapshot import COALESCED_BROADCASTS, JOIN
from ..._system.boxes.blackbox import (
    ISSUED,
    ISSUING,
    RAISED,
    RETURNED,
    SLOT_STARTS,
    SLOTS,
    WAITING,
    BlackBox,
)
from ..._system.python.stacks import caller
from ..._system.torch import methods, stores
from ..._system.torch.methods import Method
from ..._system.torch_text.errors import echo_of
from . import corrections, transfers
from .corrections import DIGEST_MODULUS
from .exceptions import HandledError
from .groups import Group, OpenCall, no_work
from .registry import GroupRegistry
from .sites import CallSite, StackTable, is_on_device, name_tensor, signature_for

_MOST_SET_ASIDE = 4096
#: The state of a slot of the ring that holds no call.
_EMPTY = 0
# Python computes much faster below 2**30, so counts stay there.
_MOST_COUNTED = 2**30 - 2


class Recorder:
    """Owns the calls that are under way, and writes each to the black box's ring.

    It runs on the script's threads, and takes no lock. The watchdog only reads its attributes.
    """

    def __init__(self, box: BlackBox, rank: int, world_size: int) -> None:
        self.active = True
        self.box, self.ring = box, box.map
        self.groups = GroupRegistry(on_forget=self._forget)
        self.stacks, self.handled = StackTable(box), HandledError()
        #: The call that each thread has issued or waited on last.
        self.current: dict[int, OpenCall] = {}
        #: Calls during which their thread may make others: waits for members, and polled calls.
        self.long_calls: dict[int, OpenCall] = {}
        #: How often this rank has come to each wait that is no collective, such as new_group.
        self.meetings: dict[str, int] = {}
        #: The index of the latest entry in the ring.
        self.latest = 0
        #: Grows whenever communication succeeds.
        self.progress = 0
        #: When a backend's error last reached the script out of DDP or autograd, and its `echo`.
        self.native_echo = -math.inf, ""
        #: Destroyed groups, kept so that a thread of the script's is the one to drop them.
        self.destroyed: list[Any] = []
        self.on_error: Callable[[OpenCall, BaseException], None] = lambda call, error: None
        #: Gets the errors of waits that no call shows, as in DDP's backward or for a future.
        self.on_unrecorded_error: Callable[[BaseException], None] = lambda error: None
        self.rank, self.world_size = rank, world_size
        self._indices = itertools.count(1)
        #: The threads that wait for a future, a key of the store or a call that is not recorded.
        self.unrecorded_waits: dict[int, str] = {}
        #: When each thread last waited or polled in vain, and so may be about to try again.
        self.gave_up_at: dict[int, float] = {}
        #: A call that has failed, which a poll has shown the script only as completed.
        self.polled_failure: OpenCall | None = None
        #: By the id of their work, the calls whose threads have gone on without waiting.
        self._by_work: dict[int, OpenCall] = {}
        #: The index of the latest call whose future the script has taken.
        self._future_taken_at = -SLOTS
        #: The `last_call` that the latest collective has replaced, in case that is taken back.
        self._displaced: OpenCall | None = None

    def open_calls(self) -> list[OpenCall]:
        """The calls that a thread is inside, or that one polls."""
        inside = (c for c in list(self.current.values()) if c.state in (ISSUING, WAITING))
        return list({**self.long_calls, **{call.index: call for call in inside}}.values())

    @contextlib.contextmanager
    def waiting_for_members(
        self,
        group: Group,
        op: str,
        name: str = "",
        detail: str = "",
        timeout: float | None = None,
        peer: int | None = None,
    ) -> Iterator[int]:
        """Record a wait for the group's members that is no collective. Yields its number."""
        name = name or f"{op} of {group.name}"
        number = self.count_meeting(name)
        facts = {"detail": detail, "peer": peer, "meeting": name, "timeout": timeout}
        site = group.add_site((self.stack_of_call(_getframe()),), op, caller(_getframe()), **facts)
        call = self.open(group, site, number)
        call.limit, self.long_calls[call.index] = timeout, call
        try:
            yield number
        except BaseException as error:
            timed_out = stores.timeout_in_place_of(error)
            self.fail(call, timed_out or error)
            if timed_out is not None:
                raise timed_out from None
            raise
        self.set_state(call, RETURNED)

    @contextlib.contextmanager
    def unrecorded_wait(self, activity: str) -> Iterator[None]:
        """Note that this thread may wait for another process, with nothing to say for which."""
        thread, waits = get_ident(), self.unrecorded_waits
        call = self.current.get(thread)
        if thread in waits or (call is not None and call.state == ISSUING):
            yield  # it is part of a wait that is known already
            return
        try:
            waits[thread] = activity
            yield
        except RuntimeError as error:
            self.gave_up_at[thread] = monotonic()
            self.on_unrecorded_error(error)
            raise
        finally:
            waits.pop(thread, None)

    def stack_of_call(self, frame: FrameType) -> int:
        """The number of the next call's stack, off the hot path. Notes a handled error too."""
        self.handled.note(self.latest + 1)
        return self.stacks.number_of(frame)

    def describe(
        self, group: Group, method: Method, tensor: Any, options: Any, quick_key: tuple[Any, ...]
    ) -> CallSite | None:
        """The site of a collective that the hot path has not found under its `quick_key`.

        None for a call with a fake tensor, which no backend takes.
        """
        if methods.is_fake(tensor):
            return None
        wrapper = _getframe(1)
        key = (self.stacks.number_of(wrapper), *quick_key[:4])
        site = group.sites.get(key)
        if site is None:
            via = methods.issuer(wrapper.f_back)
            reduction = methods.reduction_name(options) if method.reduces else ""
            root = group.member(options.rootRank) if method.rooted and options else None
            signature = signature_for(method, tensor, reduction, root)
            detail = name_tensor(tensor)
            site = group.add_site(
                key, method.op, caller(wrapper), detail=detail, signature=signature, via=via
            )
            # Without options, the reduction and the root were passed in some other way.
            group.irregular |= via == JOIN or (
                options is None and (method.reduces or method.rooted)
            )
            if getattr(tensor, "is_cuda", False):
                group.note_gpu(tensor.device.index)
            site.is_on_device = is_on_device(tensor)
            group.note_signature(site)
        # A call in a handler stays off the hot path, so that each new exception is noted.
        if not self.handled.note(self.latest + 1) and methods.came_through_wrappers(wrapper.f_back):
            group.routes.add(quick_key, wrapper, site)
        return site

    def begin(self, group: Group, site: CallSite, counted: int | None, options: Any) -> OpenCall:
        """Record a collective that is about to be issued. `counted` is torch's counter."""
        number = group.calls = group.calls + 1
        digest = group.digest = (group.digest * 31 + site.checksum) % DIGEST_MODULUS
        is_counted = group.comparable or group.waits_on_host or site.is_on_device
        position = counted - group.baseline + 1 if is_counted and counted is not None else 0
        group.checkpoints[number & -number] = number, position, digest
        # The rest repeats `open`, since calling that would cost every collective a twentieth more.
        call = OpenCall()
        call.group = group
        call.site = site
        call.options = options
        call.work = no_work
        index = call.index = self.latest = next(self._indices)
        call.number = number
        call.position = position
        call.state = ISSUING
        now = call.since = monotonic()
        thread = call.thread = get_ident()
        current, tally = self.current, site.tally
        previous = current.get(thread)
        if previous is not None and previous.state == ISSUED:
            self._set_aside(previous)
        start = call.slot = SLOT_STARTS[index % SLOTS]
        count = call.count = tally[0] = tally[0] % _MOST_COUNTED + 1
        previous = self._displaced = group.last_call
        if previous is not None and previous.thread != thread and previous.position == position > 0:
            group.tie = previous, call
        current[thread] = group.last_call = call
        site.write(
            self.ring, start, ISSUING, site.size, count, index, number, position, now, site.encoded
        )
        if not group.waits_on_host and (is_counted or group.nccl_only):
            if group.need_hooks is not None:
                group.need_hooks()
            call.is_logged = True
            group.log.append(call)
        return call

    def note(self, site: CallSite, number: int, position: int, state: int = RETURNED) -> int:
        """Record something in which no thread waits. Returns its index."""
        index = self.latest = next(self._indices)
        count = site.tally[0] = site.tally[0] % _MOST_COUNTED + 1
        start = SLOT_STARTS[index % SLOTS]
        site.write(
            self.ring,
            start,
            state,
            site.size,
            count,
            index,
            number,
            position,
            monotonic(),
            site.encoded,
        )
        return index

    def revise(self, index: int, state: int) -> None:
        """Change the state of an entry of the ring, if the ring still has it."""
        if self.latest - index < SLOTS:
            self.ring[SLOT_STARTS[index % SLOTS]] = state

    def issued(self, call: OpenCall, work: Any, batch: list[OpenCall] | None = None) -> None:
        """Record that the call which issues has returned `work`."""
        if type(work) is methods.FAKE_WORK:
            self._take_back(call)
            return
        if call.group.tie:
            with log.guard("record a collective"):
                corrections.break_tie(self.box, self.latest, call, work)
        if call.is_logged and call.is_transfer:
            with log.guard("record a collective"):
                transfers.issued(call, work, batch)
        elif call.is_logged and call.site.op in COALESCED_BROADCASTS:
            call.last_position = call.group.next_position() - 1
        if call.batch is not None and batch is None:
            self.set_state(call, ISSUED)
        elif work is None:
            self.finish(call)
        else:
            call.work = ref(work)
            self.set_state(call, ISSUED)

    def block(self, work: Any, timeout: Any) -> OpenCall | None:
        """Record that this thread begins to wait on `work`."""
        call = self._call_of(work)
        if call is None:
            return None
        self._by_work.pop(id(work), None)
        if timeout:
            call.limit = 0
        if not call.number and not call.is_logged:
            call.since = monotonic()  # a send or recv is no wait until now
        call.thread, call.polled = get_ident(), 0.0
        previous = self.current.get(call.thread)
        if previous is not None and previous is not call and previous.state == ISSUED:
            self._set_aside(previous)
        self.current[call.thread] = call
        self.set_state(call, WAITING)
        return call

    def poll(self, work: Any, completed: bool) -> None:
        """Record a call of is_completed(), since a loop over that is a wait too."""
        call = self._call_of(work)
        if call is not None and completed and call.group.is_closed:
            self.long_calls.pop(call.index, None)
            call.polled, self.polled_failure = 0.0, call
        elif call is not None and call.number and completed:
            self.finish(call)
        elif call is not None and call.number:
            call.thread, call.polled, self.long_calls[call.index] = get_ident(), monotonic(), call
        elif not completed:
            self.gave_up_at[get_ident()] = monotonic()

    def note_future(self, work: Any, by_torch: bool) -> None:
        """Note that a work's future was taken. The script's callbacks may issue anything."""
        call = self._call_of(work)
        if call is not None and by_torch:
            call.is_chained = True
        elif call is not None:
            call.has_future, self._future_taken_at = True, call.index

    @property
    def has_callbacks(self) -> bool:
        """Whether the script has taken the future of a recent call."""
        return self.latest - self._future_taken_at < SLOTS

    def finish(self, call: OpenCall) -> None:
        """Record that the wait for a call has ended well."""
        call.group.finished += 1
        self.progress += 1
        if call.is_logged and call.is_transfer:
            transfers.awaited(call)
        elif call.is_transfer:
            with log.guard("record a collective"):
                transfers.completed(call, call.work())
        self.set_state(call, RETURNED)

    def fail_to_issue(self, call: OpenCall, error: BaseException) -> None:
        """Record that issuing a call has raised. One that torch has refused is taken back."""
        with log.guard("record a collective"):
            if corrections.was_refused(call, error):
                self._take_back(call)
                return
        self.fail(call, error)

    def _take_back(self, call: OpenCall) -> None:
        """Erase a call that the backend never took."""
        group = call.group
        corrections.uncount(call)
        self.set_state(call, RAISED)
        self.revise(call.index, _EMPTY)
        call.site.tally[0] -= 1
        if group.last_call is call:
            displaced = self._displaced
            group.last_call = displaced if displaced and displaced.group is group else None
        if call.index == self.latest:
            # The next call gets its slot, or many such calls would push the real ones out.
            self._indices, self.latest = itertools.count(call.index), call.index - 1

    def fail(self, call: OpenCall, error: BaseException) -> None:
        """Record that a call has raised, and report the error."""
        self.set_state(call, RAISED)
        try:
            if self.active:
                self.on_error(call, error)
        except Exception as trouble:
            # A signal handler of the script's may make a collective meanwhile, as Lightning's does.
            trouble.__context__ = None
            if not echo_of(trouble):
                log.trouble("report a backend's error", trouble)

    def count_meeting(self, name: str) -> int:
        number = self.meetings[name] = self.meetings.get(name, 0) + 1
        return number

    def _forget(self, group: Group) -> None:
        for name in [name for name in list(self.meetings) if name.endswith(f" {group.name}")]:
            del self.meetings[name]

    def _call_of(self, work: Any) -> OpenCall | None:
        candidates = (self._by_work.get(id(work)), *list(self.current.values()))
        return next((c for c in candidates if c and c.state == ISSUED and c.work() is work), None)

    def _set_aside(self, call: OpenCall) -> None:
        """Keep a call that nobody has waited on yet, now that its thread has gone on."""
        if len(self._by_work) >= _MOST_SET_ASIDE:
            self._by_work = dict(list(self._by_work.items())[_MOST_SET_ASIDE // 2 :])
        self._by_work[id(call.work())] = call
        call.group.has_gone_ahead |= bool(call.number)

    def open(
        self, group: Group, site: CallSite, number: int, transfer: tuple[int, int] = (0, 0)
    ) -> OpenCall:
        """Record a call that has no position: a send, a recv or a wait for members."""
        if group.need_hooks is not None:
            group.need_hooks()
        call = OpenCall()
        call.group, call.site, call.transfer = group, site, transfer
        call.options, call.work, call.slot, call.count = None, no_work, 0, 0
        index = call.index = self.latest = next(self._indices)
        call.number = number
        call.position = 0
        call.state = ISSUING
        now = call.since = monotonic()
        thread = call.thread = get_ident()
        previous = self.current.get(thread)
        if previous is not None and previous.state == ISSUED:
            self._set_aside(previous)
        self.current[thread] = call
        start = SLOT_STARTS[index % SLOTS]
        count = call.count = site.tally[0] = site.tally[0] % _MOST_COUNTED + 1
        site.write(self.ring, start, ISSUING, site.size, count, index, number, 0, now, site.encoded)
        return call

    def set_state(self, call: OpenCall, state: int) -> None:
        call.state = state
        self.long_calls.pop(call.index, None)
        self.revise(call.index, state)
        if call.stopped_at:
            call.group.resume_counting(call.stopped_at)
            call.stopped_at = None
        if self.destroyed:
            self.destroyed.clear()
