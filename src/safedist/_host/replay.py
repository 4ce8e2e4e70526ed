"""A snapshot of a rank that cannot speak, rebuilt from its black box."""

from __future__ import annotations

import dataclasses
from typing import Sequence

from .._codec import decode
from .._core.state import Count
from .._frames import name_place
from .._state import history
from .._state.migration import read_snapshot
from .._state.snapshot import (
    BACKWARD,
    BLOCKED,
    DDP_BACKWARD,
    DDP_STEP,
    DEAD,
    ISSUED,
    LIVE,
    RUNNING,
    SILENT,
    STALLED,
    TIMED_BARRIER,
    UNFINISHED_BACKWARD,
    Call,
    Snapshot,
    Wait,
)
from .blackbox import STATE_NAMES, Contents, Entry
from .box_counts import bound_counts, needs_in_box
from .stacks import as_places, with_codes
from .trails import build_trail, stack_in, with_source

_CALLS_SHOWN = 20
#: A stack that was taken sooner than this after a call says little about where a rank stayed.
_STILL = 0.5


def add_calls(snapshot: Snapshot, entries: Sequence[Entry], now: float) -> list[Call]:
    """Give a snapshot its recent calls, and each of its groups a history. Returns all the calls."""
    calls = _calls(entries, now)
    if calls and (unused := _unused_parameters(calls)):
        snapshot.clues = {**snapshot.clues, "unused_parameters": unused}
    calls = [call for call in calls if call.op not in (BACKWARD, UNFINISHED_BACKWARD)]
    snapshot.calls, snapshot.positions = calls[-_CALLS_SHOWN:], dict(snapshot.positions)
    last_used = {call.group: order for order, call in enumerate(calls, 1) if call.signature}
    for name in {call.group for call in calls} & snapshot.positions.keys():
        snapshot.positions[name] = dataclasses.replace(
            snapshot.positions[name],
            recent=history.pack([call for call in calls if call.group == name]),
            last_used=last_used.get(name, 0),
        )
    return calls


def _unused_parameters(calls: Sequence[Call]) -> list[str]:
    """Those that the latest backward pass has left out."""
    passes = [call for call in calls if call.op in (BACKWARD, UNFINISHED_BACKWARD)]
    return passes[-1].detail.split() if passes else []


def add_trail(snapshot: Snapshot, contents: Contents) -> None:
    """For a rank that cannot give its own. Its stack must have been added, if there is one."""
    lines, left_from = contents.stack_lines(), contents.state.get("left_from")
    if snapshot.has_left:
        here = None if left_from is None else stack_in(lines, left_from)
    else:
        here = as_places(snapshot.main_stack) or None
    trail = build_trail(contents.entries, lines, here)
    snapshot.trail = with_source(trail, contents.identity.get("started", 0.0))


def replay(contents: Contents, presence: str, now: float) -> Snapshot:
    """`now` is on the clock of the host that wrote the box."""
    identity = read_snapshot(contents.identity["snapshot"])
    snapshot = read_snapshot(contents.state["snapshot"]) if contents.state else identity
    snapshot.facts, snapshot.presence = identity.facts, presence
    calls = add_calls(snapshot, contents.entries, now)
    if presence == LIVE or snapshot.phase != RUNNING:
        for wait in snapshot.waits:
            wait.seconds += now - contents.state["at"]
        return snapshot
    # The state is as old as the watchdog's last look, while the ring is exact.
    if not (contents.state.get("stands_still") and _is_after_last_call(contents)):
        snapshot.frames, snapshot.threads, snapshot.activity = [], {}, ""
        snapshot.obstacle = None
    calls = [call for call in calls if call.group in snapshot.positions]
    _catch_up(snapshot, calls)
    bound_counts(snapshot, contents)
    latest = {call.group: call for call in calls if _is_counted(call)}
    inside = [call for call in calls if call.state in ("issuing", "waiting")]
    behind_it = [call for call in latest.values() if call.group not in {c.group for c in inside}]
    snapshot.waits = [_wait(snapshot, call, BLOCKED) for call in inside]
    snapshot.waits += [_wait(snapshot, call, _evidence(snapshot, call)) for call in behind_it]
    return snapshot


def _is_counted(call: Call) -> bool:
    return bool(call.number or call.signature) and not call.meeting


def _is_after_last_call(contents: Contents) -> bool:
    last_call = max((entry.at for entry in contents.entries), default=0.0)
    return bool(contents.state) and contents.state["at"] >= last_call + _STILL


def _catch_up(snapshot: Snapshot, calls: Sequence[Call]) -> None:
    snapshot.positions = {name: dataclasses.replace(at) for name, at in snapshot.positions.items()}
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
    on_host = snapshot.positions[call.group].semantics.wait_means_done
    if on_host and call.op == DDP_STEP:
        # gloo waits with the GIL released, but it aborts a process in the middle of backward.
        return STALLED if snapshot.presence == DEAD else ISSUED
    return ISSUED if on_host and call.state == "returned" else STALLED


def _wait(snapshot: Snapshot, call: Call, evidence: str) -> Wait:
    is_step, at = call.op == DDP_STEP, snapshot.positions[call.group]
    return Wait(
        key=f"{call.group}/{call.op}/{call.number or call.position}",
        group=call.group,
        op=DDP_BACKWARD if is_step else call.op,
        evidence=evidence,
        seconds=call.seconds_ago,
        # The box does not say since when a send or recv has been waited on.
        timeout=call.timeout or (at.timeout if call.number or call.signature else None),
        number=0 if is_step else call.number,
        detail=call.detail,
        frames=[call.site] if call.site else [],
        peer=call.peer,
        meeting=call.meeting,
        signature=call.signature,
        needs=needs_in_box(snapshot, call),
        # DDP issues its buckets from C++, so the box has where a step began and not its end.
        span=Count(call.position, None if is_step or not call.position else call.position),
    )


def _calls(entries: Sequence[Entry], now: float) -> list[Call]:
    calls = [_call(entry, now) for entry in entries]
    sites = with_codes({call.site for call in calls if call.site})
    for call in calls:
        call.site = call.site and sites[call.site]
    return calls


def _call(entry: Entry, now: float) -> Call:
    fields = {
        "number": entry.number,
        "position": entry.position,
        "state": STATE_NAMES[entry.state],
        "seconds_ago": now - entry.at,
    }
    return decode(Call, {**entry.description, **fields})


def arrivals_in(entries: Sequence[Entry]) -> list[tuple[str, str, str, int, float]]:
    """The calls that all members of a group make: group, operation, line, number and time."""
    return [
        (call.group, call.op, name_place(call.site) if call.site else "", call.number, entry.at)
        for call, entry in zip(_calls(entries, 0.0), entries)
        if call.number and call.op != BACKWARD and (not call.meeting or call.op == TIMED_BARRIER)
    ]


def last_moment(contents: Contents, now: float) -> Snapshot:
    """A rank while it still ran. If it had stood still for a while, its stack is known."""
    ringed = replay(contents, SILENT, now)
    if ringed.phase != RUNNING:
        return ringed
    if _is_after_last_call(contents) and contents.state["snapshot"]["threads"]:
        sampled = replay(contents, LIVE, now)
        blocked = [sum(w.evidence == BLOCKED for w in s.waits) for s in (sampled, ringed)]
        if blocked[0] <= blocked[1]:  # otherwise a wait has ended since
            return sampled
    return dataclasses.replace(ringed, presence=LIVE)
