"""Comparing the ranks' NCCL timeouts, to find who took another path or never came. Pure."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Sequence

from ..._base.ranks import name_ranks
from ..._findings.causes import CODE
from .findings import LogFinding, LogMatch, group
from .rule import CAUSE, POSSIBLE, RUN, SAME_CALLS, SYMPTOM, Rule
from .rules.nccl import DUMP_SIGNAL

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


def compare_timeouts(first: LogMatch, failures: Sequence[LogMatch]) -> LogFinding | None:
    """What the other timeouts add to `first`, the earliest failure, if that is a timeout."""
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
    """The ranks that never issued the call, by the counts that they log on hearing of a timeout.

    Those counts are of the default group.
    """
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
    """The one rank that logged no timeout.

    torchrun ends the others after the first abort, so only a single gap means anything.
    """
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
