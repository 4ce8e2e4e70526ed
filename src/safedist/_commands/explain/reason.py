"""Choosing the cause among all that the logs say. Pure."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Sequence

from ..._base.ranks import name_ranks
from ..._findings.causes import CODE
from .findings import LogFinding, LogMatch, group, place
from .rule import CAUSE, CERTAIN, ECHO, FAILURES, LIKELY, POSSIBLE, RUN, SAME_CALLS, SYMPTOM, Rule
from .rules import nccl
from .rules.nccl import DUMP_SIGNAL
from .rules.python import EXCEPTION
from .scan import ScannedLog

_DIFFERENT_PATHS = Rule(
    "different-paths",
    CAUSE,
    (),
    "ranks timed out in different collectives: {calls}",
    SAME_CALLS,
    cause=CODE,
)
_BEHIND = Rule(
    "rank-behind",
    SYMPTOM,
    (),
    "{who} never issued the collective in which the others timed out",
    f"The others only waited. Look for long work, a dead read or a branch on {{who}}. {RUN}",
)
_ABSENT = (
    "Only {who} logged no timeout, so look first at what it logged last. But its line may also "
    "just be missing from these logs."
)
_TRANSFERS = ("SEND", "RECV", "COALESCED")
_DEFAULT_GROUP = "0"


def compare(first: LogMatch, failures: Sequence[LogMatch]) -> LogFinding | None:
    """`first` is the earliest failure. None if it is no timeout, or the others add nothing."""
    if "op" not in first.match.fields:
        return None
    attempt = [seen for seen in failures if seen.attempt == first.attempt]
    timeouts = [seen for seen in attempt if "op" in seen.match.fields]
    same = [seen for seen in timeouts if _call_of(seen) == _call_of(first)]
    if any(seen.match.fields["op"] in _TRANSFERS for seen in same):
        return None  # sends and receives are numbered apart, and need only their peer
    # In a subgroup the two numbers differ, and another subgroup may have the same call.
    if any(str(seen.match.rank) != seen.match.fields.get("member") for seen in timeouts):
        return None
    signals = [seen for seen in attempt if seen.rule is DUMP_SIGNAL]
    return _different_paths(same) or _behind(same, signals) or _absent(same, timeouts, signals)


def _call_of(seen: LogMatch) -> tuple[str, str]:
    return seen.match.fields.get("group", _DEFAULT_GROUP), seen.match.fields["number"]


def _different_paths(same: Sequence[LogMatch]) -> LogFinding | None:
    variants: dict[str, LogFinding] = defaultdict(lambda: LogFinding(_DIFFERENT_PATHS, [], {}))
    for seen in same:
        fields = seen.match.fields
        # The sizes of other collectives may differ by right.
        has_size = fields["op"] in ("ALLREDUCE", "BROADCAST") and "elements" in fields
        variants[fields["op"] + (f" of {fields['elements']}" if has_size else "")].matches += [seen]
    if len(variants) < 2:
        return None
    calls = "; ".join(f"{c} on {name_ranks(f.ranks)}" for c, f in list(variants.items())[:4])
    leading = [variant.matches[0] for variant in variants.values()]
    rest = [seen for variant in variants.values() for seen in variant.matches[1:]]
    return LogFinding(_DIFFERENT_PATHS, leading + rest, {"calls": calls})


def _behind(same: Sequence[LogMatch], signals: Sequence[LogMatch]) -> LogFinding | None:
    """A rank that is told of the timeout says how far it has come on the default group."""
    number = int(same[0].match.fields["number"])
    counts = [seen for seen in signals if "enqueued" in seen.match.fields]
    behind = [seen for seen in counts if int(seen.match.fields["enqueued"]) < number]
    waiters = {seen.match.rank for seen in same}
    # A waiter's own count shows that the timeout was on that group too.
    is_default = any(
        seen.match.rank in waiters
        and int(seen.match.fields["completed"]) < number <= int(seen.match.fields["enqueued"])
        for seen in counts
    )
    finding = LogFinding(_BEHIND, behind, {})
    if not is_default or not finding.ranks or waiters & set(finding.ranks):
        return None
    return LogFinding(_BEHIND, [*behind, *same], {"who": name_ranks(finding.ranks)}, finding.ranks)


def _absent(
    same: Sequence[LogMatch], timeouts: Sequence[LogMatch], signals: Sequence[LogMatch]
) -> LogFinding | None:
    """torchrun ends the others after the first abort, so only a single gap means anything."""
    (timeout, *_) = group(same)
    waiters, rule = timeout.ranks, timeout.rule
    if len(waiters) < 3 or waiters[-1] - waiters[0] > len(waiters):
        return None
    # One node's log holds a run of ranks, and the run of the first node begins at 0.
    gaps = set(range(0 if waiters[0] == 1 else waiters[0], waiters[-1])) - set(waiters)
    if len(gaps) != 1 or any(seen.match.rank in gaps for seen in timeouts):
        return None
    number = int(same[0].match.fields["number"])
    counts = (seen.match.fields.get("enqueued", -1) for seen in signals if seen.match.rank in gaps)
    if any(int(count) >= number for count in counts):
        return None
    summary = f"{rule.summary}; the suspect is {{who}}"
    rule = replace(rule, summary=summary, advice=f"{_ABSENT} {rule.advice}", confidence=POSSIBLE)
    return LogFinding(rule, timeout.matches, {"who": name_ranks(gaps)}, sorted(gaps))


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
    cause = compare(first, failures) or _warning_before(first, remarks)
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
    """The least is the best answer."""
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
    """Where NCCL fails and does not say why, its latest warning does."""
    if not (first.rule.is_vague and first.rule in nccl.RULES):
        return None
    warnings = [seen for seen in remarks if seen.rule is nccl.WARNING and seen.log == first.log]
    earlier = [seen for seen in warnings if seen.hit.offset < first.hit.offset]
    if not earlier:
        return None
    return LogFinding(nccl.LAST_ERROR, [earlier[-1], first], earlier[-1].match.fields)


def _confidence(cause: LogFinding, rest: Sequence[LogMatch], logs: int) -> tuple[str, str]:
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
    """Nothing orders two causes in different logs, or a rank's death and the launcher's notice."""
    if other.role != CAUSE or other.attempt != first.attempt or other.message == first.message:
        return False
    return other.log != first.log or other.rule.is_launchers
