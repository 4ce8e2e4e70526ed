"""The calls around the one that a rank waits for, from each group's own log."""

from __future__ import annotations

import dataclasses
import sys
import time
from typing import Iterable

from .._frames import Frame
from .._host import stacks
from .._record.groups import Group, OpenCall
from .._state import history
from .._state.snapshot import ISSUED, Call, Snapshot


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
            if any(w.group == group.name and w.evidence != ISSUED for w in snapshot.waits):
                snapshot.nearby_calls += calls


def _as_calls(calls: list[OpenCall]) -> list[Call]:
    frames = stacks.with_codes({call.site.frame for call in calls if call.site.frame})
    return [_as_call(call, call.site.frame and frames[call.site.frame]) for call in calls]


def _as_call(call: OpenCall, frame: Frame | None) -> Call:
    site, age = call.site, time.monotonic() - call.since
    found = Call(site.op, call.group.name, call.number, "issued", age, site.detail, frame)
    found.position, found.signature = call.position, site.signature
    return found
