"""Finding the rules' messages in a stream, at a cost that hardly grows with their number."""

from __future__ import annotations

import string
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Iterable, Iterator

from .excerpt import AFTER, BEFORE, Excerpt, Match
from .rule import Rule
from .rules import RULES

#: Of each anchor: a log that repeats one message for a gigabyte must not take longer.
_MOST_MATCHES, _MOST_TRIES_IN_A_BLOCK, _MOST_TRIES = 600, 200, 5000
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())

_RULES_OF: dict[bytes, list[Rule]] = defaultdict(list)
for _rule in RULES:
    for _anchor in _rule.anchors:
        _RULES_OF[_anchor.encode()].append(_rule)


@dataclass
class Hit:
    match: Match
    line: int
    offset: int


@dataclass
class Log:
    name: str
    hits: list[Hit] = field(default_factory=list)
    size: int = 0
    lines: int = 0


def scan(log: Log, blocks: Iterable[bytes]) -> None:
    """Fills in `log`, which keeps what was found if `blocks` raises."""
    scanner, text, done = _Scanner(log), b"", 0
    try:
        for block in blocks:
            text = text[max(done - BEFORE, 0) :] + block
            done = scanner.search(text, min(done, BEFORE), len(text) - AFTER)
    finally:
        scanner.search(text, done, len(text))


class _Scanner:
    def __init__(self, log: Log) -> None:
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
        lowered = b""
        outline = _outline(text[start : end + 100])
        for anchor, rules in _RULES_OF.items():
            is_spent = self._matches[anchor] >= _MOST_MATCHES or self._tries[anchor] >= _MOST_TRIES
            if is_spent or anchor not in outline:
                continue
            lowered, at = lowered or text.lower(), start - 1
            for _ in range(_MOST_TRIES_IN_A_BLOCK):
                at = lowered.find(anchor, at + 1, end + len(anchor) - 1)
                if at < 0:
                    break
                self._tries[anchor] += 1
                match = Excerpt(text, at).first_match(rules)
                if match is not None:
                    self._matches[anchor] += 1
                    yield at, match


def _outline(block: bytes) -> bytes:
    """Without their digits, the lines of a training log are a handful that repeat."""
    plain = block.translate(_LOWER, b"0123456789")
    for separator in (b"\n", b"\r", b"[", b"|"):
        if plain.count(separator, 0, 1 << 15) >= 16:
            return b"\n".join(set(plain.split(separator)))
    return plain
