"""What the watchdog's looks have seen of one group, and a wait that one look has found."""

from __future__ import annotations

from dataclasses import dataclass

from .._core.state import Count, Need
from .._diagnose.demands import root_of
from .._frames import Frame
from .._record.groups import Group, OpenCall
from .._state import channels
from .._state.snapshot import DDP_BACKWARD, POINT_TO_POINT, Wait
from .._torch_source import gloo_broadcast
from .outstanding import IssueTimes
from .progress import ProgressSource

#: Stacks are sampled only after this long without progress, so a busy rank is never disturbed.
QUIET = 0.4


@dataclass
class ObservedWait:
    """A wait, with what is needed to find its lines later."""

    wait: Wait
    thread: int
    issued_from: Frame | None
    #: Whether it blocks before torch has counted its collective.
    is_uncounted: bool = False


class TrackedGroup:
    """Owns a group's progress source, and when its counts last moved. Under the observer's lock."""

    def __init__(self, group: Group, now: float) -> None:
        self.group = group
        self.source = ProgressSource()
        #: torch's counter, the calls from Python and DDP's steps, as of the latest look.
        self.counts = (0, 0, 0)
        self.issued_at, self.finished_at = now, 0.0
        self.issue_times = IssueTimes()
        self._finished = group.finished

    @property
    def counter(self) -> int:
        return self.counts[0]

    def update(self, counter: int, now: float) -> None:
        group = self.group
        if (counts := (counter, group.calls, group.steps)) != self.counts:
            self.counts, self.issued_at = counts, now
        if group.finished != self._finished:
            self._finished, self.finished_at = group.finished, now


def timeout_of(group: Group, seconds: float) -> float | None:
    """Of a wait of that age. Only for an old one is torch asked whether it has been changed."""
    timeout = group.timeout_now() if seconds >= QUIET else group.timeout
    return timeout and timeout + group.extension[0]


def wait_in(call: OpenCall, evidence: str, seconds: float, timeout: float | None) -> Wait:
    site, group = call.site, call.group
    return Wait(
        key=f"{group.name}/{site.meeting or site.op}/{call.number or call.index or call.position}",
        group=group.name,
        op=site.op,
        evidence=evidence,
        seconds=seconds,
        timeout=timeout,
        number=call.number,
        detail=site.detail,
        peer=site.peer,
        meeting=site.meeting,
        signature=site.signature,
        span=Count.exactly(call.position) if group.shares_positions and call.position else Count(),
        tag=call.transfer[0],
        ordinal=call.transfer[1],
    )


def needs_of(wait: Wait, group: Group, rank: int) -> list[Need]:
    """What the peers must have issued before a wait of this `rank` can end."""
    if wait.meeting:
        return [Need(channels.of_meeting(wait.meeting), wait.number)]
    if wait.op in POINT_TO_POINT:
        counts = group.transfers
        return counts.needs(rank, wait.op, wait.peer, wait.tag, wait.ordinal) if counts else []
    needs = []
    if wait.span.most and not group.skewed:
        needs.append(Need(channels.COLLECTIVES, wait.span.most))
    if group.compares_calls and wait.number:
        needs.append(Need(channels.CALLS, wait.number))
    elif group.compares_calls and wait.op == DDP_BACKWARD and _is_past_backward(wait, group):
        # A peer that has begun the same pass may have stopped in the middle of it.
        needs.append(Need(channels.BACKWARD_PASSES, group.backward_passes, suffices=False))
    return needs


def needed_in(wait: Wait, group: Group, rank: int) -> list[int]:
    """The members without which a rooted collective cannot end on this `rank`, if that is known."""
    if wait.op != "broadcast" or group.backend != "gloo":
        return []
    root = root_of(wait)
    return [] if root is None else gloo_broadcast.needed_by(rank, root, group.members)


def _is_past_backward(wait: Wait, group: Group) -> bool:
    """Whether the wait is for the latest backward pass. A host may have run several steps ahead."""
    return wait.span.most is None or wait.span.most >= group.backward_start
