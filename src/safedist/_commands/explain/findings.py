"""The hits of the logs, placed in the history of their job and grouped by what they say. Pure."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Iterable, Iterator

from .match import Match
from .rule import CAUSE, ECHO, FACT, FAILURES, NOISE, SYMPTOM, Rule
from .rules.torchrun import SUMMARY, WORKER_EXIT
from .scan import Hit, ScannedLog

#: A message with this much ordinary output between it and any failure was survived.
_SURVIVED_AFTER = 50_000
#: At this many different seconds, a message is no longer just one for each rank.
_REPEATED = 5


@dataclass
class LogMatch:
    """A hit, placed in the history of its job."""

    log: str
    hit: Hit
    #: How many times the launcher had restarted its workers.
    attempt: int
    was_survived: bool
    #: The roles of the failures before it in its node's log.
    comes_after: frozenset[str] = frozenset()
    #: Its rule's role, or ECHO if it has only followed from an earlier failure.
    role: str = ""

    @property
    def match(self) -> Match:
        return self.hit.match

    @property
    def rule(self) -> Rule:
        return self.hit.match.rule

    @property
    def message(self) -> tuple[str, str]:
        """A key that is equal for matches which say the same."""
        return self.rule.name, self.match.fields.get("quote", "")


@dataclass
class LogFinding:
    """One rule's message, at each place where it was seen."""

    rule: Rule
    matches: list[LogMatch]
    fields: dict[str, str]
    #: The ranks that the message points to, which are not those that logged it.
    suspects: list[int] = field(default_factory=list)

    @property
    def summary(self) -> str:
        return self.rule.summary.format_map(defaultdict(lambda: "?", self.fields))

    @property
    def advice(self) -> str:
        return self.rule.advice.format_map(defaultdict(lambda: "?", self.fields))

    @property
    def ranks(self) -> list[int]:
        return sorted({s.match.rank for s in self.matches if s.match.rank is not None})

    @property
    def hosts(self) -> list[str]:
        return sorted({s.match.host for s in self.matches} - {""})


def group(matches: Iterable[LogMatch]) -> list[LogFinding]:
    """One finding for each distinct message."""
    found: dict[tuple[str, str], LogFinding] = {}
    for seen in matches:
        finding = found.setdefault(seen.message, LogFinding(seen.rule, [], seen.match.fields))
        finding.matches.append(seen)
    for finding in found.values():
        named = finding.fields.get("suspects", "").replace(",", " ").split()
        finding.suspects = [int(rank[:9]) for rank in named if rank.isdigit()]
    return list(found.values())


def place(log: ScannedLog) -> Iterator[LogMatch]:
    """The log's hits, each with its attempt, its role and what came before it."""
    hits = _with_hosts(_with_repeats(log))
    fatal = _fatal(hits, log.size)
    attempt, has_ended = 0, False
    earlier: frozenset[str] = frozenset()
    for hit in hits:
        rule = hit.match.rule
        if has_ended and not rule.is_launchers and rule.role != NOISE:
            attempt, has_ended = attempt + 1, False
        was_survived = rule.role == CAUSE and id(hit) not in fatal
        has_followed = SYMPTOM in earlier if rule.role == CAUSE else has_ended
        role = ECHO if rule.is_launchers and has_followed else rule.role
        yield LogMatch(log.name, hit, attempt, was_survived, earlier, role)
        has_ended |= WORKER_EXIT in hit.match.text
        if rule.role in FAILURES and not was_survived and not rule.is_launchers:
            earlier |= {rule.role}
        if rule is SUMMARY:
            # What follows is another node's log. The summary can repeat a worker's traceback.
            attempt, has_ended, earlier = 0, False, frozenset()


def _fatal(hits: list[Hit], size: int) -> set[int]:
    """The ids of the failures that were not survived.

    They are found going back from the log's end, or from where a launcher saw a worker end.
    """
    fatal, reach = set(), size
    for hit in (hit for hit in reversed(hits) if hit.match.rule.role in FAILURES):
        is_an_end = "exitcode" in hit.match.text or hit.match.rule.role != CAUSE
        is_near = reach - hit.offset < _SURVIVED_AFTER
        if is_an_end or hit.match.was_survived is False or (is_near and not hit.match.was_survived):
            fatal.add(id(hit))
            reach = hit.offset
    return fatal


def _with_repeats(log: ScannedLog) -> list[Hit]:
    """A harmless message counts as a failure if the log, or the job, ends with a run of them."""
    run = [hit for hit in log.hits if hit.match.rule.when_repeated and hit.match.fields]
    if len({hit.match.time for hit in run}) < _REPEATED:
        return log.hits
    last = run[-1]
    later = (h.line for h in log.hits if h.line > last.line and h.match.rule.role in FAILURES)
    if next(later, log.lines) - last.line > 1 or not last.match.rule.when_repeated:
        return log.hits
    failure = replace(last, match=replace(last.match, rule=last.match.rule.when_repeated))
    return [failure if hit is last else hit for hit in log.hits]


def _with_hosts(hits: list[Hit]) -> list[Hit]:
    """Fill in hosts from the launcher's summary, and leave out the summary's own entries."""
    facts = [hit.match for hit in hits if hit.match.rule.role == FACT]
    by_rank = {int(fact.fields["rank"]): fact.host for fact in facts}
    is_one_node = len(set(by_rank.values())) == 1
    by_local_rank = {fact.fields["local"]: fact.host for fact in facts if is_one_node}
    for match in (hit.match for hit in hits if not hit.match.host):
        if "local" in match.fields:
            match.host = by_local_rank.get(match.fields["local"], "")
        elif match.rank is not None:
            match.host = by_rank.get(match.rank, "")
    return [hit for hit in hits if hit.match.rule.role != FACT]
