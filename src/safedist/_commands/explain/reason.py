"""Choosing the cause among all that the logs say. Pure."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

from .findings import LogFinding, LogMatch, group, place
from .rule import CAUSE, CERTAIN, ECHO, FAILURES, LIKELY, POSSIBLE, SYMPTOM
from .rules import nccl
from .rules.python import EXCEPTION
from .scan import ScannedLog
from .timeouts import compare_timeouts


@dataclass
class Explanation:
    """All that the logs say, sorted into the cause and the rest."""

    cause: LogFinding | None = None
    confidence: str = ""
    #: Why it is not more sure.
    doubt: str = ""
    echoes: list[LogFinding] = field(default_factory=list)
    remarks: list[LogFinding] = field(default_factory=list)


def explain(logs: Sequence[ScannedLog]) -> Explanation:
    matches = [seen for log in logs for seen in place(log)]
    failures = [seen for seen in matches if seen.role in FAILURES]
    remarks = [seen for seen in matches if seen.role not in FAILURES]
    if not failures:
        return Explanation(remarks=group(remarks))
    first = _earliest(failures)
    same = [seen for seen in failures if seen is not first and _is_same(seen, first)]
    cause = compare_timeouts(first, failures) or _warning_before(first, remarks)
    cause = cause or group([first, *same])[0]
    cited = set(map(id, cause.matches))
    rest = [seen for seen in failures if id(seen) not in cited and not seen.was_survived]
    confidence, doubt = _confidence(cause, rest, len(logs))
    remarks = [seen for seen in remarks if id(seen) not in cited]
    return Explanation(cause, confidence, doubt, group(rest), group(remarks))


def _earliest(failures: list[LogMatch]) -> LogMatch:
    """Of the first attempt that has more than echoes, the strongest; of those, the first."""
    best = min(map(_weight, failures))
    firsts: dict[str, LogMatch] = {}
    for seen in failures:
        if _weight(seen) == best:
            firsts.setdefault(seen.log, seen)
    if all(seen.match.time for seen in firsts.values()):
        return min(firsts.values(), key=lambda seen: seen.match.time)
    return next(iter(firsts.values()))


def _weight(seen: LogMatch) -> tuple[int, ...]:
    """A key to sort failures by: the least is the best answer."""
    rule = seen.rule
    return (
        rule.is_launchers and seen.role == ECHO,
        rule.is_vague and seen.role == ECHO,
        seen.role == ECHO,
        seen.was_survived,
        seen.attempt,
        seen.role != CAUSE,
        rule.is_vague,
        "suspects" not in seen.match.fields,
        seen.role == CAUSE and rule.confidence == POSSIBLE,
    )


def _is_same(one: LogMatch, other: LogMatch) -> bool:
    same_fate = (one.attempt, one.was_survived) == (other.attempt, other.was_survived)
    return same_fate and one.message == other.message


def _warning_before(first: LogMatch, remarks: Sequence[LogMatch]) -> LogFinding | None:
    """NCCL's latest warning, if NCCL has then failed without saying why."""
    if not (first.rule.is_vague and first.rule in nccl.RULES):
        return None
    warnings = [seen for seen in remarks if seen.rule is nccl.WARNING and seen.log == first.log]
    earlier = [seen for seen in warnings if seen.hit.offset < first.hit.offset]
    if not earlier:
        return None
    return LogFinding(nccl.LAST_ERROR, [earlier[-1], first], earlier[-1].match.fields)


def _confidence(cause: LogFinding, rest: Sequence[LogMatch], logs: int) -> tuple[str, str]:
    """How sure the cause is, and why it is not more sure."""
    rule, first = cause.rule, cause.matches[0]
    more = " Give the logs of all nodes, if there are more." if logs == 1 else ""
    if rule.is_vague:
        return POSSIBLE, f"Nothing here says why.{more}"
    if rule.quote_after:
        return rule.confidence, more.strip()
    if rule.role == ECHO:
        doubt = "These lines are only echoes of another failure, which is not logged here."
        return POSSIBLE, doubt + more
    if first.was_survived:
        return POSSIBLE, "The job went on for a while after this, but nothing else explains it."
    if rule.role == SYMPTOM:
        return rule.confidence, f"This is the first sign, and nothing shows what led to it.{more}"
    if rule.confidence != CERTAIN:
        return rule.confidence, ""
    if SYMPTOM in first.comes_after or (rule.is_launchers and first.comes_after):
        return LIKELY, "Another failure comes before it in the log, and may have led to it."
    if any(_is_rival(seen, first) for seen in rest):
        return LIKELY, "Another rank failed in a way of its own, and may have been first."
    is_traced = first.match.place and first.match.was_survived is False
    return LIKELY if rule is EXCEPTION and not is_traced else CERTAIN, ""


def _is_rival(other: LogMatch, first: LogMatch) -> bool:
    """Whether `other` may have come first.

    Nothing orders two causes in different logs, or a rank's death and the launcher's notice.
    """
    if other.role != CAUSE or other.attempt != first.attempt or other.message == first.message:
        return False
    return other.log != first.log or other.rule.is_launchers
