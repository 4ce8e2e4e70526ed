"""From one snapshot for each rank to what is wrong with the job, as data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from .._state.snapshot import Snapshot
from .case import Case, first_finding
from .case import LostStore as LostStore
from .departures import departure, termination
from .disputes import likely_dispute, proven_dispute
from .ending import Ending, decide_ending
from .findings import Finding
from .graph import Graph
from .hangs import backend_error, stall_timeout, timeout
from .long_waits import LongWait, find_long_wait, next_timeout
from .stalls import Stall, stall_to_announce
from .unreachable import name_unreachable

#: The first rule that finds something decides, so causes come before their echoes.
_RULES = (departure, proven_dispute, termination, timeout, backend_error, stall_timeout)


@dataclass(frozen=True)
class Diagnosis:
    """Either a finding and its ending, or what is worth saying of a job that may go on."""

    graph: Graph
    #: Seconds until the job should be judged again, if it should.
    recheck: float | None
    finding: Finding | None = None
    ending: Ending | None = None
    #: A mismatch or a deadlock that is likely but not proven.
    suspicion: Finding | None = None
    long_wait: LongWait | None = None
    #: Every rank is idle.
    stall: Stall | None = None


def diagnose(snapshots: Sequence[Snapshot], lost_store: LostStore | None = None) -> Diagnosis:
    return diagnose_case(Case(snapshots, lost_store))


def diagnose_case(case: Case) -> Diagnosis:
    finding, recheck = name_unreachable(first_finding(_RULES, case), case), next_timeout(case)
    if finding is None:
        stall = stall_to_announce(case.graph)
        return Diagnosis(
            case.graph,
            recheck,
            suspicion=likely_dispute(case),
            long_wait=find_long_wait(case, stall),
            stall=stall if stall and not stall.wait_sets else None,
        )
    ending = decide_ending(case)
    if ending.recheck is not None:
        recheck = min(recheck or ending.recheck, ending.recheck)
    return Diagnosis(case.graph, recheck, finding, ending)
