"""Reading the stacks that faulthandler writes."""

from __future__ import annotations

import re
from typing import Sized, Tuple

#: A file, a line and a function.
RawFrame = Tuple[str, int, str]

#: faulthandler writes no more of a stack than its innermost frames.
_DEEPEST = 100
_THREAD = re.compile(r"(?:Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')


def places_in(text: str) -> dict[int, list[RawFrame]]:
    """Each thread's stack, innermost call last. A thread's latest dump wins."""
    stacks: dict[int, list[RawFrame]] = {}
    current: list[RawFrame] = []
    for line in text.splitlines():
        if thread := _THREAD.match(line):
            current = stacks[int(thread.group(1), 16)] = []
        elif frame := _FRAME.match(line):
            file, number, function = frame.groups()
            current.insert(0, (_unescape(file), int(number.strip("?") or 0), function))
    return stacks


def may_be_cut(dumped: Sized) -> bool:
    return len(dumped) >= _DEEPEST


def _unescape(path: str) -> str:
    """faulthandler writes characters beyond ASCII as escapes."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda match: chr(int("".join(match.groups("")), 16)), path)
