"""From one snapshot for each rank to what is wrong with the job, as data.

To add a verdict, write a `Finding` with `find` and `words` in its topic's folder, and list its
rule: in `RULES` below, or in `hangs/rules.py` for a wait that has timed out.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

from .._core.proof import Claim
from .._core.snapshot import Snapshot
from .._core.waits.graph import Graph
from .case import Case, LostStore, first_finding
from .departures.crashed import Crashed
from .departures.died import DeviceFailed, Died
from .departures.exited import Exited
from .departures.gave_up import unless_only_waiting
from .departures.stopped import Stopped, StoppedOrExitTimedOut
from .ending import EndingPlan, decide_ending, have_waiters_gone
from .finding import Finding
from .hangs.long_waits import LongWait, find_long_wait, next_timeout
from .hangs.rules import find_backend_error, find_stall_timeout, find_timeout
from .idle.stalls import Stall, stall_to_announce
from .machine.unreachable import name_unreachable
from .parting.deadlocks import Deadlocked
from .parting.mismatches import Mismatched

#: Each takes a `Case`. The first that finds something decides, so causes come before their echoes.
RULES = (
    Crashed.find,
    Died.find,
    DeviceFailed.find,
    Exited.find,
    Mismatched.find,
    Deadlocked.find,
    StoppedOrExitTimedOut.find,
    Stopped.find,
    find_timeout,
    find_backend_error,
    find_stall_timeout,
)
#: What is likely but not proven. It is shown, and ends nothing.
SUSPICION_RULES = (
    Mismatched.find_likely,
    Deadlocked.find_likely,
)


@dataclass(frozen=True)
class Diagnosis:
    """Either a finding and its ending, or what is worth saying of a job that may go on."""

    graph: Graph
    #: Seconds until the job should be judged again, if it should.
    recheck: float | None
    #: The waits that seem endless at this look, for the next one to confirm.
    claim: Claim
    have_waiters_gone: bool
    finding: Finding | None = None
    ending: EndingPlan | None = None
    #: A mismatch or a deadlock that is likely but not proven.
    suspicion: Finding | None = None
    long_wait: LongWait | None = None
    #: Set if every rank is idle.
    stall: Stall | None = None


def diagnose(
    snapshots: Sequence[Snapshot], lost_store: LostStore | None = None, earlier: Claim | None = None
) -> Diagnosis:
    """Apply the rules. `earlier` is what the last look claimed, or None for final states."""
    return diagnose_case(Case(snapshots, lost_store, earlier))


def diagnose_case(case: Case) -> Diagnosis:
    finding = unless_only_waiting(first_finding(RULES, case), case)
    finding, recheck = name_unreachable(finding, case), next_timeout(case)
    look = Diagnosis(case.graph, recheck, case.claim, have_waiters_gone(case))
    if finding is not None and (case.proof or not case.needs_proof):
        ending = decide_ending(case)
        rechecks = [seconds for seconds in (recheck, ending.recheck) if seconds is not None]
        return replace(look, recheck=min(rechecks, default=None), finding=finding, ending=ending)
    if finding is not None and case.claim:
        return replace(look, recheck=0.0)
    stall = stall_to_announce(case.graph)
    return replace(
        look,
        suspicion=first_finding(SUSPICION_RULES, case),
        long_wait=find_long_wait(case, stall),
        stall=stall if stall and not stall.wait_sets else None,
    )
