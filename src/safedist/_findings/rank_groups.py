"""Who was where: ranks in the same situation share one entry."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Collection, Mapping, Sequence, Tuple

from .._base.frames import Frame, frame_line, name_place
from .._base.ranks import name_ranks, unpack_ranks
from .._base.text import shorten
from .._core.snapshot import (
    DDP_BACKWARD,
    DDP_FORWARD,
    DDP_STEP,
    NO_DUMP,
    UNREAD_DUMP,
    WORLD,
    Evidence,
    Phase,
    Presence,
    Snapshot,
    Wait,
)
from .._core.waits.graph import Graph
from .obstacles.holdups import name_activity

MOST_GROUPS = 6
_MOST_STATES = 32

_Situation = Tuple[str, Tuple[Frame, ...], str]  # what it does, where, and with which error


@dataclass
class RankGroup:
    """Ranks that do the same thing at the same lines. No process group is meant."""

    ranks: list[Snapshot]
    leads: bool
    doing: str
    frames: tuple[Frame, ...]
    error: str
    #: Whether to list its other threads. Any thread of a late rank may be the one that is missed.
    shows_threads: bool


def group_ranks(graph: Graph, first: Collection[int], waiters: bool = False) -> list[RankGroup]:
    """Group the ranks, with the `first` ones in front. If `waiters`, those show their waits."""
    leading = set(first)
    alike: dict[tuple[bool, _Situation], list[Snapshot]] = defaultdict(list)
    for rank, snapshot in sorted(graph.ranks.items()):
        leads, wait = rank in leading, graph.wait_of(rank)
        if waiters and wait is None:
            # A verdict can come before a rank is seen to stand still in backward.
            wait = next((w for w in snapshot.waits if w.op == DDP_BACKWARD), None)
        alike[leads, _situation(snapshot, wait, leads and not waiters)].append(snapshot)
    groups = [
        RankGroup(ranks, leads, *situation, leads and not waiters)
        for (leads, situation), ranks in alike.items()
    ]
    return sorted(groups, key=lambda s: (not s.leads, not graph.wait_of(s.ranks[0].rank)))


def describe(groups: Sequence[RankGroup], most: int = MOST_GROUPS) -> list[str]:
    """The lines of a report that say who was where."""
    lines = []
    for group in groups[:most]:
        lines.append(heading(group) + (f", {group.doing}" if group.doing else ""))
        lines += [f"    {frame_line(frame)}" for frame in group.frames]
        lines += [f"    {group.error}"] if group.error else []
        first = group.ranks[0]
        for name, frame in first.side_frames.items() if group.shows_threads else ():
            if frame in group.frames:
                continue
            lines.append(
                f"    on thread {shorten(name, 40)} of rank {first.rank}: {frame_line(frame)}"
            )
    rest = [snapshot.rank for group in groups[most:] for snapshot in group.ranks]
    if rest:
        lines.append(f"{name_ranks(rest, 'is', 'are')} in other places, not shown here")
    return lines


def states_for_report(ranks: Mapping[int, Snapshot], first: Sequence[int]) -> list[dict[str, Any]]:
    """The states that a report keeps, `first` before the rest. Few, as it goes to every node."""
    chosen = list(dict.fromkeys([*first, *sorted(ranks)]))[:_MOST_STATES]
    return [ranks[rank].to_dict() for rank in sorted(chosen)]


def heading(group: RankGroup) -> str:
    ranks, first = group.ranks, group.ranks[0]
    text = name_ranks([snapshot.rank for snapshot in ranks])
    if group.leads and len(ranks) == 1 and first.pid:
        text += f" ({first.host}, pid {first.pid})"
    low, high = min(s.step for s in ranks), max(s.step for s in ranks)
    if high:
        text += f", step {high}" if low == high else f", steps {low}-{high}"
    return text


def _situation(snapshot: Snapshot, wait: Wait | None, leads: bool) -> _Situation:
    error = snapshot.error
    frames = (wait and wait.frames) or (error and error.frames) or snapshot.frames
    if error and not error.echo:
        doing, frames = "raised an exception", error.frames
    elif wait and not leads:
        doing = name_wait(snapshot, wait)
        doing += f", then {_state(snapshot)}" if snapshot.presence == Presence.DEAD else ""
    elif (
        wait
        and wait.evidence == Evidence.BLOCKED
        and not wait.in_background
        and snapshot.side_frames
    ):
        # The trainer only waits, so it is another thread that is missed.
        name, frame = next(iter(snapshot.side_frames.items()))
        doing, frames = f"on thread {shorten(name, 40)}", [frame]
    else:
        doing, frames = _state(snapshot), (error and error.frames) or snapshot.frames
    last = next((call for call in reversed(snapshot.calls) if call.site), None)
    died = leads and snapshot.presence == Presence.DEAD
    if (died or not frames) and last and last.site and snapshot.presence != Presence.UNSEEN:
        what = "DDP's forward" if last.op == DDP_STEP else last.op
        what += f" #{last.number}" if last.number and last.op != DDP_STEP else ""
        when = "last seen at" if last is snapshot.calls[-1] else "earlier seen at"
        doing = f"{doing}, {when} {what}".lstrip(", ")
        doing += f" ({name_place(last.site)})" if frames else ""
        frames = frames or [last.site]
    # Each victim words the same echo differently, so theirs is shown only by its kind.
    headline = "" if error is None or error.echo else shorten(" ".join(error.headline.split()), 300)
    if error and error.echo:
        doing += {"closed": " (connection closed)", "timeout": " (torch timed out)"}.get(
            error.echo, " (backend error)"
        )
    return doing.strip(), tuple(frames[: 3 if leads else 2]), headline


def _state(snapshot: Snapshot) -> str:
    if snapshot.presence == Presence.UNSEEN:
        return "not seen from this node"
    if snapshot.phase == Phase.EXITED:
        return f"exited with code {snapshot.exit_code}" if snapshot.exit_code else "finished"
    if snapshot.phase == Phase.LEAVING:
        return "in destroy_process_group"
    if snapshot.phase == Phase.LEFT:
        return "destroyed the process group"
    if snapshot.presence == Presence.DEAD:
        return f"ended by {snapshot.signal}" if snapshot.signal else "process gone"
    is_silent = snapshot.presence == Presence.SILENT and snapshot.activity not in (
        NO_DUMP,
        UNREAD_DUMP,
    )
    return "no answer" if is_silent else name_activity(snapshot)


def name_wait(snapshot: Snapshot, wait: Wait) -> str:
    # A buffer broadcast is recorded and has a number. DDP's forward also rebuilds its buckets.
    op = "DDP's forward" if wait.op == DDP_FORWARD and not wait.number else wait.op
    text = f"{'issued' if wait.evidence == Evidence.ISSUED else 'in'} {op}"
    if wait.peer is not None and wait.meeting:
        text += f", after rank {wait.peer}"
    elif wait.peer is not None:
        text += f" {'to' if wait.op == 'send' else 'from'} rank {wait.peer}"
    elif wait.number and not wait.meeting:
        text += f" #{wait.number}"
    if wait.detail and not wait.meeting:
        text += f" {wait.detail}"
    if wait.group != WORLD:
        members = unpack_ranks(snapshot.positions[wait.group].members)
        text += f" on {wait.group.rpartition('-')[0] or wait.group} ({name_ranks(members)})"
    return text
