"""The bounds that a black box gives on the counts of a rank that cannot speak.

Its state is as old as the watchdog's last look. Its ring has the latest calls exactly, but only so
many of them, and none that DDP issues from C++.
"""

from __future__ import annotations

from typing import Sequence

from .._core.state import Count, Need
from .._state import channels
from .._state.snapshot import BACKWARD, DDP_STEP, DEAD, POINT_TO_POINT, Call, Position, Snapshot
from .blackbox import SLOTS, Contents, Entry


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
        if snapshot.presence == DEAD and at.has_positions:
            # A backend aborts a process only in a call, so the step's first was issued.
            places[channels.COLLECTIVES] = max(at.collectives.least, call.position)
        return [Need(channel, place, suffices=False) for channel, place in places.items()]
    places = {channels.COLLECTIVES: call.position, channels.CALLS: call.number}
    return [Need(name, place) for name, place in places.items() if place and name in at.issued]


def _least_collectives(at: Position, entries: Sequence[Entry]) -> int:
    """A step notes the position of its first collective, which it may not have issued yet."""
    reached = (e.position - (not e.description.get("signature")) + e.issued for e in entries)
    return max([at.collectives.least, *reached])
