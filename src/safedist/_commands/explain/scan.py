"""Finding the rules' messages in a log, however it was stored and however large it is."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import sys
from collections import Counter, defaultdict
from typing import IO, Iterable, Iterator

from .excerpt import AFTER, BEFORE, Excerpt
from .match import Match, first_match
from .rule import Rule
from .rules import RULES

BLOCK = 1 << 20
_PACKED = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_HARD_SPACE = "\u00a0".encode()
_NOT_IN_TEXT = bytes(set(range(1, 32)) - set(b"\a\b\t\n\f\r\x1b"))

#: Limits for each anchor: a log that repeats one message for a gigabyte must not take longer.
#: Past them, only the last few copies in each block are read.
_MOST_MATCHES, _MOST_TRIES, _LAST_FEW = 600, 5000, 2
_WORD = 8

_RULES_OF: dict[bytes, list[Rule]] = defaultdict(list)
for _rule in RULES:
    for _anchor in _rule.anchors:
        _RULES_OF[_anchor.encode()].append(_rule)
#: The long anchors, by each word of eight bytes with which `_candidates` may find them.
_ANCHORS_WITH: dict[int, list[bytes]] = defaultdict(list)
for _long in (anchor for anchor in _RULES_OF if len(anchor) >= 2 * _WORD - 1):
    for _at in range(_WORD):
        _ANCHORS_WITH[int.from_bytes(_long[_at : _at + _WORD], sys.byteorder)].append(_long)
_WORDS = frozenset(_ANCHORS_WITH)


class NotTextError(ValueError):
    """The file holds binary data."""


class ScannedLog:
    """What was found in one log, and how much of it was read."""

    def __init__(self, name: str) -> None:
        self.name, self.size, self.lines = name, 0, 0
        self.matches: list[Match] = []
        self._found: Counter[bytes] = Counter()
        self._tries: Counter[bytes] = Counter()
        self._newline = b""

    def scan(self, blocks: Iterable[bytes]) -> None:
        """Search the log block by block. What was found is kept if `blocks` raises."""
        text, done = b"", 0
        try:
            for block in blocks:
                text = text[max(done - BEFORE, 0) :] + block
                done = self._search(text, min(done, BEFORE), len(text) - AFTER)
        finally:
            self._search(text, done, len(text))

    def _search(self, text: bytes, start: int, end: int) -> int:
        """Look at the messages that begin in `text[start:end]`. Returns how far that is done."""
        if end <= start:
            return start
        # Progress bars are full of carriage returns, so those count only if nothing else does.
        self._newline = self._newline or (b"\r" if b"\n" not in text else b"\n")
        counted = start
        for at, match in sorted(self._find(text, start, end), key=lambda found: found[0]):
            self.lines += text.count(self._newline, counted, at)
            match.log, match.line, match.offset = self.name, self.lines + 1, self.size + at - start
            self.matches.append(match)
            counted = at
        self.lines += text.count(self._newline, counted, end)
        self.size += end - start
        return end

    def _find(self, text: bytes, start: int, end: int) -> Iterator[tuple[int, Match]]:
        lowered = text.lower()
        for anchor in _candidates(lowered):
            for at in self._places(anchor, lowered, start, end + len(anchor) - 1):
                self._tries[anchor] += 1
                match = first_match(_RULES_OF[anchor], Excerpt(text, at))
                if match is not None:
                    self._found[anchor] += 1
                    yield at, match

    def _places(self, anchor: bytes, lowered: bytes, start: int, end: int) -> Iterator[int]:
        """Where the anchor is. Past its limits only the last few: a log ends with its fault."""
        while self._found[anchor] < _MOST_MATCHES and self._tries[anchor] < _MOST_TRIES:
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
    """The anchors that may be in the text.

    One pass does for all long anchors: wherever one is, it covers an aligned word of eight bytes.
    """
    words = memoryview(lowered)[: len(lowered) // _WORD * _WORD].cast("Q")
    found = {anchor for word in _WORDS.intersection(words) for anchor in _ANCHORS_WITH[word]}
    return [anchor for anchor in _RULES_OF if anchor in found or len(anchor) < 2 * _WORD - 1]


def blocks(file: io.BufferedReader) -> Iterator[bytes]:
    """The file's text in blocks, unpacked and as UTF-8.

    Raises NotTextError at once, or what the decompressor does when it comes to the damage.
    """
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
    """Blocks made of small reads, so that damage costs only what follows it."""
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
