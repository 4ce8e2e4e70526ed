"""Tracebacks, and what the C++ runtime prints as it ends a process."""

from dataclasses import replace

from ...._findings.causes import CODE, OUTSIDE, UNKNOWN
from ...._findings.machine.known_errors import EITHER
from ..rule import CAUSE, CERTAIN, LIKELY, POSSIBLE, RUN, SYMPTOM, Rule

#: `../match.py` reads the exception, and chooses between this rule and the next three.
EXCEPTION = Rule(
    "exception",
    CAUSE,
    ("traceback (most recent call last)",),
    "the script raised {quote}",
    "Fix that exception. Connection errors and timeouts on other ranks follow from it.",
    confidence=CERTAIN,
    cause=CODE,
)
#: An error of a device, a disk or the network, which no rule knows.
UNCLEAR_EXCEPTION = replace(
    EXCEPTION, summary="a rank raised {quote}", advice=EITHER, confidence=LIKELY, cause=UNKNOWN
)
INTERRUPTED = replace(
    EXCEPTION,
    role=SYMPTOM,
    summary="the job was ended by {quote}, as by Ctrl-C",
    advice=f"If it was hanging, the ranks whose tracebacks end in torch only waited. {RUN}",
    cause=OUTSIDE,
    is_vague=True,
)
LAUNCHERS_EXCEPTION = Rule(
    "launcher-failed",
    SYMPTOM,
    (),
    "the launcher, and not the script, raised {quote}",
    "Check the launcher's arguments, and read the logs of the other nodes.",
    is_launchers=True,
)

RULES = (
    EXCEPTION,
    Rule(
        "native-exception",
        SYMPTOM,
        ("terminate called after throwing", "terminated with exception"),
        "an exception in C++ ended a process: {quote}",
        f"It came from a thread of torch's, so there is no Python traceback. {EITHER}",
        quote_after=r"terminate called after throwing[\s\S]{0,300}?what\(\): +"
        r"|terminated with exception: ",
    ),
    Rule(
        "abort-at-exit",
        SYMPTOM,
        ("called without an active exception",),
        "native code aborted a process, which usually happens at exit",
        "If the script had finished, its results are whole. End it with destroy_process_group(), "
        "so that no thread of torch's runs while Python shuts down.",
        confidence=POSSIBLE,
    ),
)
