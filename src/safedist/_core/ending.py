"""The one door through which a job is ended before its timeout.

Ending early only brings torch's clock forward: each endless wait times out as it would have, and
in the same order. One rank's exit makes a launcher kill all others, so the door opens only when
no rank has anything left to lose.
"""

from __future__ import annotations

from typing import NamedTuple

from .proof import Proof
from .state import Job


class Door(NamedTuple):
    """Whether a proof may end the job now."""

    #: The ranks that are not both quiet and blocked for good. The door is open if there are none.
    awaited: list[int]
    #: Seconds until the first endless wait times out. The clock is brought forward by that much.
    seconds_left: float


def door_for(proof: Proof, job: Job) -> Door | None:
    """None if torch would never end these waits, or not all of them could be ended sooner."""
    endless = [wait for waits in proof.waits.values() for wait in waits]
    limits = [wait.remaining for wait in endless if wait.remaining is not None]
    if not limits or not all(wait.can_be_hurried for wait in endless):
        return None
    blocked = {rank for rank, waits in proof.waits.items() if any(w.is_all_it_does for w in waits)}
    done = {rank for rank, state in job.items() if state.is_gone and state.is_quiet}
    return Door(sorted(job.keys() - blocked - done), max(min(limits), 0.0))
