"""A snapshot of a rank that cannot speak, rebuilt from its black box.

Its state is as old as the watchdog's last look. Its ring has the latest calls exactly, but only so
many of them, and none that DDP issues from C++.
"""

from __future__ import annotations

import dataclasses
from typing import Collection, Sequence

from ..._base.codec import decode
from ..._base.frames import Frame, name_place
from ..._core import channels, history
from ..._core.migration import read_snapshot
from ..._core.snapshot import (
    BACKWARD,
    DDP_BACKWARD,
    DDP_STEP,
    POINT_TO_POINT,
    TIMED_BARRIER,
    UNFINISHED_BACKWARD,
    Call,
    Evidence,
    Phase,
    Position,
    Presence,
    Snapshot,
    Wait,
)
from ..._core.state import Count, Need
from ..python.stacks import as_places, with_codes
from ..torch_text.frames import is_backward, may_wait_for_collective
from .blackbox import SLOTS, STATE_NAMES, Contents, Entry
from .trails import build_trail, stack_in, with_source

_CALLS_SHOWN = 20
#: A stack that was taken sooner than this after a call says little about where a rank stayed.
_STILL = 0.5


def replay(contents: Contents, presence: Presence, now: float) -> Snapshot:
    """The rank's snapshot at `now`, which is on the clock of the host that wrote the box."""
    identity = read_snapshot(contents.identity["snapshot"])
    snapshot = read_snapshot(contents.state["snapshot"]) if contents.state else identity
    snapshot.facts, snapshot.presence = identity.facts, presence
    calls = add_calls(snapshot, contents.entries, now)
    if presence == Presence.LIVE or snapshot.phase != Phase.RUNNING:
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
    snapshot.waits = [_wait(snapshot, call, Evidence.BLOCKED) for call in inside]
    snapshot.waits += [_wait(snapshot, call, _evidence(snapshot, call)) for call in behind_it]
    return snapshot


def last_moment(contents: Contents, now: float) -> Snapshot:
    """The snapshot of a rank while it still ran, with its stack if it had stood still a while."""
    ringed = replay(contents, Presence.SILENT, now)
    if ringed.phase != Phase.RUNNING:
        return ringed
    if _is_after_last_call(contents) and contents.state["snapshot"]["threads"]:
        sampled = replay(contents, Presence.LIVE, now)
        blocked = [sum(w.evidence == Evidence.BLOCKED for w in s.waits) for s in (sampled, ringed)]
        if blocked[0] <= blocked[1]:  # otherwise a wait has ended since
            return sampled
    return dataclasses.replace(ringed, presence=Presence.LIVE)


def add_calls(snapshot: Snapshot, entries: Sequence[Entry], now: float) -> list[Call]:
    """Give a snapshot its recent calls, and each of its groups a history. Returns all the calls."""
    calls = _calls(entries, now)
    if calls and (unused := _unused_parameters(calls)):
        snapshot.clues = dataclasses.replace(snapshot.clues, unused_parameters=unused)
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


def add_trail(snapshot: Snapshot, contents: Contents) -> None:
    """Add the trail of a rank that cannot give its own. Add its stack first, if there is one."""
    lines, left_from = contents.stack_lines(), contents.state.get("left_from")
    if snapshot.has_left:
        here = None if left_from is None else stack_in(lines, left_from)
    else:
        here = as_places(snapshot.main_stack) or None
    trail = build_trail(contents.entries, lines, here)
    snapshot.trail = with_source(trail, contents.identity.get("started", 0.0))


def settle_step(dead: Snapshot, stacks_at_death: Collection[Sequence[Frame]]) -> None:
    """Drop a dead rank's wait for DDP's reductions on the host, unless a stack shows it."""
    known = [stack for stack in stacks_at_death if stack]
    may_wait = any(
        may_wait_for_collective(stack[-1].file) or any(is_backward(frame.file) for frame in stack)
        for stack in known
    )
    for wait in dead.waits if known and not may_wait else ():
        if wait.op == DDP_BACKWARD and dead.positions[wait.group].semantics.wait_means_done:
            wait.evidence = Evidence.ISSUED


