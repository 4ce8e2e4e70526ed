"""Finding the rules' messages in a log, however it was stored and however large it is."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import IO, Iterable, Iterator, Sequence

from ..._base.secrets.redaction import redact
from ..._base.text import shorten
from ..._findings.causes import CODE
from ..._findings.machine.known_errors import find_known_error
from . import excerpt
from .excerpt import AFTER, BEFORE, Excerpt
from .rule import CAUSE, FAILURES, Rule
from .rules import RULES, python

BLOCK = 1 << 20
_PACKED = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_HARD_SPACE = "\u00a0".encode()
_NOT_IN_TEXT = bytes(set(range(1, 32)) - set(b"\a\b\t\n\f\r\x1b"))

_HANDLED = re.compile(r"[\s:]*During handling of the above exception")
#: How far before its anchor a message may begin to be an exception's.
_LINE = 400

#: Of each anchor: a log that repeats one message for a gigabyte must not take longer.
_MOST_MATCHES, _MOST_TRIES, _LAST_FEW = 600, 5000, 2
_WORD = 8

_RULES_OF: dict[bytes, list[Rule]] = defaultdict(list)
for _rule in RULES:
    for _anchor in _rule.anchors:
        _RULES_OF[_anchor.encode()].append(_rule)
_ANCHORS_WITH: dict[int, list[bytes]] = defaultdict(list)
for _long in (anchor for anchor in _RULES_OF if len(anchor) >= 2 * _WORD - 1):
    for _at in range(_WORD):
        _ANCHORS_WITH[int.from_bytes(_long[_at : _at + _WORD], sys.byteorder)].append(_long)
_WORDS = frozenset(_ANCHORS_WITH)


class NotTextError(ValueError):
    """The file holds binary data."""


def blocks(file: io.BufferedReader) -> Iterator[bytes]:
    """Raises NotTextError at once, or what the decompressor does when it comes to the damage."""
    head = file.peek(8)
    stream: IO[bytes] = next(
        (unpack(file) for magic, unpack in _PACKED.items() if head.startswith(magic)),  # type: ignore[operator]
        file,
    )
    raw = _read(stream)
    first = next(raw, b"")
    encoding = _marked_encoding(first)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None

    def recode(block: bytes) -> bytes:
        text = decoder.decode(block).encode(errors="replace") if decoder else block
        return text.replace(_HARD_SPACE, b" ") if _HARD_SPACE[:1] in text else text

    first = recode(first)
    # A file system that lost writes leaves runs of zeros in a log, so those prove nothing.
    sample = first.replace(b"\0", b"")[:8192]
    odd = len(sample) - len(sample.translate(None, _NOT_IN_TEXT))
    if odd > len(sample) / 20 or (first and not sample and len(first) < BLOCK):
        raise NotTextError("it is not text")
    yield first
    yield from map(recode, raw)


def _read(stream: IO[bytes]) -> Iterator[bytes]:
    """In small reads, so that damage costs only what follows it."""
    pieces: list[bytes] = []
    try:
        while piece := stream.read1(1 << 16):  # type: ignore[attr-defined]
            pieces.append(piece)
            if sum(map(len, pieces)) >= BLOCK:
                yield b"".join(pieces)
                pieces = []
    except Exception:
        yield b"".join(pieces)
        raise
    yield b"".join(pieces)


def _marked_encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return ""


@dataclass
class Match:
    """A rule's message, and what the text around it says of its origin."""

    rule: Rule
    #: The message as the log has it.
    text: str
    fields: dict[str, str] = field(default_factory=dict)
    rank: int | None = None
    #: The script's innermost line in the traceback that the message ends, as "train.py:12 in f".
    place: str = ""
    host: str = ""
    time: str = ""
    #: Lines from the anchor to the message, for a traceback.
    lines_on: int = 0
    #: True if training went on after it, False if it ended a process, and None if nothing tells.
    was_survived: bool | None = None


def first_match(rules: Sequence[Rule], near: Excerpt) -> Match | None:
    if rules[0] is python.EXCEPTION:
        return _exception(near)
    for rule in rules:
        fields = _fields(rule, near)
        if fields is not None:
            return _describe(rule, fields, near)
    return None


