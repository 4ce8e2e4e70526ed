"""The wait for one call: its timeout, and what its peers must have issued before it can end."""

from __future__ import annotations

from dataclasses import dataclass

from ..._base.frames import Frame
from ..._core import channels
from ..._core.snapshot import (
    DDP_BACKWARD,
    POINT_TO_POINT,
    Evidence,
    Wait,
)
from ..._core.state import Count, Need
from ..._core.waits.demands import root_of
from ..._system.torch_text import gloo_broadcast
from ..calls.groups import Group, OpenCall

#: Stacks are sampled only after this long without progress, so a busy rank is never disturbed.
QUIET = 0.4


@dataclass
class ObservedWait:
    """A wait, with what is needed to find its lines later."""

    wait: Wait
    thread: int
    issued_from: Frame | None
    #: Whether the wait blocks before torch has counted its collective.
    is_uncounted: bool = False


def timeout_of(group: Group, seconds: float) -> float | None:
    """The group's timeout for a wait of that age. Only for an old wait is torch asked again."""
    timeout = group.timeout_now() if seconds >= QUIET else group.timeout
    return timeout and timeout + group.extension[0]


def wait_in(call: OpenCall, evidence: Evidence, seconds: float, timeout: float | None) -> Wait:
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
    elif group.compares_calls and wait.op == DDP_BACKWARD and _is_for_latest_backward(wait, group):
        # A peer that has begun the same pass may have stopped in the middle of it.
        needs.append(Need(channels.BACKWARD_PASSES, group.backward_passes, suffices=False))
    return needs


def needed_in(wait: Wait, group: Group, rank: int) -> list[int]:
    """The members without which a rooted collective cannot end on this `rank`, if that is known."""
    if wait.op != "broadcast" or group.backend != "gloo":
        return []
    root = root_of(wait)
    return [] if root is None else gloo_broadcast.needed_by(rank, root, group.members)


def _is_for_latest_backward(wait: Wait, group: Group) -> bool:
    """Whether the wait is for the latest backward pass. A host may have run several steps ahead."""
    return wait.span.most is None or wait.span.most >= group.backward_start
