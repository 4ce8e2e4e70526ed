"""A snapshot of a rank that cannot speak, rebuilt from its black box."""

from __future__ import annotations

import dataclasses
from typing import Sequence

from .._diagnose.snapshot import (
    BLOCKED,
    DDP_BACKWARD,
    DDP_STEP,
    DEAD,
    ISSUED,
    LIVE,
    RUNNING,
    STALLED,
    Call,
    Snapshot,
    Wait,
)
from .blackbox import STATE_NAMES, Contents, Entry
from .stacks import frame_at

_CALLS_SHOWN = 20


def recent_calls(entries: Sequence[Entry], now: float) -> list[Call]:
    return [_call(entry, now) for entry in entries[-_CALLS_SHOWN:]]


def replay(contents: Contents, presence: str, now: float) -> Snapshot:
    """`now` is on the clock of the host that wrote the box."""
    identity = Snapshot.from_dict(contents.identity["snapshot"])
    snapshot = Snapshot.from_dict(contents.state["snapshot"]) if contents.state else identity
    snapshot.facts, snapshot.presence = identity.facts, presence
    snapshot.calls = recent_calls(contents.entries, now)
    if presence == LIVE or snapshot.phase != RUNNING:
        for wait in snapshot.waits:
            wait.seconds += now - contents.state["at"]
        return snapshot
    # The state is as old as the watchdog's last look, while the ring is exact.
    snapshot.frames, snapshot.threads, snapshot.activity = [], {}, ""
    calls = [_call(entry, now) for entry in contents.entries]
    calls = [call for call in calls if call.group in snapshot.positions]
    _catch_up(snapshot, calls)
    latest = {call.group: call for call in calls if call.number and not call.meeting}
    inside = [call for call in calls if call.state in ("issuing", "waiting")]
    behind_it = [call for call in latest.values() if call.group not in {c.group for c in inside}]
    snapshot.waits = [_wait(snapshot, call, BLOCKED) for call in inside]
    snapshot.waits += [_wait(snapshot, call, _evidence(snapshot, call)) for call in behind_it]
    return snapshot


def _catch_up(snapshot: Snapshot, calls: Sequence[Call]) -> None:
    for name, position in snapshot.positions.items():
        snapshot.positions[name] = dataclasses.replace(position, counter=None)
    for call in calls:
        position = snapshot.positions[call.group]
        if call.meeting:
            snapshot.meetings[call.meeting] = call.number
        elif call.op == DDP_STEP:
            snapshot.step += max(call.number - position.steps, 0)
            position.steps = max(position.steps, call.number)
        else:
            position.calls = max(position.calls, call.number)


def _evidence(snapshot: Snapshot, call: Call) -> str:
    """A silent rank that is ahead is a waiter: it may be in a synchronize that holds the GIL."""
    on_gloo = snapshot.positions[call.group].backend == "gloo"
    if on_gloo and call.op == DDP_STEP:
        # gloo waits with the GIL released, but it aborts a process in the middle of backward.
        return STALLED if snapshot.presence == DEAD else ISSUED
    return ISSUED if on_gloo and call.state == "returned" else STALLED


def _wait(snapshot: Snapshot, call: Call, evidence: str) -> Wait:
    is_step = call.op == DDP_STEP
    return Wait(
        key=f"{call.group}/{call.op}/{call.number}",
        group=call.group,
        op=DDP_BACKWARD if is_step else call.op,
        evidence=evidence,
        seconds=call.seconds_ago,
        # The box does not say since when a send or recv has been waited on.
        timeout=snapshot.positions[call.group].timeout if call.number else None,
        number=0 if is_step else call.number,
        detail=call.detail,
        frames=[call.site] if call.site else [],
        peer=call.peer,
        meeting=call.meeting,
    )


def _call(entry: Entry, now: float) -> Call:
    fields = {**entry.description}
    site = fields.pop("site")
    return Call(
        number=entry.number,
        state=STATE_NAMES[entry.state],
        seconds_ago=now - entry.at,
        site=site and frame_at(site["file"], site["line"], site["function"]),
        **fields,
    )
