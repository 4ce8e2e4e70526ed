"""What the watchdog's looks have seen of one group's calls, and which are outstanding."""

from __future__ import annotations

import bisect
from collections import deque
from dataclasses import dataclass
from typing import Iterable, Sequence

from ..._core.history import parse_signature
from ..._core.snapshot import (
    DDP_BACKWARD,
    UNNAMED,
    needs_everyone_in,
)
from ..._system.boxes.blackbox import RAISED
from ..calls.groups import Group, NativeCall, OpenCall
from ..calls.sites import CallSite
from .progress import Progress, ProgressSource, Unfinished

#: A look comes this much after a call that only the counter shows, at most.
_LOOK_PERIOD = 1.0
#: The rooted collectives in which the root receives. In the others it sends.
_TAKES_AT_ROOT = ("reduce", "gather")


@dataclass
class Outstanding:
    """A call, and since when it has been with the backend."""

    call: OpenCall
    since: float
    #: None where the call has been issued, and nothing more is known.
    unfinished: Unfinished | None


class IssueTimes:
    """When a group's counter was first seen at each value, for calls with no other record."""

    def __init__(self) -> None:
        self._seen: deque[tuple[int, float]] = deque([(0, 0.0)], maxlen=4096)

    def note(self, issued: int, completed: int, now: float) -> None:
        if issued != self._seen[-1][0]:
            self._seen.append((issued, now))
        while len(self._seen) > 1 and self._seen[0][0] <= completed:
            self._seen.popleft()

    def of(self, position: int) -> float:
        return self._seen[min(bisect.bisect_left(self._seen, (position,)), len(self._seen) - 1)][1]


class TrackedGroup:
    """Owns a group's progress source, and when its counts last moved. Under the observer's lock."""

    def __init__(self, group: Group, now: float) -> None:
        self.group = group
        self.source = ProgressSource()
        #: torch's counter, the calls from Python and DDP's steps, as of the latest look.
        self.counts = (0, 0, 0)
        self.issued_at, self.finished_at = now, 0.0
        #: The rank's `progress` when the counts last moved.
        self.progress_at_issue = 0
        self.issue_times = IssueTimes()
        self._finished = group.finished

    @property
    def counter(self) -> int:
        return self.counts[0]

    def update(self, counter: int, progress: int, now: float) -> None:
        group = self.group
        if (counts := (counter, group.calls, group.steps)) != self.counts:
            self.counts, self.issued_at, self.progress_at_issue = counts, now, progress
        if group.finished != self._finished:
            self._finished, self.finished_at = group.finished, now


def find_outstanding(
    group: Group, rank: int, issued: int, progress: Progress, times: IssueTimes, in_teardown: bool
) -> list[Outstanding]:
    """The oldest calls that are known to be unfinished, or else the latest that could be."""
    calls = [call for call in group.logged() if call.state != RAISED]
    found = [
        Outstanding(call, call.since, Unfinished(0))
        for call in _oldest_of_each_peer(progress.transfers)
    ]
    oldest = None
    if (known := progress.collective) is not None:
        # A destroy that blocks stops torch's record, so only the latest is sure to be unfinished.
        oldest = _call_at(group, calls, issued if in_teardown else known.position, times)
        found.append(Outstanding(oldest, max(oldest.since, known.since), known))
    # A call that may be through after all, or can finish with no receiver, proves less than a
    # later one that a member lacks.
    is_doubtful = known is not None and known.may_be_stale and known.has_begun is None
    if oldest is None or is_doubtful or not needs_everyone_in(oldest.site.op):
        latest = _latest_to_need_others(group, calls, rank, issued, times)
        after = oldest.position if oldest else progress.completed
        if latest is not None and (latest.position > after or not latest.position):
            found.append(Outstanding(latest, latest.since, None))
    if not progress.knows_transfers and not progress.transfers:
        receives = (c for c in reversed(calls) if c.site.op == "recv" and c.is_awaited)
        if (latest := next(receives, None)) is not None and latest.transfer[1]:
            found.append(Outstanding(latest, latest.since, None))
    return found


def is_queued(call: OpenCall, others: Iterable[Outstanding]) -> bool:
    """Whether an earlier call of this rank, which has not completed, is likely to hold it up."""
    for other in others:
        earlier = other.call
        margin = _LOOK_PERIOD if earlier.is_estimated or call.is_estimated else 0.0
        is_one_batch = earlier.batch is not None and earlier.batch is call.batch
        if (
            other.unfinished
            and earlier.group is call.group
            and 0 < earlier.position < call.position
        ):
            return True
        if other.unfinished and earlier.since < call.since - margin and not is_one_batch:
            is_same_pair = earlier.group is call.group and earlier.site.peer == call.site.peer
            in_line = earlier.group is call.group and earlier.group.traits.runs_transfers_in_line
            if not earlier.is_transfer or earlier.is_awaited or is_same_pair or in_line:
                return True
    return False


def _oldest_of_each_peer(transfers: Sequence[OpenCall]) -> list[OpenCall]:
    """The oldest of these transfers for each peer and direction."""
    by_channel = {(call.site.op, call.site.peer): call for call in reversed(transfers)}
    return sorted(by_channel.values(), key=lambda call: call.index)


def _call_at(group: Group, calls: Sequence[OpenCall], position: int, times: IssueTimes) -> OpenCall:
    """The logged call at a position, or else an estimate of it."""
    found = next((call for call in reversed(calls) if call.position == position), None)
    if found is not None:
        return found
    # Without hooks, torch's counter is all that shows a collective from C++.
    site = CallSite(DDP_BACKWARD if group.steps else UNNAMED, group.name, None)
    call = NativeCall(group, site, position, 0, times.of(position))
    call.is_estimated = True
    return call


def _latest_to_need_others(
    group: Group, calls: Sequence[OpenCall], rank: int, issued: int, times: IssueTimes
) -> OpenCall | None:
    """The latest collective that cannot end on this `rank` without other members."""
    collectives = [call for call in calls if not call.is_transfer]
    last = next((call for call in reversed(group.logged()) if not call.is_transfer), None)
    if group.is_counted and issued > (max(last.position, last.last_position) if last else 0):
        return _call_at(group, (), issued, times)
    if not group.is_counted and group.step_began_at > (last.since if last else 0.0):
        site = CallSite(DDP_BACKWARD, group.name, None)
        return NativeCall(group, site, 0, 0, group.step_began_at)
    return next((call for call in reversed(collectives) if not _only_gives(call, rank)), None)


def _only_gives(call: OpenCall, rank: int) -> bool:
    """Whether this `rank` only sends in a rooted collective, and so may finish it alone."""
    root = parse_signature(call.site.signature).root
    return root is not None and (int(root) == rank) != (call.site.op in _TAKES_AT_ROOT)
