"""When this rank has reason to ask for a verdict."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

from ..._base.ranks import unpack_ranks
from ..._base.timing import LAST_LOOK, LIKELY_AFTER, notice_after
from ..._core.snapshot import Evidence, Snapshot, Wait
from ..._findings.idle.stalls import OUTLASTS_A_LOOK, all_idle_notice_after, idle_notice_after
from ..._findings.judge import Verdict

#: Most waits are over at this age, so a departure matters only to older ones.
_WORTH_ASKING = 0.5
#: A wait this old may be part of a mismatch or a deadlock, so it gets an early look.
_WORTH_A_LOOK = 0.8
#: A job whose steps are always that slow gets a few looks at once, and then one in each period.
#: The period is longer above 512 ranks, and with a file:// store.
_LOOKS, _LOOK_PERIOD = 8, 10.0


@dataclass
class _Examined:
    """A wait, as a round has seen it."""

    seconds: float
    evidence: Evidence
    looks: int


class RoundSchedule:
    """Owns what the last round saw of this rank. Pure; it runs on the watchdog's thread."""

    def __init__(self, world_size: int, store_is_append_only: bool, timeout: float) -> None:
        self._idle_seen = 0.0
        self._has_idle_rank = False
        self._period = _LOOK_PERIOD * max(world_size / 512, 1) * (30 if store_is_append_only else 1)
        self._rested_at = 0.0  # when all the looks that have been spent are back
        self._timeout = timeout
        self._silence_seen = 0.0
        self._examined: dict[str, _Examined] = {}
        self._departures = 0
        self._groups_with_leavers: set[str] = set()
        self._recheck_at = math.inf

    def note_verdict(self, now: float, verdict: Verdict, own: Snapshot, departures: int) -> None:
        self._examined = {
            w.key: _Examined(w.seconds, w.evidence, _looks_deserved(w)) for w in own.waits
        }
        self._idle_seen, self._has_idle_rank = own.idle, verdict.has_idle_rank
        self._rested_at = min(max(self._rested_at, now) + self._period, now + _LOOKS * self._period)
        self._departures, gone = departures, unpack_ranks(verdict.gone)
        self._groups_with_leavers = {
            name
            for name, at in own.positions.items()
            if not gone.isdisjoint(unpack_ranks(at.members))
        }
        self._recheck_at = math.inf if verdict.recheck is None else now + verdict.recheck + 0.3

    def round_is_due(
        self, now: float, waits: Sequence[Wait], departures: int, silence: float
    ) -> bool:
        """`silence` is how long a neighbour has shown no life."""
        if self._is_new_silence(silence) or self._is_time_to_recheck(now, waits):
            return True
        return any(
            departures > self._departures or self._is_news(now, wait)
            for wait in waits
            if wait.seconds >= _WORTH_ASKING
        )

    def is_idleness_news(self, idle: float, usual_step: float, stall_timeout: float | None) -> bool:
        """Whether idleness deserves a round: at each mark, and then ever more rarely.

        The later rounds are for other ranks, which may have come to wait meanwhile.
        """
        seen = self._idle_seen = self._idle_seen if idle >= self._idle_seen else 0.0
        if idle == seen:
            return False
        marks = [idle_notice_after(usual_step), all_idle_notice_after(usual_step, self._timeout)]
        marks += [stall_timeout] if stall_timeout else []
        if seen >= min(marks):
            pause = seen if stall_timeout is None else min(seen, stall_timeout) / 4
            marks.append(seen + max(pause, self._period / 4))
        return any(seen < mark <= idle for mark in marks)

    def _is_new_silence(self, silence: float) -> bool:
        """Whether to ask for a silent neighbour, which may wait with the GIL held and so cannot."""
        self._silence_seen = min(self._silence_seen, silence)
        if silence < max(notice_after(self._timeout), 2 * self._silence_seen):
            return False
        self._silence_seen = silence
        return True

    def _is_time_to_recheck(self, now: float, waits: Sequence[Wait]) -> bool:
        """Whether another rank's wait has run out, and this rank has not moved since the round."""
        if now < self._recheck_at:
            return False
        self._recheck_at = math.inf
        return self._examined.keys() == {wait.key for wait in waits}

    def _is_news(self, now: float, wait: Wait) -> bool:
        last = self._examined.get(wait.key)
        # A rank that stood still inside torch for the first time is a new fact about an old wait.
        is_firmer = last is not None and last.evidence == Evidence.ISSUED != wait.evidence
        if (last is None or is_firmer) and wait.group in self._groups_with_leavers:
            return True
        has_looks = self._rested_at - now <= (_LOOKS - 1) * self._period
        if has_looks and _looks_deserved(wait) > (last.looks if last else 0):
            return True
        seen = last.seconds if last else 0.0
        may_await_idle_rank = self._has_idle_rank and wait.is_more_than_issued
        if has_looks and may_await_idle_rank and seen < OUTLASTS_A_LOOK <= wait.seconds:
            return True
        return _has_passed_a_mark(wait, seen, is_firmer)


def _has_passed_a_mark(wait: Wait, seen: float, is_firmer: bool) -> bool:
    """Whether the wait has passed a mark since its age was `seen`.

    The marks are its timeout, a last look before that, the time for a notice, and its doublings.
    """
    if wait.timeout is not None and wait.has_expired:
        return seen < wait.timeout or (is_firmer and wait.seconds > 2 * seen)
    if wait.runs_on_device and wait.timeout and seen < wait.timeout - LAST_LOOK <= wait.seconds:
        return True
    mark = notice_after(wait.timeout)
    while mark <= seen:
        mark *= 2
    return wait.seconds >= mark


def _looks_deserved(wait: Wait) -> int:
    """How many early rounds a wait gets: one for a proof, and one for a likely deadlock."""
    may_be_proved = wait.cannot_be_dropped and wait.seconds >= _WORTH_A_LOOK
    may_be_likely = (
        wait.evidence != Evidence.ISSUED and not wait.blocks_script and wait.seconds >= LIKELY_AFTER
    )
    return int(may_be_proved) + int(may_be_likely)
