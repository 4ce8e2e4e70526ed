"""The words on the end of a job that has been reported."""

from __future__ import annotations

from typing import Sequence

from .._durations import format_duration
from .._frames import name_place
from .._state.announcement import Announcement
from .._state.snapshot import LIVE, Snapshot

RAISING = "ending the job: each call that waits now raises the error that torch has for a timeout"
_MOST_NAMED = 3


def put_off(awaited: Sequence[Snapshot], seconds_left: float) -> Announcement:
    named = [_what_of(snapshot) for snapshot in awaited[:_MOST_NAMED]]
    more = len(awaited) - len(named)
    what = "; ".join(named) + (f"; and {more} more" if more else "")
    text = (
        f"the job is not ended yet, since that could cut work short: {what}. It ends once that is "
        f"over, or at the timeout in {format_duration(seconds_left)}"
    )
    topic = ", ".join(str(snapshot.rank) for snapshot in awaited[:_MOST_NAMED])
    return Announcement(topic=f"put off by {topic}", kind="no-abort", text=text)


def _what_of(snapshot: Snapshot) -> str:
    if snapshot.presence != LIVE:
        return f"rank {snapshot.rank} does not answer"
    if snapshot.at_work:
        return f"on rank {snapshot.rank}, {snapshot.at_work} is still at work"
    line = f" at {name_place(snapshot.frames[0])}" if snapshot.frames else ""
    return f"rank {snapshot.rank} is still running{line}"
