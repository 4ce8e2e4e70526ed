"""Asking every rank where it is, for `safedist status`. Nothing is judged, and nothing ends."""

from __future__ import annotations

import sys
import time
from dataclasses import replace
from typing import Any, Callable

from .._codec import decode
from .._host.blackbox import BlackBox
from .._host.neighbours import Neighbours
from .._host.replay import arrivals_in
from .._observe.observer import Observer
from .._record.steps import Steps
from .._state.pace import RankPace
from .._state.snapshot import DEAD, END_OF_FORWARD, SILENT, Snapshot
from .._timing import ANSWER_PATIENCE
from .exchange import Exchange
from .rounds import Round

#: While it waits, the asker posts its clock this often, and each rank reads it a few times.
_TICK, _READINGS = 0.005, 5
#: Of all ranks together, so that the answer of a large job stays within what `status` reads.
_MOST_ARRIVALS, _MOST_PACES = 1 << 19, 2048
#: The straggler that is asked about may be one that holds the GIL, and so answers late.
_FOR_SLOW_RANKS = 6.0


class StatusRound:
    """Owns the number of the last request that this rank has answered.

    `answer` runs on the exchange's thread, and the rest on the status server's.
    """

    def __init__(
        self,
        exchange: Exchange,
        observer: Observer,
        neighbours: Neighbours,
        box: BlackBox,
        steps: Steps,
        ranks_on_host: int,
    ) -> None:
        self._exchange, self._client = exchange, exchange.client
        self._observer, self._neighbours, self._box, self._steps = observer, neighbours, box, steps
        # Ranks of one host share a clock, and a file would grow with every tick.
        self._compares_clocks = (
            ranks_on_host < exchange.world_size and not exchange.client.is_append_only
        )
        self._answered = 0
        self.own_pace: Callable[[], RankPace | None] = lambda: None

    def claim(self, request: str) -> bool:
        """Whether this rank is the one to answer."""
        exchange = self._exchange
        if self._client.is_cut_off() or exchange.is_stopped or not self._observer.status.can_wait:
            return False
        return self._client.add(f"census/claim/{request}") == 1

    def forget(self, request: str) -> None:
        self._client.discard(f"census/claim/{request}")

    def collect(self) -> list[dict[str, Any]]:
        """One entry for each rank: its `snapshot`, `pace` and `arrivals`, and its clock's `lag`."""
        exchange, client = self._exchange, self._client
        client.set("census/clock", time.time())
        number = client.add("census/number")
        exchange.request_status()
        self._await_answers(f"census/answers/{number}")
        client.discard(f"census/answers/{number - 2}")
        entries: dict[int, dict[str, Any]] = {}
        unresponsive = {snapshot.rank: snapshot for snapshot in self._neighbours.unresponsive()}
        for rank in range(exchange.world_size):
            posted = client.get_if_published(f"census/rank/{rank}")
            if posted and posted.pop("number") >= number:
                unresponsive.update((s["rank"], decode(Snapshot, s)) for s in posted.pop("mute"))
                entries[rank] = posted
        missing = [rank for rank in range(exchange.world_size) if rank not in entries]
        for last in Round(client, sys.maxsize, exchange.world_size).final_states(missing):
            seen = unresponsive.get(last.rank, last)
            entries[last.rank] = {"snapshot": last if last.gone and seen.presence != DEAD else seen}
        return [entries[rank] for rank in sorted(entries)]

    def answer(self) -> None:
        client, number = self._client, self._client.read_counter("census/number")
        if number > self._answered:
            self._answered = number
            self._exchange.before_snapshot()
            snapshot = self._observer.snapshot()
            entry = {
                "number": number,
                "snapshot": replace(snapshot.outline(), step_time=snapshot.step_time),
                "pace": self.own_pace() if self._exchange.world_size <= _MOST_PACES else None,
                "mute": [s.outline() for s in self._exchange.neighbours_to_post()],
                "arrivals": self._arrivals(),
                "lag": self._lag() if self._compares_clocks else None,
            }
            client.publish(f"census/rank/{self._exchange.rank}", entry)
            client.add(f"census/answers/{number}")

    def _await_answers(self, key: str) -> None:
        exchange = self._exchange
        due = time.monotonic() + ANSWER_PATIENCE + exchange.world_size / 2000
        while (late := time.monotonic() - due) < _FOR_SLOW_RANKS and not exchange.is_stopped:
            frozen = len(self._neighbours.with_presence(SILENT)) if late > 0 else 0
            if self._client.read_counter(key) >= exchange.world_size - exchange.departures - frozen:
                break
            if self._compares_clocks:
                self._client.set("census/clock", time.time())
            time.sleep(_TICK if self._compares_clocks else 0.1)

    def _lag(self) -> float:
        """The least by which this host's clock is behind the asker's."""
        readings = []
        for _ in range(_READINGS):
            readings.append(float(self._client.get_existing("census/clock")) - time.time())
            time.sleep(_TICK / 2)
        return max(readings)

    def _arrivals(self) -> list[tuple[str, str, str, int, float]]:
        """When this rank came to its latest calls: group, operation, line, number, wall time."""
        marks = arrivals_in(self._box.entries())
        for group, step, at in list(self._steps.forwards_ended):
            marks.append((group, END_OF_FORWARD, "", step, at))
        to_wall = time.time() - time.monotonic()
        share = _MOST_ARRIVALS // self._exchange.world_size
        latest = sorted(marks, key=lambda mark: mark[4])[-share:]
        return [(*mark[:4], round(mark[4] + to_wall, 4)) for mark in latest]
