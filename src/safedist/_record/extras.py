"""What goes with a snapshot: its copy in the black box, nearby calls, the trail and clues."""

from __future__ import annotations

import dataclasses
import json
import sys
import threading
import time
from typing import Any, Iterable, Iterator, Sequence

from .._base.frames import Frame, name_place
from .._base.log import log
from .._core import history
from .._core.evidence.trail import Stack, Trail
from .._core.snapshot import LOADING, Call, Evidence, Snapshot
from .._system.boxes.blackbox import SLOTS, Entry
from .._system.boxes.trails import build_trail, stack_in, with_source
from .._system.proc import procfs
from .._system.python import dumps, stacks
from .._system.torch import ddp
from .._system.torch_text import frames as torch_frames
from .._system.torch_text.errors import UNFINISHED_DDP_STEP
from .calls.groups import Group, OpenCall
from .calls.recorder import Recorder
from .calls.steps import Steps
from .signals.handlers import Signals

#: After this long without a call the stacks go into the black box, and then ever more rarely.
_FIRST_STACKS, _RAREST_STACKS = 1.5, 60.0
#: Of a rank with more groups than its black box can hold, it keeps this many.
_FEWEST_GROUPS = 64

#: Every rank of a healthy job posts its trail when it leaves, so that one is kept short.
_AFTER_LEAVING = 16
_AROUND_WAIT = 32

#: For the stacks of all loader workers. The judge does not wait much longer.
_PATIENCE = 0.5


class BoxWriter:
    """Owns the state pages of the black box. Used only under the observer's lock."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_ending = False
        #: The number of the stack from which the rank has left, or 0 for the end of the script.
        self.left_from: int | None = None
        self._written: object = None
        self._place: object = None
        self._activity = -1
        self._place_since = self._quiet_since = 0.0
        self._stacks_after = _FIRST_STACKS

    def are_stacks_due(self) -> bool:
        """If the whole job hangs and is killed, nothing else has the lines."""
        activity, now = self._recorder.latest + self._recorder.progress, time.monotonic()
        if activity != self._activity:
            self._activity, self._quiet_since, self._stacks_after = activity, now, _FIRST_STACKS
        if now - self._quiet_since < self._stacks_after:
            return False
        self._stacks_after += min(self._stacks_after, _RAREST_STACKS)
        return True

    def is_outdated(self, status: Snapshot, notes_sigterm: bool, groups: int) -> bool:
        return self._essentials(status, notes_sigterm, groups) != self._written

    def write(self, snapshot: Snapshot, counted_to: int) -> None:
        """`counted_to` is the index of the latest call that the snapshot's counts include."""
        now = time.monotonic()
        self._written = self._essentials(snapshot, snapshot.notes_sigterm, len(snapshot.positions))
        place = self._recorder.latest, self._recorder.progress, snapshot.frames
        if place != self._place:
            self._place, self._place_since = place, now
        stands_still = bool(snapshot.frames) and now - self._place_since >= _FIRST_STACKS / 2
        hooked = [group.name for group in self._recorder.groups.all() if group.has_hooks]
        for kept in _ever_smaller(dataclasses.replace(snapshot, facts={}, nearby_calls=[])):
            state = {"at": time.monotonic(), "snapshot": kept, "stands_still": stands_still}
            state.update(is_ending=self.is_ending, left_from=self.left_from)
            state.update(counted_to=counted_to, hooked_groups=hooked[:_FEWEST_GROUPS])
            if self._recorder.box.write_state(state):
                return
        log.warn_once("black box", "this rank's state is too large for its black box")

    def _essentials(self, status: Snapshot, notes_sigterm: bool, groups: int) -> object:
        # The ring has the latest calls. Of the rest, it is enough that a box be a few steps old.
        turn = self._recorder.latest // (SLOTS // 2)
        return status.phase, status.error is not None, notes_sigterm, turn, groups


def _ever_smaller(snapshot: Snapshot) -> Iterator[Snapshot]:
    yield snapshot
    yield dataclasses.replace(snapshot, threads={})
    busiest = sorted(snapshot.positions.items(), key=lambda item: -item[1].calls - item[1].steps)
    positions = dict(busiest[:_FEWEST_GROUPS])
    waits = [wait for wait in snapshot.waits if wait.group in positions]
    meetings = dict(list(snapshot.meetings.items())[-_FEWEST_GROUPS:])
    yield dataclasses.replace(
        snapshot, threads={}, positions=positions, waits=waits, meetings=meetings
    )


