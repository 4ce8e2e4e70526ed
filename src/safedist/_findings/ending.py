"""Which waits of a failed job are ended, what puts that off, and when the rest may follow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Mapping, Sequence

from .._base.durations import format_duration
from .._base.frames import name_place
from .._base.timing import QUIET_FOR
from .._core.ending import door_for
from .._core.snapshot import Announcement, Evidence, Phase, Presence, Snapshot, Wait
from .._core.waits.graph import WaitSet
from .._core.waits.states import is_at_rest, is_over
from .case import Case

#: How often a proven hang is judged anew: while its ranks are measured, and while one is at work.
_SOON, _LATER = 0.4, 2.0
#: The longest time from a timeout on NCCL to torch's abort, with the margin for its watchdog.
_UNTIL_TORCH_ABORTS = 65.0
#: A script that merely runs on may be an endless loop, so it gets at most this share of the timeout
#: on top. From a timeout of ten minutes, that is all of torch's time.
_SHARE_FOR_RUNNING_ON = 1 / 9

RAISING = "ending the hang: each call that waits now raises the error that torch has for a timeout"
_MOST_NAMED = 3


@dataclass(frozen=True)
class EndingPlan:
    """What the ranks of a failed job should do."""

    #: A wait has outlasted its timeout, or idleness the stall timeout.
    is_overdue: bool
    #: The waits that are to end as they would at their timeouts, by rank.
    waits: Mapping[int, Sequence[Wait]] = field(default_factory=dict)
    #: By how many seconds those timeouts are brought forward.
    hurry: float = 0.0
    #: The ranks that put off the end of a hang, and the seconds until its timeout.
    awaited: Sequence[Snapshot] = ()
    seconds_left: float = 0.0
    #: Seconds until the ending should be decided anew.
    recheck: float | None = None
    #: A wait has outlasted its timeout, and `awaited` may yet save something before torch aborts.
    is_last_minute: bool = False


def decide_ending(case: Case) -> EndingPlan:
    if case.stall is not None:
        waits = _unfinished(case, case.stall.wait_sets)
        left = (w.timeout - w.seconds for own in waits.values() for w in own if w.timeout)
        return EndingPlan(True, waits, hurry=max(min(left, default=0.0), 0.0))
    waits = _unfinished(case, case.overdue)
    if expired := [wait for own in waits.values() for wait in own if wait.has_expired]:
        if saving := _saving_before_abort(case, expired):
            return EndingPlan(False, awaited=saving, recheck=_SOON, is_last_minute=True)
        # A frozen rank cannot end its own wait, so the others must not wait for that.
        return EndingPlan(
            True, {r: own for r, own in waits.items() if case.ranks[r].presence == Presence.LIVE}
        )
    return _early_ending(case)


def _saving_before_abort(case: Case, expired: Sequence[Wait]) -> list[Snapshot]:
    """The ranks that may save something in the time that torch lets pass after NCCL's timeout."""
    late, timeout = max((wait.seconds - (wait.timeout or 0), wait.timeout or 0) for wait in expired)
    left = _UNTIL_TORCH_ABORTS - late
    if left <= 0 or not all(wait.runs_on_device for wait in expired):
        return []

    may_run_on = late < timeout * _SHARE_FOR_RUNNING_ON

    def may_save(snapshot: Snapshot) -> bool:
        if snapshot.presence == Presence.SILENT:
            # A teardown holds the GIL too, and the script then goes on.
            return snapshot.moves_data or snapshot.has_left or may_run_on
        if snapshot.at_work or snapshot.moves_data or snapshot.is_unmeasured:
            return True
        if snapshot.sleep_left:
            return snapshot.sleep_left - QUIET_FOR < left
        return snapshot.runs_on and may_run_on

    seen = (s for s in case.ranks.values() if s.presence != Presence.UNSEEN and not is_over(s))
    return list(filter(may_save, seen))


