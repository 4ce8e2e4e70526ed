"""A notice that one rank has worded, and that a round carries to every node."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict


@dataclass
class Announcement:
    """Its `kind` and `text` become a `Notice`."""

    #: Each is printed once.
    topic: str
    kind: str
    text: str
    #: For the log as JSON.
    fields: Dict[str, Any] = field(default_factory=dict)
    #: The ranks whose machines the round looks at, to add what slows them down.
    slow_ranks: str = ""
