"""When this rank has reason to ask for a verdict."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Sequence

from .._diagnose.snapshot import ISSUED, Snapshot, Wait
from .._diagnose.verdict import Verdict, notice_after
from .._ranks import unpack_ranks

#: Most waits are over by now, so a departure matters only to those that are not.
_WORTH_ASKING = 0.5


@dataclass
class _Examined:
    seconds: float
    departures: int
    evidence: str


class Questions:
    def __init__(self) -> None:
        self._examined: dict[str, _Examined] = {}
        self._departures = 0
        self._groups_with_leavers: set[str] = set()
        self._recheck_at: float | None = None
        self._recheck_keys: set[str] = set()

    def answered(self, verdict: Verdict, own: Snapshot, departures: int) -> None:
        self._examined = {w.key: _Examined(w.seconds, departures, w.evidence) for w in own.waits}
        self._departures, gone = departures, unpack_ranks(verdict.gone)
        self._groups_with_leavers = {
            name
            for name, at in own.positions.items()
            if not gone.isdisjoint(unpack_ranks(at.members))
        }
        # The waiters may be unable to ask for themselves, if they wait with the GIL held.
        self._recheck_at = (
            None if verdict.recheck is None else time.monotonic() + verdict.recheck + 0.3
        )
        self._recheck_keys = set(self._examined)

    def due(self, waits: Sequence[Wait], departures: int) -> bool:
        if self._recheck_at is not None and time.monotonic() >= self._recheck_at:
            self._recheck_at = None
            if self._recheck_keys == {wait.key for wait in waits}:
                return True
        return any(
            self._is_due(wait, departures) for wait in waits if wait.seconds >= _WORTH_ASKING
        )

    def _is_due(self, wait: Wait, departures: int) -> bool:
        last = self._examined.get(wait.key)
        # A rank that stood still inside torch for the first time is a new fact about an old wait.
        firmer = last is not None and last.evidence == ISSUED != wait.evidence
        if departures > self._departures:
            return True
        if (last is None or firmer) and wait.group in self._groups_with_leavers:
            return True
        seen = last.seconds if last else 0.0
        if wait.timeout is not None and wait.seconds >= wait.timeout:
            return seen < wait.timeout or (firmer and wait.seconds > 2 * seen)
        threshold = notice_after(wait.timeout)
        while threshold <= seen:
            threshold *= 2
        return wait.seconds >= threshold
