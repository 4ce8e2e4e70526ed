"""Whether a rule matches at an anchor, and what the text around it says of its origin. Pure."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Sequence

from ..._base.secrets.redaction import redact
from ..._base.text import shorten
from ..._findings.causes import CODE
from ..._findings.machine.known_errors import find_known_error
from . import excerpt
from .excerpt import AFTER, BEFORE, Excerpt
from .rule import CAUSE, FAILURES, Rule
from .rules import RULES, python

_HANDLED = re.compile(r"[\s:]*During handling of the above exception")
#: How far before its anchor a message may begin to be an exception's.
_LINE = 400


@dataclass(eq=False)
class Match:
    """A rule's message at one place in a log."""

    rule: Rule
    #: The message as the log has it.
    text: str
    fields: dict[str, str]
    rank: int | None
    host: str
    time: str
    #: The script's innermost line in the traceback that the message ends, as "train.py:12 in f".
    place: str = ""
    #: Lines from the anchor to the message, for a traceback.
    lines_on: int = 0
    #: True if training went on after it, False if it ended a process, and None if nothing tells.
    went_on: bool | None = None

    # Where its anchor is. The scan fills these in.
    log: str = ""
    line: int = 0
    offset: int = 0

    # Its part in the history of its job, which only the whole log shows.
    #: How many times the launcher had restarted its workers.
    attempt: int = 0
    was_survived: bool = False
    #: The roles of the failures before it in its node's log.
    comes_after: frozenset[str] = frozenset()
    #: Its rule's role, or ECHO if it has only followed from an earlier failure.
    role: str = ""

    @property
    def message(self) -> tuple[str, str]:
        """A key that is equal for matches which say the same."""
        return self.rule.name, self.fields.get("quote", "")


def first_match(rules: Sequence[Rule], near: Excerpt) -> Match | None:
    if rules[0] is python.EXCEPTION:
        return _exception(near)
    for rule in rules:
        fields = _fields(rule, near)
        if fields is not None:
            return _describe(rule, fields, near)
    return None


def _fields(rule: Rule, near: Excerpt) -> dict[str, str] | None:
    """The values for the rule's texts, or None if it does not match."""
    fields = _groups_at(rule.pattern, *near.flat()) if rule.pattern else {}
    if fields is None or (rule.holds and not rule.holds(fields)):
        return None
    if rule.quote_after:
        text = excerpt.of_same_process(near.after, near.line_start)
        lead = re.match(rule.quote_after, text, re.IGNORECASE)
        quote = excerpt.first_words(text[lead.end() :]) if lead else ""
        if lead is None or not quote or _is_known(f"{lead.group()} {quote}"):
            return None
        fields["quote"] = quote
    return {name: shorten(redact(value, {}), 200) for name, value in fields.items()}


def _groups_at(pattern: str, text: str, at: int) -> dict[str, str] | None:
    for found in re.finditer(pattern, text, re.IGNORECASE):
        if found.start() <= at + 40 and at < found.end():
            # A name with a trailing underscore is the same field in another wording.
            given = found.groupdict().items()
            return {name.rstrip("_"): value for name, value in given if value is not None}
    return None


def _describe(rule: Rule, fields: dict[str, str], near: Excerpt) -> Match:
    start, rest = near.line_start, re.split(r"[\r\n]", near.after)[0]
    line, at = redact(start + rest, {}), len(redact(start, {}))
    text = ("..." if at > 140 else "") + line[max(at - 140, 0) : at] + shorten(line[at:], 160)
    start = start[-_LINE:]
    match = Match(rule, text.strip(), fields, *excerpt.origin_in(start))
    match.host = fields.get("host") or match.host
    if rule.role == CAUSE and excerpt.trains_on(near.around(0, AFTER)[1]):
        match.went_on = True
    is_last_error = "Last error:" in near.before[-_LINE:] + rest[:40]
    if is_last_error or re.search(r"(Error|Exception)\b", start + rest[:40]):
        _, found, traceback = near.around(BEFORE, 0)[0].rpartition(excerpt.START)
        own = excerpt.of_rank(traceback, match.rank)
        # Only if no exception has ended that traceback before this one.
        if found and excerpt.count_raised(own) <= 1:
            match.place = excerpt.scripts_line(own)
            match.went_on = excerpt.went_on(start, traceback, match.went_on)
    return match


def _exception(near: Excerpt) -> Match | None:
    """The match for the traceback that begins here, unless another rule knows its error."""
    start, whole = near.line_start[-100:], near.around(0, AFTER)[1]
    traceback = excerpt.of_same_process(whole, start)
    raised = excerpt.raised_in(traceback)
    if raised is None or re.search("Exception ignored|--- Logging error", near.before[-300:]):
        return None
    frames, after = traceback[: raised.start()], traceback[raised.end() :]
    if _is_known(excerpt.message_of(raised)) or "Original Traceback" in after[:40]:
        return None
    # What a handler raises is the cause, unless it is an echo, as in a `finally`.
    final = _HANDLED.match(after) and excerpt.raised_in(after)
    if final and not _is_known(excerpt.message_of(final)):
        return None
    message = excerpt.first_words(raised.group(2) or "")
    error = shorten(redact(f"{raised.group(1)}: {message}".rstrip(": "), {}), 200)
    rule = _rule_for(error, frames)
    if rule is None:
        return None
    above = whole[: max(whole.find(raised.group()), 0)]
    match = Match(rule, error, {"quote": error}, *excerpt.origin_in(start))
    match.place = excerpt.scripts_line(frames)
    match.lines_on = above.count("\n") or above.count("\r")
    match.went_on = excerpt.went_on(start, traceback, excerpt.trains_on(after) or None)
    return match


def _rule_for(error: str, frames: str) -> Rule | None:
    if error.startswith("KeyboardInterrupt"):
        return python.INTERRUPTED
    if excerpt.is_launchers(frames):
        # That one only passes on a worker's exit code.
        return None if "CalledProcessError" in error else python.LAUNCHERS_EXCEPTION
    known = find_known_error(error)
    is_unclear = (known and known.cause != CODE) or error.startswith("torch.distributed.Dist")
    return python.UNCLEAR_EXCEPTION if is_unclear else python.EXCEPTION


def _is_known(message: str) -> bool:
    """Whether a rule has more to say of a message than to quote it."""
    data = message.encode(errors="replace")
    lowered = data.lower()
    rules = (r for r in RULES if r.role in FAILURES and r is not python.EXCEPTION)
    places = ((r, lowered.find(a.encode())) for r in rules if not r.quote_after for a in r.anchors)
    return any(at >= 0 and _fields(rule, Excerpt(data, at)) is not None for rule, at in places)
