"""The words for ranks that are idle."""

from __future__ import annotations

from typing import Collection, Sequence

from .._diagnose import findings
from .._diagnose.findings import numbers
from .._diagnose.graph import Graph
from .._diagnose.stalls import Stall
from .._durations import format_duration
from .._frames import name_place
from .._ranks import name_ranks
from .._state.announcement import Announcement
from .._state.snapshot import Snapshot
from .._timing import SETTLED
from .rank_groups import describe, group_ranks
from .wording import Words, advice_on_stuck
from .wording_mistakes import advice_on
from .wording_obstacles import advice_on_holdup

_IF_MEANT = "If such a pause is meant, raise stall_timeout or SAFEDIST_STALL_TIMEOUT."


def idle_too_long(found: findings.IdleTooLong) -> Words:
    waiters = found.waits.keys() - found.culprits
    summary = f"{_idle_for(found.ranks)} while {name_ranks(waiters)} waited {_limit(found.ranks)}"
    return Words(summary, advice_on_stuck(found, _IF_MEANT))


def no_progress(found: findings.NoProgress) -> Words:
    summary = f"{_all_idle(found.ranks, found.world_size)} {_limit(found.ranks)}"
    known = f"{advice_on(found.loader)} {advice_on_holdup(found.holdup) if found.holdup else ''}"
    advice = known.strip() or "Find out what the lines above are waiting for."
    return Words(summary, f"{advice} {_IF_MEANT}")


def waited_for(ranks: Sequence[Snapshot], waiters: Collection[int]) -> str:
    """The summary of the notice on a wait for idle ranks."""
    them = "it" if len(ranks) == 1 else "them"
    return f"{_idle_for(ranks)}, and {name_ranks(waiters, 'waits', 'wait')} for {them}"


def whole_job(stall: Stall, graph: Graph) -> Announcement:
    limit = stall.ranks[0].stall_timeout
    outlook = "without a stall timeout, nothing ends that"
    if limit is not None:
        outlook = (
            f"that is a failure in {format_duration(limit - stall.seconds)} {_limit(stall.ranks)}"
        )
    lines = [f"{_all_idle(stall.ranks, len(graph.ranks))}; {outlook}"]
    lines += [f"  {line}" for line in describe(group_ranks(graph, numbers(stall.ranks)))]
    places = sorted({name_place(s.frames[0]) for s in stall.ranks if s.frames})
    fields = {"seconds": stall.seconds}
    return Announcement(f"stall {places[:8]}", "stall", "\n".join(lines), fields)


def idle_ranks(ranks: Sequence[Snapshot]) -> str:
    """Empty if none is."""
    idle = [snapshot for snapshot in ranks if snapshot.idle >= SETTLED]
    if not idle:
        return ""
    shortest, longest = (format_duration(pick(s.idle for s in idle)) for pick in (min, max))
    return _idle_for(idle) + ("." if shortest == longest else f" to {longest}.")


def _idle_for(ranks: Sequence[Snapshot]) -> str:
    seconds = format_duration(min(snapshot.idle for snapshot in ranks))
    return f"{name_ranks(numbers(ranks), 'has', 'have')} been idle for {seconds}"


def _all_idle(ranks: Sequence[Snapshot], world_size: int) -> str:
    who = "every rank" if len(ranks) == world_size else "every rank that is left"
    seconds = format_duration(min(snapshot.idle for snapshot in ranks))
    return f"{who} has been idle for {seconds}, and none is seen to wait for another"


def _limit(ranks: Sequence[Snapshot]) -> str:
    return f"(stall timeout {format_duration(max(s.stall_timeout or 0.0 for s in ranks))})"
