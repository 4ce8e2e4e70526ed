"""The calls that go with a snapshot: those around its waits, and its trail through the script."""

from __future__ import annotations

import dataclasses
import json
import signal
import sys
from time import monotonic
from typing import Iterable, Sequence

from .._base.frames import Frame
from .._core import history
from .._core.evidence.trail import Stack, Trail
from .._core.snapshot import Call, Evidence, Snapshot
from .._system.boxes.blackbox import ISSUING, Entry
from .._system.boxes.trails import build_trail, stack_in, with_source
from .._system.proc import procfs
from .._system.python import stacks
from .calls.groups import Group, OpenCall
from .calls.recorder import Recorder
from .signals.handlers import code_of_handler
from .waits.of_calls import QUIET

#: Every rank of a healthy job posts its trail when it leaves, so that trail is kept short.
_CALLS_AFTER_LEAVING = 16
_CALLS_AROUND_WAIT = 32


def may_yet_be_refused(state: int, since: float) -> bool:
    """Whether torch may still be checking a call's arguments. Such a call is in no dispute."""
    return state == ISSUING and monotonic() - since < QUIET


def add_nearby_calls(snapshot: Snapshot, groups: Iterable[Group]) -> None:
    """Add each group's logged calls around the one that this rank waits for.

    The black box lacks DDP's buckets, and the calls that a host has run far ahead of.
    """
    snapshot.positions, snapshot.nearby_calls = dict(snapshot.positions), []
    for group in groups:
        unfinished = (w for w in snapshot.waits if w.group == group.name and w.is_unfinished)
        waited_for = (wait.span.least for wait in unfinished)
        last = min(filter(None, waited_for), default=sys.maxsize) + history.LONGEST // 2
        logged = [c for c in group.logged() if c.site.signature and c.position < last]
        taken = [call for call in logged if not may_yet_be_refused(call.state, call.since)]
        calls = _as_calls(taken[-history.LONGEST :])
        if calls and (at := snapshot.positions.get(group.name)):
            snapshot.positions[group.name] = dataclasses.replace(at, nearby=history.pack(calls))
            if any(w.group == group.name and w.evidence != Evidence.ISSUED for w in snapshot.waits):
                snapshot.nearby_calls += calls


def _as_calls(calls: list[OpenCall]) -> list[Call]:
    frames = stacks.with_codes({call.site.frame for call in calls if call.site.frame})
    return [_as_call(call, call.site.frame and frames[call.site.frame]) for call in calls]


def _as_call(call: OpenCall, frame: Frame | None) -> Call:
    site, age = call.site, monotonic() - call.since
    found = Call(site.op, call.group.name, call.number, "issued", age, site.detail, frame)
    found.position, found.signature = call.position, site.signature
    return found


def final_trail(recorder: Recorder, left_from: int | None) -> Trail:
    """The trail of a rank that has left. No source file is read for it.

    `left_from` is the number of a stack, or 0 for the end of the script.
    """
    lines = recorder.box.stack_lines
    here = None if left_from is None else stack_in(lines, left_from)
    return build_trail(recorder.box.entries()[-_CALLS_AFTER_LEAVING:], lines, here)


def current_trail(recorder: Recorder, snapshot: Snapshot, trainer: int) -> Trail:
    """The trail that leads to where the trainer is now, with the script's source."""
    entries = recorder.box.entries()
    entries = _calls_before_ring(recorder, snapshot, entries) or entries
    trail = build_trail(entries, recorder.box.stack_lines, _stack_of(trainer))
    trail.handlers = [code.co_name for code in map(code_of_handler, signal.Signals) if code]
    return with_source(trail, procfs.started_at())


def _stack_of(thread: int) -> Stack | None:
    frame = stacks.frame_of(thread)
    places = stacks.places_of(frame) if frame else ()
    return tuple(dataclasses.replace(p, file=stacks.short_name(p.file)) for p in places) or None


def _calls_before_ring(
    recorder: Recorder, snapshot: Snapshot, ring: Sequence[Entry]
) -> list[Entry]:
    """The logged calls around a blocked one that the ring has lost, or else none.

    That happens when the host has run far ahead of its GPU.
    """
    waits = (wait for wait in snapshot.waits if wait.is_unfinished and wait.runs_on_device)
    wait = max(waits, key=lambda wait: wait.seconds, default=None)
    if wait is None or (group := recorder.groups.by_name.get(wait.group)) is None:
        return []
    first = wait.span.least
    if any(e.description["group"] == wait.group and 0 < e.position < first for e in ring):
        return []
    near = (call for call in group.logged() if abs(call.position - first) <= _CALLS_AROUND_WAIT)
    return [
        Entry(c.index, c.number, c.position, c.state, c.since, json.loads(c.site.encoded), c.count)
        for c in near
        if c.count and first > 1
    ]
