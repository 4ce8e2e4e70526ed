"""Waits that are long, and have not failed yet."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

from ..._base.ranks import name_ranks
from ..._base.timing import SETTLED, notice_after
from ..._core.snapshot import Evidence, Snapshot, Wait
from ..._core.waits.mismatch import TIE_PATIENCE
from ..case import Case, waits_in
from ..finding import CHECK_TRANSPORT, Words, longest_wait
from ..idle.stalls import Stall
from .transport import never_worked


@dataclass(frozen=True)
class LongWait:
    """The waits that have lasted long enough to be announced, and the ranks that hold them up."""

    waits: Mapping[int, Wait]
    late: list[int]
    #: Whether it is the job's first collective, with nobody late: the transport has never worked.
    has_never_worked: bool
    #: The late ranks whose idleness has the waits announced early.
    idle: Sequence[Snapshot] = ()

    @property
    def is_certain(self) -> bool:
        """Whether it is known not to have completed, so that its timeout would end the job."""
        waits = self.waits.values()
        return any(wait.is_more_than_issued for wait in waits)


def find_long_wait(case: Case, stall: Stall | None) -> LongWait | None:
    slow = [wait_set for wait_set in case.graph.wait_sets if _is_slow(wait_set.longest)]
    if not slow and stall is not None and stall.wait_sets:
        late = sorted(case.graph.roots(stall.wait_sets))
        return LongWait(waits_in(stall.wait_sets), late, False, stall.ranks)
    if not slow:
        return None
    late = sorted(case.graph.roots(slow))
    return LongWait(waits_in(slow), late, not late and case.has_never_worked(slow))


def next_timeout(case: Case) -> float | None:
    """Seconds until a wait that was seen expires, or a tie should be looked at again."""
    remaining = [
        max(wait.timeout - wait.seconds, 0.0)
        for wait_set in case.graph.wait_sets
        if wait_set not in case.overdue
        for wait in wait_set.waits.values()
        if wait.timeout is not None and wait.seconds >= SETTLED and wait.evidence != Evidence.BROKEN
    ]
    if case.has_tied_deadlock or any(mismatch.is_tied for mismatch in case.mismatches):
        remaining.append(TIE_PATIENCE / 4)
    return min(remaining, default=None)


def _is_slow(wait: Wait) -> bool:
    return wait.evidence != Evidence.BROKEN and wait.seconds >= notice_after(wait.timeout)


def still_waiting(found: LongWait) -> Words:
    waits, late = found.waits, found.late
    if found.has_never_worked:
        return Words(never_worked(waits), CHECK_TRANSPORT)
    target = f"for {name_ranks(late)}" if late else "in a call that has not completed"
    # A late rank may have an asynchronous call of its own under way.
    waiters = name_ranks(waits.keys() - late or waits, "has", "have")
    return Words(f"{waiters} waited {longest_wait(waits)} {target}", "")
