"""Two threads that call at once read the same count, and torch may take the later call first."""

from __future__ import annotations

from typing import Any

from .._host.blackbox import ISSUING, RAISED, SLOTS, BlackBox
from .._torch import groups
from .groups import OpenCall


def break_tie(box: BlackBox, latest: int, call: OpenCall, work: Any) -> None:
    """`call` has just returned. `latest` is the index of the ring's latest entry."""
    group = call.group
    tie, group.tie = group.tie, None
    if tie is None or call not in tie:
        return
    other = tie[0] if tie[1] is call else tie[1]
    if other.state == RAISED:
        return  # torch has refused it, and has not counted it
    group.may_be_reordered = True
    if not (group.comparable and group.waits_on_host):
        return
    number = groups.sequence_number_of(work)
    # Without the work's own number, the count tells only until the other call is in too.
    position = group.next_position() - 1 if number is None else number - group.baseline
    if position == call.position and other.state == ISSUING:
        later, position = other, position + 1
        group.last_call = other  # the next call may overtake it too
    elif number is not None:
        later = call
    else:
        return
    later.position = position
    if latest - later.index < SLOTS:
        box.revise_position(later.index, position)