def add_nearby_calls(snapshot: Snapshot, groups: Iterable[Group]) -> None:
    """The black box lacks DDP's buckets, and the calls that a host has run far ahead of."""
    snapshot.positions, snapshot.nearby_calls = dict(snapshot.positions), []
    for group in groups:
        unfinished = (w for w in snapshot.waits if w.group == group.name and w.is_unfinished)
        waited_for = (wait.span.least for wait in unfinished)
        last = min(filter(None, waited_for), default=sys.maxsize) + history.LONGEST // 2
        logged = [c for c in list(group.log) if c.site.signature and c.position < last]
        calls = _as_calls(logged[-history.LONGEST :])
        if calls and (at := snapshot.positions.get(group.name)):
            snapshot.positions[group.name] = dataclasses.replace(at, nearby=history.pack(calls))
            if any(w.group == group.name and w.evidence != Evidence.ISSUED for w in snapshot.waits):
                snapshot.nearby_calls += calls


def _as_calls(calls: list[OpenCall]) -> list[Call]:
    frames = stacks.with_codes({call.site.frame for call in calls if call.site.frame})
    return [_as_call(call, call.site.frame and frames[call.site.frame]) for call in calls]


def _as_call(call: OpenCall, frame: Frame | None) -> Call:
    site, age = call.site, time.monotonic() - call.since
    found = Call(site.op, call.group.name, call.number, "issued", age, site.detail, frame)
    found.position, found.signature = call.position, site.signature
    return found


def final_trail(recorder: Recorder, left_from: int | None) -> Trail:
    """`left_from` is the number of a stack, or 0 for the end of the script. No file is read."""
    lines = recorder.box.stack_lines
    here = None if left_from is None else stack_in(lines, left_from)
    return build_trail(recorder.box.entries()[-_AFTER_LEAVING:], lines, here)


def current_trail(recorder: Recorder, snapshot: Snapshot, trainer: int) -> Trail:
    entries = recorder.box.entries()
    entries = _calls_before_ring(recorder, snapshot, entries) or entries
    trail = build_trail(entries, recorder.box.stack_lines, _stack_of(trainer))
    return with_source(trail, procfs.started_at())


def _stack_of(thread: int) -> Stack | None:
    frame = stacks.frame_of(thread)
    places = stacks.places_of(frame) if frame else ()
    return tuple(dataclasses.replace(p, file=stacks.short_name(p.file)) for p in places) or None


def _calls_before_ring(
    recorder: Recorder, snapshot: Snapshot, ring: Sequence[Entry]
) -> list[Entry]:
    """Where the host has run so far ahead of its GPU that the ring has lost the blocked call."""
    waits = (wait for wait in snapshot.waits if wait.is_unfinished and wait.runs_on_device)
    wait = max(waits, key=lambda wait: wait.seconds, default=None)
    if wait is None or (group := recorder.groups.by_name.get(wait.group)) is None:
        return []
    first = wait.span.least
    if any(e.description["group"] == wait.group and 0 < e.position < first for e in ring):
        return []
    near = (call for call in list(group.log) if abs(call.position - first) <= _AROUND_WAIT)
    return [
        Entry(c.index, c.number, c.position, c.state, c.since, json.loads(c.site.encoded), c.count)
        for c in near
        if c.count and first > 1
    ]


def find_clues(snapshot: Snapshot, steps: Steps, signals: Signals, trainer: int) -> dict[str, Any]:
    clues: dict[str, Any] = {}
    with log.guard("look for the cause"):
        if snapshot.activity == LOADING:
            workers = torch_frames.loader_workers(stacks.frame_of(trainer))
            clues.update(_on_workers(workers, signals))
        wrapper, error = steps.wrapper, snapshot.error
        if wrapper is not None and error and UNFINISHED_DDP_STEP in error.headline:
            clues["unused_parameters"] = ddp.unused_parameters(wrapper, error.headline)
        elif (
            wrapper is not None
            and steps.thread == threading.main_thread().ident
            and _is_past_backward(snapshot)
        ):
            clues["unused_parameters"] = ddp.unused_parameters(wrapper)
    return clues


def _on_workers(pids: list[int], signals: Signals) -> dict[str, Any]:
    """Those that are in the script's code come first."""
    deadline, fetching, others = time.monotonic() + _PATIENCE, [], []
    for pid in pids:
        state = procfs.state(pid)
        dump = signals.stack_of_worker(pid) if time.monotonic() < deadline else ""
        dumped = stacks.parse_dump(f"Thread 0x0\n{dump}")[0]
        stack = torch_frames.fetching_part(dumped) or (dumped if dumps.may_be_cut(dumped) else ())
        if own := stacks.own_frames(stack):
            fetching.append(f"pid {pid} asleep at {name_place(own[0])} in {own[0].function}")
        else:
            others.append(f"pid {pid} {'idle' if stack else state}")
    return {"loader_workers": fetching + others, "loader_line": bool(fetching)}


def _is_past_backward(snapshot: Snapshot) -> bool:
    """DDP holds a lock in backward, and has not seen every gradient until that is over."""
    waits = any(
        w.number and w.evidence in (Evidence.BLOCKED, Evidence.BROKEN) for w in snapshot.waits
    )
    return waits and not torch_frames.is_in_ddp_step(snapshot.main_stack)
