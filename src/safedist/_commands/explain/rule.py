"""A message that logs have, what it means, and the advice that several share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Mapping

from ..._findings.causes import UNKNOWN
from ..._findings.machine.known_errors import DOCTOR

#: The failure began here.
CAUSE = "cause"
#: The first sign of a fault that itself logged nothing, such as a timeout.
SYMPTOM = "symptom"
#: It follows from a failure elsewhere.
ECHO = "echo"
#: No failure by itself, but worth knowing beside one.
HINT = "hint"
#: It looks like a failure, and is none.
NOISE = "noise"
#: It is never shown, and says on which host a rank ran.
FACT = "fact"
FAILURES = (CAUSE, SYMPTOM, ECHO)

CERTAIN, LIKELY, POSSIBLE = "certain", "likely", "possible"

RUN = "Start it with `safedist run` in place of torchrun, which names the rank and the line."
SAME_CALLS = (
    "Every rank must issue the same collectives. Look for uneven batch counts, an early stop, a "
    f"skipped step, or validation or saving on one rank. {RUN}"
)
FIRST_CALL = (
    "Either a rank never arrived, or the transport never worked: peer-to-peer broken by the IOMMU "
    f"or ACS, a wrong interface, or a firewall. Try NCCL_P2P_DISABLE=1. {DOCTOR}"
)
ONLY_WAITED = (
    "The ranks that timed out only waited. The one at fault is slow, stuck or on another path, and "
    f"has usually logged nothing. {RUN}"
)
MORE_MEMORY = "Ask for more memory, or use fewer DataLoader workers."


@dataclass(frozen=True)
class Rule:
    """One known message: how to find it in a log, and what it means."""

    name: str
    role: str
    #: Pieces of the message, in lower case; a log must have one of them. They hold no number,
    #: which terminals colour. One of under 15 characters costs a pass of its own over the log.
    anchors: tuple[str, ...]
    summary: str
    advice: str = ""
    #: Must match at the anchor too, ignoring case, with each run of white space as one space.
    #: Its named groups fill in the two texts. `host`, `local` (a local rank) and `suspects` (the
    #: ranks that the message blames) are also understood.
    pattern: str = ""
    confidence: str = LIKELY
    #: Whose fault it is, as in a report.
    cause: str = UNKNOWN
    #: What a pattern cannot say, as a test of its groups.
    holds: Callable[[Mapping[str, str]], bool] | None = None
    #: A pattern, from the anchor on, after which a program's own words follow. They fill in
    #: `quote`. Such a rule steps back if another one knows those words.
    quote_after: str = ""
    #: Whether a launcher or a scheduler says it, and so also does after any other failure.
    is_launchers: bool = False
    #: Whether it says so little that any other message of a rank's is a better answer.
    is_vague: bool = False
    #: What it means if it keeps coming until the log ends.
    when_repeated: Rule | None = None
