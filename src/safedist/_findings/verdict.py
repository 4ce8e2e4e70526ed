"""What a diagnosis concludes, and what the ranks should do about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from .._base.ranks import unpack_ranks
from .._core.proof import Claim
from .._core.snapshot import Announcement
from .notice import WaitNotice
from .report import Report


@dataclass
class Verdict:
    """The outcome of one round, in words. It goes through the store to every rank."""

    report: Optional[Report] = None
    #: What every node should print, one for each topic.
    announcements: List[Announcement] = field(default_factory=list)
    #: A long wait, and what puts off the end of a proven hang. Each rank decides when these are
    #: worth a word, by what it has seen before.
    notice: Optional[WaitNotice] = None
    put_off: Optional[Announcement] = None
    #: The waits that seem endless, for the next round to confirm: the ranks in each, by its mark.
    claim: Dict[str, str] = field(default_factory=dict)
    #: A wait has outlasted its timeout, or idleness the stall timeout.
    overdue: bool = False
    #: The waits that are to end as they would at their timeouts: the ranks in each, by its key.
    ending: Dict[str, str] = field(default_factory=dict)
    #: By how many seconds those timeouts are brought forward.
    hurry: float = 0.0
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

    def claimed(self) -> Claim:
        pairs = self.claim.items()
        return frozenset((rank, mark) for mark, ranks in pairs for rank in unpack_ranks(ranks))
