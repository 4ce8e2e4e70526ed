"""Logging DDP's buckets on a GPU without torch's hooks, which would cost each step 2%.

DDP reduces the same buckets in the same order in every step. Once two backward passes have shown
them, and nothing else, such a pass turns the hooks off, and torch's counter tells how far it is.
Any other call that Python sets off turns them on again first.
"""

from __future__ import annotations

from itertools import takewhile
from time import monotonic
from typing import Sequence

from ..._core.snapshot import DDP_BACKWARD
from ..._system.boxes.blackbox import ISSUING
from .groups import Group, NativeCall, OpenCall
from .sites import CallSite

#: The stacks from which a model's backward passes are remembered.
_MOST_STACKS = 16


class _UnhookedPass(OpenCall):
    """Stands in the log for a pass's buckets. Only a reader of the log makes a call of each."""

    #: How many buckets a look has found issued, and how many there were in the end.
    seen = 0
    final: int | None = None
    has_failed = False
    _calls: Sequence[OpenCall] = ()

    def __init__(self, group: Group, sites: list[CallSite], thread: int) -> None:
        self.group, self.sites, self.thread = group, sites, thread
        self.position, self.op_id = group.backward_start, max(group.op_ids) + 1

    def note_count(self, counter: int) -> None:
        issued = min(counter + 1 - self.position, len(self.sites))
        if issued > self.seen:
            self.since, self.seen = monotonic(), issued
            self.group.op_ids.append(self.op_id + issued - 1)

    def as_calls(self) -> Sequence[OpenCall]:
        issued = self.seen if self.final is None else self.final
        calls = list(self._calls[:issued])
        for place, site in enumerate(self.sites[len(calls) : issued], len(calls)):
            calls.append(
                NativeCall(self.group, site, self.position + place, self.thread, self.since)
            )
            calls[-1].op_id = self.op_id + place
        if calls and self.has_failed and self.group.traits.lists_failed_calls:
            calls[-1].state = ISSUING
        self._calls = calls
        return calls


class Buckets:
    """Owns one DDP model's layouts. The trainer calls it."""

    def __init__(self, group: Group) -> None:
        self._group = group
        #: By the stack of a pass: the sites of its latest buckets, and those that it has had twice.
        self._seen: dict[int, list[CallSite]] = {}
        self._usual: dict[int, list[CallSite]] = {}
        self._native_calls = self._stack = self._end = 0
        self._is_in_pass = False
        #: The group's DDP steps at the latest pass, and its last call before that.
        self._steps = 0
        self._before: OpenCall | None = None
        self._unhooked: _UnhookedPass | None = None
        #: Set for good by a pass with other calls, since those may come back in any pass.
        self._is_irregular = False

    def begin_pass(self, stack: int, thread: int, is_only_thread: bool) -> None:
        """torch's hooks must not be changed while another thread may be making a call."""
        group = self._group
        self._stack, self._is_in_pass = stack, True
        has_missed_calls = group.need_hooks is not None and group.backward_start != self._end + 1
        if has_missed_calls or group.other_native_calls != self._native_calls:
            # DDP may have laid out its buckets anew, or this pass may answer a call from C++.
            self._native_calls, self._seen, self._usual = group.other_native_calls, {}, {}
        # After several forward passes, this one may reduce other models' buckets too.
        is_after_one, self._steps = group.steps == self._steps + 1, group.steps
        if is_only_thread and is_after_one and not self._is_irregular and stack in self._usual:
            unhooked = self._unhooked = _UnhookedPass(group, self._usual[stack], thread)
            group.on_count = unhooked.note_count
            group.log.append(unhooked)
            if group.need_hooks is None:
                group.need_hooks = self.need_hooks
                group.set_hooks(False)
        else:
            self._hook()
            self._before = group.log[-1] if group.log else None

    def end_pass(self, counter: int, has_failed: bool) -> None:
        group, unhooked, self._unhooked = self._group, self._unhooked, None
        issued, self._end, self._is_in_pass = counter + 1 - group.backward_start, counter, False
        if unhooked is None:
            self._learn(issued)
            return
        group.on_count = None
        unhooked.note_count(counter)
        if issued > len(unhooked.sites):
            self._is_irregular, issued = True, 0  # which of its calls were the buckets is not known
        unhooked.final = issued
        if has_failed:
            # The call that has failed may have taken an op_id, which only the hooks can tell.
            unhooked.has_failed, self._usual = True, {}

    def need_hooks(self) -> None:
        """The script is about to issue something that may not be these buckets."""
        if self._is_in_pass:
            self._is_irregular = True
            self.end_pass(self._group.counter_in_use(), has_failed=False)
        self._hook()

    def _hook(self) -> None:
        if self._group.need_hooks is not None:
            self._group.set_hooks(True)
            self._group.need_hooks = None

    def _learn(self, issued: int) -> None:
        if self._is_irregular or not self._stack or issued <= 0:
            return
        calls = takewhile(lambda call: call is not self._before, reversed(self._group.log.copy()))
        sites = [call.site for call in calls][::-1]
        if len(sites) != issued or any(site.op != DDP_BACKWARD for site in sites):
            self._is_irregular = True
        elif sites == self._seen.get(self._stack):
            self._usual[self._stack] = sites
        elif len(self._seen) < _MOST_STACKS or self._stack in self._seen:
            self._seen[self._stack] = sites
            self._usual.pop(self._stack, None)