def _fields(rule: Rule, near: Excerpt) -> dict[str, str] | None:
    """None if the rule does not match."""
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
    match = Match(rule, text.strip(), fields, excerpt.rank_in(start), time=excerpt.time_in(start))
    match.host = fields.get("host") or excerpt.host_in(start)
    if rule.role == CAUSE and excerpt.trains_on(near.around(0, AFTER)[1]):
        match.was_survived = True
    is_last_error = "Last error:" in near.before[-_LINE:] + rest[:40]
    if is_last_error or re.search(r"(Error|Exception)\b", start + rest[:40]):
        _, found, traceback = near.around(BEFORE, 0)[0].rpartition(excerpt.START)
        own = excerpt.of_rank(traceback, match.rank)
        # Only if no exception has ended that traceback before this one.
        if found and excerpt.count_raised(own) <= 1:
            match.place = excerpt.scripts_line(own)
            match.was_survived = excerpt.was_survived(start, traceback, match.was_survived)
    return match


def _exception(near: Excerpt) -> Match | None:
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
    return Match(
        rule,
        error,
        {"quote": error},
        excerpt.rank_in(start),
        excerpt.scripts_line(frames),
        excerpt.host_in(start),
        excerpt.time_in(start),
        lines_on=above.count("\n") or above.count("\r"),
        was_survived=excerpt.was_survived(start, traceback, excerpt.trains_on(after) or None),
    )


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


@dataclass
class Hit:
    """A match, and where it is in its log."""

    match: Match
    line: int
    offset: int


@dataclass
class ScannedLog:
    """What was found in one log, and how much of it was read."""

    name: str
    hits: list[Hit] = field(default_factory=list)
    size: int = 0
    lines: int = 0


def scan(log: ScannedLog, blocks: Iterable[bytes]) -> None:
    """Fills in `log`, which keeps what was found if `blocks` raises."""
    scanner, text, done = _Scanner(log), b"", 0
    try:
        for block in blocks:
            text = text[max(done - BEFORE, 0) :] + block
            done = scanner.search(text, min(done, BEFORE), len(text) - AFTER)
    finally:
        scanner.search(text, done, len(text))


class _Scanner:
    """Searches one log block by block, and keeps the counts between blocks."""

    def __init__(self, log: ScannedLog) -> None:
        self._log = log
        self._matches: Counter[bytes] = Counter()
        self._tries: Counter[bytes] = Counter()
        self._newline = b""

    def search(self, text: bytes, start: int, end: int) -> int:
        """Look at the messages that begin in `text[start:end]`. Returns how far that is done."""
        if end <= start:
            return start
        log = self._log
        # Progress bars are full of carriage returns, so those count only if nothing else does.
        self._newline = self._newline or (b"\r" if b"\n" not in text else b"\n")
        counted = start
        for at, match in sorted(self._find(text, start, end), key=lambda found: found[0]):
            log.lines += text.count(self._newline, counted, at)
            log.hits.append(Hit(match, log.lines + 1, log.size + at - start))
            counted = at
        log.lines += text.count(self._newline, counted, end)
        log.size += end - start
        return end

    def _find(self, text: bytes, start: int, end: int) -> Iterator[tuple[int, Match]]:
        lowered = text.lower()
        for anchor in _candidates(lowered):
            for at in self._places(anchor, lowered, start, end + len(anchor) - 1):
                self._tries[anchor] += 1
                match = first_match(_RULES_OF[anchor], Excerpt(text, at))
                if match is not None:
                    self._matches[anchor] += 1
                    yield at, match

    def _places(self, anchor: bytes, lowered: bytes, start: int, end: int) -> Iterator[int]:
        """All of them until the anchor is spent. Then the last few: a log ends with its fault."""
        while self._matches[anchor] < _MOST_MATCHES and self._tries[anchor] < _MOST_TRIES:
            at = lowered.find(anchor, start, end)
            if at < 0:
                return
            yield at
            start = at + 1
        for _ in range(_LAST_FEW):
            end = lowered.rfind(anchor, start, end)
            if end < 0:
                return
            yield end


def _candidates(lowered: bytes) -> list[bytes]:
    """One pass for all long anchors: wherever one is, it covers an aligned word of eight bytes."""
    words = memoryview(lowered)[: len(lowered) // _WORD * _WORD].cast("Q")
    found = {anchor for word in _WORDS.intersection(words) for anchor in _ANCHORS_WITH[word]}
    return [anchor for anchor in _RULES_OF if anchor in found or len(anchor) < 2 * _WORD - 1]
