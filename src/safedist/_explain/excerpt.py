"""The text around one message: cleaned, matched against rules, and read for its rank and line."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Sequence

from .._text import redact, shorten
from .rule import Rule
from .rules import EXCEPTION, RULES

#: Bytes on either side of an anchor. A traceback has to fit.
BEFORE, AFTER = 12_000, 24_000
_NEAR = 1500
_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\a\n]*\a|\0")
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u2013\u2212", "\"\"'' --")
_PREFIX = r"\[rank(\d+)\]"
_RANK = re.compile(rf"{_PREFIX}|\[(?:PG [^\]]*?)?Rank (\d+)\]|\[default(\d+)\]")
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in ([\w<>]+)')
_RAISED = re.compile(
    r"(?<![\w.(/])(?<!raise )(?<!except )((?:[a-z_]\w*\.)*\w*(?:Error|Exception|Interrupt))"
    r"(?:: ?([^\r\n]*)|[ \t]*(?=[\r\n]|\Z))"
)
_WORK = re.compile(
    r"collective operation timeout: WorkNCCL\(SeqNum=(\d+), OpType=(\w+)(?:, NumelIn=(\d+))?"
)
_TIME = re.compile(r"(?:\d{4}-|\b[EWI])(\d\d?)-?(\d\d)[ T](\d\d:\d\d:\d\d)")
_NOT_THE_SCRIPT = ("-packages/", "/torch/", "/lib/python", "<frozen", "<string>", "/bin/")


@dataclass
class Match:
    rule: Rule
    #: The message as the log has it.
    text: str
    fields: dict[str, str] = field(default_factory=dict)
    rank: int | None = None
    #: The script's innermost line in the traceback that the message ends, as "train.py:12 in f".
    place: str = ""
    #: Month, day and time, where the line has them.
    time: str = ""
    #: Lines from the anchor to the message, for a traceback.
    lines_on: int = 0


class Excerpt:
    def __init__(self, text: bytes, at: int) -> None:
        self._text, self._at = text, at
        self._before, self._after = self._around(_NEAR, _NEAR)

    def first_match(self, rules: Sequence[Rule]) -> Match | None:
        if rules[0] is EXCEPTION:
            return self._exception()
        before = " ".join(self._before.split()) + " " * self._before[-1:].isspace()
        flat = before + " ".join(self._after.split())
        for rule in rules:
            fields = _fields_at(rule.pattern, flat, len(before)) if rule.pattern else {}
            if fields is not None and _holds(rule, fields):
                if work := _WORK.match(flat, len(before)):
                    fields.update(zip(("number", "op", "elements"), work.groups("?")))
                return self._describe(rule, fields)
        return None

    def _describe(self, rule: Rule, fields: dict[str, str]) -> Match:
        start = re.split(r"[\r\n]", self._before)[-1]
        rest = re.split(r"[\r\n]", self._after)[0]
        text = ("..." + start[-140:] if len(start) > 140 else start) + shorten(rest, 160)
        match = Match(rule, redact(text.strip(), {}), fields, _last_rank(start[-400:]))
        match.time = _time(start[-400:])
        if re.search(r"(Error|Exception)\b", start[-400:] + rest[:40]):
            _, found, traceback = self._around(BEFORE, 0)[0].rpartition("Traceback (most")
            # Only if no exception has ended that traceback before this one.
            if found and len(_RAISED.findall(_of_rank(traceback, match.rank))) <= 1:
                match.place = _place(_of_rank(traceback, match.rank))
        return match

    def _exception(self) -> Match | None:
        start = re.split(r"[\r\n]", self._before)[-1][-100:]
        rank, whole = _last_rank(start), self._around(0, AFTER)[1]
        traceback = _of_rank(whole, rank if re.search(_PREFIX, start) else None)
        raised = _RAISED.search(traceback)
        if raised is None or "Exception ignored" in self._before[-300:]:
            return None
        message = re.split(r"\[rank\d+\]|Traceback \(most", raised.group(2) or "")[0].strip()
        # NCCL's errors go on for a few lines.
        said = traceback[raised.start() :][:1200] if "NCCL" in message else raised.group()[:500]
        if _is_known(said.partition("Traceback (most")[0]):
            return None
        error = redact(shorten(f"{raised.group(1)}: {message}".rstrip(": "), 200), {})
        lines_on = whole.count("\n", 0, max(whole.find(raised.group()), 0))
        place = _place(traceback[: raised.start()])
        return Match(EXCEPTION, error, {"error": error}, rank, place, _time(start), lines_on)

    def _around(self, before: int, after: int) -> tuple[str, str]:
        pieces = (
            self._text[max(self._at - before, 0) : self._at],
            self._text[self._at : self._at + after],
        )
        start, rest = (_CODES.sub("", piece.decode(errors="replace")) for piece in pieces)
        return _plain(start), _plain(rest)


def _is_known(message: str) -> bool:
    """Whether a rule has more to say of an exception than that it was raised."""
    data = message.encode(errors="replace")
    lowered = data.lower()
    places = ((rule, lowered.find(a.encode())) for rule in RULES[1:] for a in rule.anchors)
    return any(at >= 0 and Excerpt(data, at).first_match([rule]) for rule, at in places)


def _plain(text: str) -> str:
    return text if text.isascii() else text.translate(_TYPOGRAPHY)


def _fields_at(pattern: str, text: str, at: int) -> dict[str, str] | None:
    for found in re.finditer(pattern, text, re.IGNORECASE):
        if found.start() <= at + 40 and at < found.end():
            # A name with a trailing underscore is the same field in another wording.
            given = found.groupdict().items()
            return {name.rstrip("_"): value for name, value in given if value is not None}
    return None


def _holds(rule: Rule, fields: dict[str, str]) -> bool:
    """What a pattern cannot say."""
    is_stale = "count" in fields and int(fields["count"]) > int(fields["size"])
    return {"stale-store": is_stale, "ranks-missing": not is_stale}.get(rule.name, True)


def _last_rank(text: str) -> int | None:
    found = _RANK.findall(text)
    # "[rank3]:" is the global rank, while "[Rank 3]" counts within a group.
    best = [groups for groups in found if groups[0]] or found
    return int("".join(best[-1])[:9]) if best else None


def _of_rank(text: str, rank: int | None) -> str:
    """Drop the lines that other ranks have written in between."""
    if rank is None:
        return text
    parts = re.split(_PREFIX, text)
    return parts[0] + "".join(p for r, p in zip(parts[1::2], parts[2::2]) if r == str(rank))


def _place(traceback: str) -> str:
    frames = [f for f in _FRAME.findall(traceback) if not any(p in f[0] for p in _NOT_THE_SCRIPT)]
    return "{}:{} in {}".format(frames[-1][0][-120:], *frames[-1][1:]) if frames else ""


def _time(text: str) -> str:
    found = _TIME.findall(text)
    return "{:0>2}-{} {}".format(*found[-1]) if found else ""