def arrivals_in(entries: Sequence[Entry]) -> list[tuple[str, str, str, int, float]]:
    """The calls that all members of a group make: group, operation, line, number and time."""
    return [
        (call.group, call.op, name_place(call.site) if call.site else "", call.number, entry.at)
        for call, entry in zip(_calls(entries, 0.0), entries)
        if call.number and call.op != BACKWARD and (not call.meeting or call.op == TIMED_BARRIER)
    ]


def bound_counts(snapshot: Snapshot, contents: Contents) -> None:
    """Replace the counts in the box's state by bounds that also hold for what came after it."""
    entries, hooked = contents.entries, contents.state.get("hooked_groups", ())
    has_no_gap = len(entries) < SLOTS or entries[0].index <= contents.state.get("counted_to", 0) + 1
    for name, at in snapshot.positions.items():
        own = [entry for entry in entries if entry.description.get("group") == name]
        # The ring does not have the tags of sends and receives.
        issued = {channel: Count(count.least) for channel, count in at.issued.items()}
        numbered = {
            channels.CALLS: [e for e in own if e.number and e.description.get("signature")],
            channels.BACKWARD_PASSES: [e for e in own if e.description.get("op") == BACKWARD],
        }
        for channel, found in numbered.items():
            if channel in issued and (found or has_no_gap):
                numbers = (entry.number for entry in found)
                issued[channel] = Count.exactly(max([issued[channel].least, *numbers]))
        if at.has_positions:
            least = _least_collectives(at, own)
            has_every_call = name in hooked and has_no_gap and not (at.steps or at.construction)
            issued[channels.COLLECTIVES] = Count(least, least if has_every_call else None)
        at.issued, at.unlisted_transfers = issued, Count()


def needs_in_box(snapshot: Snapshot, call: Call) -> list[Need]:
    """What the peers must have issued before `call` can complete. `bound_counts` comes first."""
    at = snapshot.positions[call.group]
    if call.meeting:
        return [Need(channels.of_meeting(call.meeting), call.number)]
    if call.op in POINT_TO_POINT:
        if call.state == "issuing" and at.semantics.wait_means_done:
            return []
        answer = "recv" if call.op == "send" else "send"
        return [Need(channels.of_transfers(answer, snapshot.rank), 1, suffices=False)]
    if call.op == DDP_STEP:
        passes = at.count(channels.BACKWARD_PASSES).least
        places = {channels.COLLECTIVES: at.collectives.least, channels.BACKWARD_PASSES: passes}
        if snapshot.presence == Presence.DEAD and at.has_positions:
            # A backend aborts a process only in a call, so the step's first was issued.
            places[channels.COLLECTIVES] = max(at.collectives.least, call.position)
        return [Need(channel, place, suffices=False) for channel, place in places.items()]
    places = {channels.COLLECTIVES: call.position, channels.CALLS: call.number}
    return [Need(name, place) for name, place in places.items() if place and name in at.issued]


def _least_collectives(at: Position, entries: Sequence[Entry]) -> int:
    """The fewest collectives that the rank can have issued.

    A step notes the position of its first collective, which it may not have issued yet.
    """
    reached = (e.position - (not e.description.get("signature")) + e.issued for e in entries)
    return max([at.collectives.least, *reached])


def _unused_parameters(calls: Sequence[Call]) -> list[str]:
    """The parameters that the latest backward pass has left out."""
    passes = [call for call in calls if call.op in (BACKWARD, UNFINISHED_BACKWARD)]
    return passes[-1].detail.split() if passes else []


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


def _evidence(snapshot: Snapshot, call: Call) -> Evidence:
    """How sure it is that the rank waits in its latest call on a group.

    A silent rank that is ahead is a waiter: it may be in a synchronize that holds the GIL.
    """
    on_host = snapshot.positions[call.group].semantics.wait_means_done
    if on_host and call.op == DDP_STEP:
        # gloo waits with the GIL released, but it aborts a process in the middle of backward.
        return Evidence.STALLED if snapshot.presence == Presence.DEAD else Evidence.ISSUED
    return Evidence.ISSUED if on_host and call.state == "returned" else Evidence.STALLED


def _wait(snapshot: Snapshot, call: Call, evidence: Evidence) -> Wait:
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
