"""This rank's own trail."""

from __future__ import annotations

import dataclasses
import json
from typing import Sequence

from .._host import procfs, stacks
from .._host.blackbox import Entry
from .._host.trails import build_trail, stack_in, with_source
from .._record.recorder import Recorder
from .._state.snapshot import Snapshot
from .._state.trail import Stack, Trail

#: Every rank of a healthy job posts its trail when it leaves, so that one is kept short.
_AFTER_LEAVING = 16
_AROUND_WAIT = 32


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
