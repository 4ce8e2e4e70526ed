"""What a diagnosis concludes, and what the ranks should do about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from .._base.ranks import unpack_ranks
from .._core.proof import Claim
from .._core.snapshot import Announcement
from .report import Report


@dataclass
class WaitNotice:
    """A wait that is long, and not yet a failure."""

    summary: str
    evidence: List[str]
    seconds: float
    timeout: Optional[float]
    #: The script's file and line, which are the same for each wait there, epoch after epoch.
    place: str
    group: str
    #: Tells this wait from others at the same place.
    position: str
    #: Whether it is known not to have completed, so that its timeout would end the job.
    certain: bool
    #: The ranks that wait or are waited for.
    involved: str
    #: What to try, if the wait shows that the transport has never worked.
    advice: str = ""
    #: If the late ranks are idle and have a stall timeout: that timeout, and the time until it.
    stall_timeout: Optional[float] = None
    stall_left: float = 0.0


@dataclass
class Verdict:
    """The outcome of one round, in words. It goes through the store to every rank."""

    report: Optional[Report] = None
    notice: Optional[WaitNotice] = None
    #: A mismatch or a deadlock that is likely but not proven. It is shown, and ends nothing.
    suspicion: Optional[Report] = None
    #: The lines that the suspicion shows, which tell it from another.
    suspected_places: List[str] = field(default_factory=list)
    #: The waits that seem endless, for the next round to confirm: the ranks in each, by its mark.
    claim: Dict[str, str] = field(default_factory=dict)
    #: A wait has outlasted its timeout, or idleness the stall timeout.
    overdue: bool = False
    #: The waits that are to end as they would at their timeouts: the ranks in each, by its key.
    ending: Dict[str, str] = field(default_factory=dict)
    #: By how many seconds those timeouts are brought forward.
    hurry: float = 0.0
    #: What puts off the end of a proven hang.
    put_off: Optional[Announcement] = None
    #: Seconds until the next timeout of a wait that was seen.
    recheck: Optional[float] = None
    #: The ranks that have gone and those that have answered, packed.
    gone: str = ""
    answered: str = ""
    has_failed_rank: bool = False
    #: Whether every rank that has met an error is through with it, so that the rest may be ended.
    have_waiters_gone: bool = False
    #: Whether a rank has been idle for long enough to be named, once others wait for it.
    has_idle_rank: bool = False
    #: What every node should print, by the group that it is about.
    warnings: Dict[str, str] = field(default_factory=dict)
    announcements: List[Announcement] = field(default_factory=list)

    def claimed(self) -> Claim:
        pairs = self.claim.items()
        return frozenset((rank, mark) for mark, ranks in pairs for rank in unpack_ranks(ranks))
