"""Counting a group's sends and receives, so that each can be paired with its answer."""

from __future__ import annotations

import threading
from collections import Counter

from ..._core import channels
from ..._core.state import Count, Need

#: Tags may be step numbers, so only the channels that were used last are kept.
_MOST_CHANNELS = 64


class TransferCounts:
    """Owns one rank's counts on one group. The script's threads write, the watchdog reads."""

    def __init__(self) -> None:
        #: For each channel, the calls since it was listed, and how many had been dropped by then.
        self._listed: dict[str, tuple[int, int]] = {}
        self._dropped = 0
        #: A recv from any rank may answer any send.
        self._from_anyone = 0
        #: The sends and receives that have completed, by operation and peer.
        self._completed: Counter[tuple[str, int]] = Counter()
        # Reentrant, since a signal's handler may send in the middle of a count.
        self._lock = threading.RLock()

    def count(self, op: str, peer: int | None, tag: int) -> int:
        """Note a call. Returns the least that its place on its channel can be, or 0 for none."""
        if peer is None:
            self._from_anyone += 1
            return 0
        place = self._add(channels.of_transfers(op, peer, tag), 1)
        self._add(channels.of_transfers(op, peer), 1)
        return place

    def take_back(self, op: str, peer: int | None, tag: int) -> None:
        """Undo the latest `count`, since the backend has refused that call."""
        if peer is None:
            self._from_anyone -= 1
        else:
            self._add(channels.of_transfers(op, peer, tag), -1)
            self._add(channels.of_transfers(op, peer), -1)

    def note_completed(self, op: str, peer: int) -> None:
        self._completed[op, peer] += 1

    def bounds(self) -> tuple[dict[str, Count], Count]:
        """The counts of the listed channels, and the count of any other."""
        with self._lock:
            listed, unlisted, anyone = dict(self._listed), self._dropped, self._from_anyone
        counts = {
            channel: Count(calls, calls + dropped + anyone * channel.startswith("recv"))
            for channel, (calls, dropped) in listed.items()
        }
        return counts, Count(0, unlisted + anyone)

    def needs(self, rank: int, op: str, peer: int | None, tag: int, place: int) -> list[Need]:
        """What a call of `rank` needs. Each call that has completed has used up one answer."""
        answer, completed = "recv" if op == "send" else "send", dict(self._completed)
        any_tag = channels.of_transfers(answer, rank)
        if peer is None:
            used = ((sender, n) for (kind, sender), n in completed.items() if kind == op)
            return [*(Need(any_tag, n + 1, False, s) for s, n in used), Need(any_tag, 1, False)]
        is_exact = not self._dropped and not self._from_anyone
        return [
            Need(channels.of_transfers(answer, rank, tag), place, suffices=is_exact),
            Need(any_tag, completed.get((op, peer), 0) + 1, suffices=False),
        ]

    def _add(self, channel: str, calls: int) -> int:
        with self._lock:
            before, dropped = self._listed.pop(channel, (0, self._dropped))
            self._listed[channel] = before + calls, dropped
            if len(self._listed) > _MOST_CHANNELS:
                self._dropped += self._listed.pop(next(iter(self._listed)))[0]
        return before + calls