def have_waiters_gone(case: Case) -> bool:
    """Whether no rank is left that has met an error, or is about to, and may still be saving."""
    waiting = _unfinished(case, case.overdue).keys()
    return not any(
        (snapshot.rank in waiting or snapshot.error or snapshot.has_failed)
        and not case.states[snapshot.rank].is_quiet
        for snapshot in case.ranks.values()
        if snapshot.presence == Presence.LIVE
    )


def _early_ending(case: Case) -> EndingPlan:
    proof = case.proof
    door = proof and door_for(proof, case.states)
    if proof is None or door is None:
        return EndingPlan(False, recheck=_SOON if case.claim and proof is None else None)
    awaited = [case.ranks[rank] for rank in door.awaited]
    if any(map(_has_set_off_launcher, case.ranks.values())):
        awaited = [snapshot for snapshot in awaited if snapshot.presence == Presence.LIVE]
    if awaited:
        # The others have come to rest, or are not measured yet, and may soon be quiet.
        busy = [
            s
            for s in awaited
            if s.at_work or s.runs_on or s.presence != Presence.LIVE or s.rank not in proof.waits
        ]
        recheck = _LATER if busy else _SOON
        return EndingPlan(False, awaited=busy, seconds_left=door.seconds_left, recheck=recheck)
    keys = {(rank, wait.key) for rank, own in proof.waits.items() for wait in own}
    waits = {r: [w for w in case.ranks[r].waits if (r, w.key) in keys] for r in proof.waits}
    return EndingPlan(False, waits, door.seconds_left, recheck=_LATER)


def _has_set_off_launcher(snapshot: Snapshot) -> bool:
    """Whether the launcher will stop all ranks anyway, so that awaiting one saves nothing."""
    is_aborting = any(
        wait.evidence == Evidence.BROKEN and wait.runs_on_device for wait in snapshot.waits
    )
    has_died = snapshot.presence == Presence.DEAD and snapshot.phase == Phase.RUNNING
    return is_aborting or has_died or (snapshot.has_failed and is_over(snapshot))


def _unfinished(case: Case, wait_sets: Iterable[WaitSet]) -> dict[int, list[Wait]]:
    """The waits that are known not to have completed, by rank. Only those may end the job."""
    found: dict[int, list[Wait]] = {}
    for wait_set in wait_sets:
        for rank, wait in wait_set.waits.items():
            if case.ranks[rank].can_wait and case.graph.is_unfinished(wait, wait_set):
                found.setdefault(rank, []).append(wait)
    return found


def put_off(awaited: Sequence[Snapshot], seconds_left: float) -> Announcement:
    """The notice that says for which ranks the end of a proven hang waits, and until when."""
    named = [_what_of(snapshot) for snapshot in awaited[:_MOST_NAMED]]
    more = len(awaited) - len(named)
    what = "; ".join(named) + (f"; and {more} more" if more else "")
    until = (
        f"once that is over, or after the timeout, which is in {format_duration(seconds_left)}"
        if seconds_left
        else "once that is over, and at the latest when torch aborts it"
    )
    text = f"the job is not ended yet, since that could cut work short: {what}. It ends {until}"
    topic = ", ".join(str(snapshot.rank) for snapshot in awaited[:_MOST_NAMED])
    return Announcement(topic=f"put off by {topic}", kind="no-abort", text=text)


def _what_of(snapshot: Snapshot) -> str:
    if snapshot.presence != Presence.LIVE:
        return f"rank {snapshot.rank} does not answer"
    if snapshot.at_work:
        return f"on rank {snapshot.rank}, {snapshot.at_work} is still at work"
    line = f" at {name_place(snapshot.frames[0])}" if snapshot.frames else ""
    # A single reading can find a thread that runs on at rest, as it waits for the GIL.
    is_waiting = is_at_rest(snapshot) and not snapshot.has_left
    doing = "waits for a rank that may yet come" if is_waiting else "may still go on"
    doing = "is still ending after its exception" if snapshot.has_failed else doing
    return f"rank {snapshot.rank} {doing}{line}"
