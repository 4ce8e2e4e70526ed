"""Each distinct stack from which this rank has made a call, kept once in its black box."""

from __future__ import annotations

import threading
from types import CodeType, FrameType
from typing import List, Tuple

from .._host import stacks
from .._host.blackbox import BlackBox, StackLine

_MOST_KEYS = 4096
#: A step may run two models, or one model from two lines.
_USUAL = 2
#: A stack's number, that of the backward pass around it, and each frame's code and offset.
_Known = Tuple[int, int, List[Tuple[CodeType, int]]]


class StackTable:
    """Owns the stacks' numbers, of which 0 is unknown. It runs on the script's threads."""

    def __init__(self, box: BlackBox) -> None:
        self._box, self._lock = box, threading.RLock()
        self._numbers: dict[StackLine, int] = {}
        #: The code is kept, so that its id in a key is never that of other code.
        self._by_key: dict[tuple[int, ...], _Known] = {}
        #: By the innermost offset.
        self._latest: dict[int, tuple[_Known, ...]] = {}
        #: The stack of the backward pass under way. On a GPU, torch runs that on its own thread.
        self.backward = 0

    def number_of(self, frame: FrameType) -> int:
        return self._find(frame)[0]

    def number_of_usual(self, frame: FrameType) -> int:
        """The same, at half the cost where the stack is one of the latest, as a step's is."""
        latest = self._latest.get(frame.f_lasti, ())
        for number, backward, places in latest:
            step: FrameType | None = frame
            for code, offset in places:
                if step is None or step.f_lasti != offset or step.f_code is not code:
                    break
                step = step.f_back
            else:
                if step is None and backward == self.backward:
                    return number
        known = self._find(frame)
        self._latest[frame.f_lasti] = (known, *latest)[:_USUAL]
        return known[0]

    def _find(self, frame: FrameType) -> _Known:
        parts, step = [self.backward], frame
        while step is not None:
            parts += id(step.f_code), step.f_lasti
            step = step.f_back  # type: ignore[assignment]
        key = tuple(parts)
        known = self._by_key.get(key)
        if known is None:
            if len(self._by_key) >= _MOST_KEYS:
                self._by_key.clear()
            places = list(zip(stacks.codes_of(frame), key[2::2]))
            known = self._by_key[key] = self._add(frame), key[0], places
        return known

    def _add(self, frame: FrameType) -> int:
        number = self.backward if stacks.is_on_native_thread(frame) else 0
        with self._lock:
            for place in stacks.places_of(frame):
                line = StackLine(number, place.file, place.line, place.function, place.owner)
                number = self._numbers.get(line) or self._box.add_stack_line(line)
                if not number:
                    return 0  # the table is full
                self._numbers[line] = number
        return number
