"""Judging from this node's black boxes, when the store is gone or hangs."""

from __future__ import annotations

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Collection, Sequence

from ..._base.codec import decode, to_json
from ..._base.files import write_private
from ..._core.proof import Claim
from ..._core.snapshot import Phase, Presence, Snapshot, Wait
from ..._findings import kinds
from ..._findings.case import LostStore
from ..._findings.judge import Verdict, judge
from ..._findings.notice import LOST_STORE
from ..._record.observer import Observer
from ..._system.boxes.neighbours import Neighbours
from .exchange import Exchange, RoundResult
from .notices import Notices
from .policy import EndingPolicy
from .reporter import Reporter

#: The wait before judging, in which the neighbours notice the loss and record their stacks.
_HEAD_START = 1.5
_LONGEST_ROUND = 30.0
_WARN_AFTER = 5.0


class LocalJudge:
    """Owns the verdict that the ranks of this host share. It runs on the watchdog's thread."""

    def __init__(
        self,
        *,
        exchange: Exchange,
        observer: Observer,
        neighbours: Neighbours,
        policy: EndingPolicy,
        notices: Notices,
        reporter: Reporter,
        node_folder: str | None,
        store_hosts: Collection[int],
    ) -> None:
        """`store_hosts` are the ranks that go down with the store's host."""
        self._exchange, self._observer, self._neighbours = exchange, observer, neighbours
        self._policy, self._notices, self._reporter = policy, notices, reporter
        self._file = node_folder and os.path.join(node_folder, "verdict.json")
        self._store_hosts = store_hosts
        self._shared = ""
        self._claim: Claim = frozenset()
        #: The oldest request that has no verdict, and since when.
        self._open_request = 0, 0.0
        self._first_cut_off_at = self._cut_off_at = math.inf
        self._sampled_at = -math.inf

    def step(self, waits: Sequence[Wait], has_result: bool) -> RoundResult | None:
        """Called at each look. `has_result` is true if the exchange has just delivered one."""
        exchange, now = self._exchange, self._exchange.client.clock.now()
        request = exchange.requested if exchange.has_open_request and not has_result else 0
        if not self._is_alone(now, bool(request)):
            self._cut_off_at = math.inf
            return None
        self._note_cut_off(now)
        verdict = self._read_shared()
        if verdict is None and request and now - self._first_cut_off_at >= _HEAD_START:
            verdict = self._judge(waits)
        if verdict is None:
            return None
        result = RoundResult(verdict, self._observer.snapshot(), request, exchange.departures)
        result.all_reported.set()
        return result

    def _is_alone(self, now: float, has_request: bool) -> bool:
        """Whether no verdict can be expected from a round."""
        exchange = self._exchange
        oldest = exchange.handled + 1 if has_request else 0
        if oldest != self._open_request[0]:
            self._open_request = oldest, now
        is_hopeless = exchange.is_stopped or now - self._open_request[1] >= _LONGEST_ROUND
        return exchange.client.is_cut_off() or (has_request and is_hopeless)

    def _note_cut_off(self, now: float) -> None:
        self._cut_off_at = min(self._cut_off_at, now)
        self._first_cut_off_at = min(self._first_cut_off_at, now)
        if now - self._sampled_at > 0.5:
            self._sampled_at = now
            self._observer.snapshot()  # puts the stacks in the black box, for the neighbours
        is_healthy = self._observer.status.phase == Phase.RUNNING and self._reporter.report is None
        if is_healthy and now - self._cut_off_at > _WARN_AFTER:
            self._notices.tell(LOST_STORE)

    def _judge(self, waits: Sequence[Wait]) -> Verdict:
        exchange = self._exchange
        seen = {rank: neighbour.snapshot() for rank, neighbour in self._neighbours.all().items()}
        if self._policy.is_overdue(waits) and not self._reporter.has_failed:
            seen.update(self._neighbours.ask_for_stacks())
        exchange.before_snapshot()
        own = seen[exchange.rank] = self._observer.snapshot()
        lost_store = LostStore(self._store_hosts if exchange.client.is_lost else ())
        ranks = [
            seen.get(r) or Snapshot(r, presence=Presence.UNSEEN) for r in range(exchange.world_size)
        ]
        verdict = judge(ranks, lost_store, self._claim)
        if verdict.report is not None:
            if verdict.report.kind == kinds.UNKNOWN:
                own = exchange.look_further(own)
            for rank, neighbour in self._neighbours.with_presence(Presence.LIVE).items():
                ranks[rank] = neighbour.snapshot(with_trail=True)
            ranks[exchange.rank] = self._observer.with_clues(own)
            verdict = judge(ranks, lost_store, self._claim)
        self._claim = verdict.claimed()
        if verdict.report is not None and self._file:
            self._shared = to_json(verdict)
            with contextlib.suppress(OSError):
                write_private(self._file, self._shared)
        return verdict

    def _read_shared(self) -> Verdict | None:
        """A neighbour's verdict: a stuck rank requests none of its own, yet must end too."""
        with contextlib.suppress(OSError):
            if self._file and (text := Path(self._file).read_text()) != self._shared:
                self._shared = text
                return decode(Verdict, json.loads(text))
        return None
