"""What safedist tells the script and the webhook of a job that goes on."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Notice:
    """Something that is not a failure yet. `str(notice)` is what the console shows."""

    #: "long-wait", "suspicion", "completed-mismatch", "shortage", "stall", "straggler" or
    #: "slowdown".
    kind: str
    summary: str
    #: The lines below the summary.
    details: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([self.summary, *self.details])
