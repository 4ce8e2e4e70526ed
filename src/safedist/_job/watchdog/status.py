"""Answering `safedist status`: taking its request, and asking every rank where it is.

A request is an empty file ID.ask. A job that has seen it writes ID.TOKEN.wait, then ID.TOKEN.json.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from dataclasses import replace
from time import monotonic
from typing import Any, Callable

from ..._base.background import start_thread
from ..._base.codec import decode, to_json
from ..._base.log import log
from ..._base.store import StoreLostError
from ..._base.timing import ANSWER_PATIENCE
from ..._core.evidence.pace import RankPace
from ..._core.snapshot import END_OF_FORWARD, Presence, Snapshot
from ..._record.calls.steps import Steps
from ..._record.observer import Observer
from ..._system.boxes.blackbox import BlackBox
from ..._system.boxes.folder import ANSWER_SCHEMA, REQUESTS
from ..._system.boxes.neighbours import Neighbours
from ..._system.boxes.replay import arrivals_in
from ..start.membership import Membership
from .exchange import Exchange
from .rounds import final_states

#: While it waits, the asker posts its clock this often, and each rank reads it a few times.
_TICK, _READINGS = 0.005, 5
#: Limits for all ranks together, so that a large job's answer stays within what `status` reads.
_MOST_ARRIVALS, _MOST_PACES = 1 << 19, 2048
#: The extra time for answers: the straggler in question may hold the GIL, and so answer late.
_FOR_SLOW_RANKS = 6.0
#: How often the server looks for requests.
_PERIOD = 0.5
#: How many claims of requests stay in the store.
_CLAIMS_KEPT = 16


class StatusServer:
    """Owns the thread that looks for requests, and the number of the last that this rank answered.

    `answer` runs on the exchange's thread, and the rest on its own.
    """

    def __init__(
        self,
        exchange: Exchange,
        member: Membership,
        observer: Observer,
        neighbours: Neighbours,
        box: BlackBox,
        steps: Steps,
        own_pace: Callable[[], RankPace],
    ) -> None:
        self._exchange, self._client, self._member = exchange, exchange.client, member
        self._observer, self._neighbours, self._box, self._steps = observer, neighbours, box, steps
        self._own_pace = own_pace
        # Ranks of one host share a clock, and a file would grow with every tick.
        self._compares_clocks = (
            len(member.ranks_on_host) < exchange.world_size and not exchange.client.is_append_only
        )
        self._answered = 0
        self._seen: set[str] = set()
        self._claimed: deque[str] = deque()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def open(self, node_folder: str | None, report_root: str) -> None:
        self._thread = start_thread("status", lambda: self._run(node_folder, report_root))

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join(1.0)

    def answer(self) -> None:
        """Post this rank's entry for the latest request."""
        client, number = self._client, self._client.read_counter("status/number")
        if number > self._answered:
            self._answered = number
            self._exchange.before_snapshot()
            snapshot = self._observer.snapshot()
            entry = {
                "number": number,
                "snapshot": replace(snapshot.outline(), step_time=snapshot.step_time),
                "pace": self._own_pace() if self._exchange.world_size <= _MOST_PACES else None,
                "unresponsive": [s.outline() for s in self._exchange.neighbours_to_post()],
                "arrivals": self._arrivals(),
                "lag": self._lag() if self._compares_clocks else None,
            }
            client.publish(f"status/rank/{self._exchange.rank}", entry)
            client.add(f"status/answers/{number}")

    def _run(self, node_folder: str | None, report_root: str) -> None:
        # The report folder may be on a file system that every host of the job shares.
        shared_period = max(2 * _PERIOD, self._exchange.world_size / 256)
        due = monotonic() + shared_period * (os.getpid() % 97) / 97
        local = [os.path.join(node_folder, REQUESTS)] if node_folder else []
        shared = os.path.join(report_root, REQUESTS)
        while not self._closed.wait(_PERIOD):
            folders = local
            if monotonic() >= due:
                due = monotonic() + shared_period - _PERIOD / 2
                folders = [*local, shared]
            for folder in folders:
                # There is nearly always no folder, and an exception costs more than a look.
                if os.access(folder, os.F_OK):
                    with log.guard("answer `safedist status`"):  # noqa: SIM117
                        with contextlib.suppress(OSError, StoreLostError):
                            self._serve(folder)

    def _serve(self, folder: str) -> None:
        for name in os.listdir(folder):
            request, _, suffix = name.partition(".")
            if suffix == "ask" and request not in self._seen:
                self._seen = {request, *(self._seen if len(self._seen) < 1024 else ())}
                if self._claim(request):
                    self._reply(os.path.join(folder, f"{request}.{self._member.token}"))

    def _claim(self, request: str) -> bool:
        """Whether this rank is the one to reply."""
        client, key = self._client, f"status/claim/{request}"
        if client.is_cut_off() or self._exchange.is_stopped or not self._observer.status.can_wait:
            return False
        if client.add(key) != 1:
            return False
        self._claimed.append(key)
        if len(self._claimed) > _CLAIMS_KEPT:
            client.discard(self._claimed.popleft())
        return True

    def _reply(self, stem: str) -> None:
        descriptor = os.open(f"{stem}.wait", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "w") as file:
            ranks, folder = self._collect(), self._member.report_folder
            file.write(to_json({"schema": ANSWER_SCHEMA, "folder": folder, "ranks": ranks}))
        os.rename(f"{stem}.wait", f"{stem}.json")

    def _collect(self) -> list[dict[str, Any]]:
        """One entry for each rank: its `snapshot`, `pace` and `arrivals`, and its clock's `lag`."""
        exchange, client = self._exchange, self._client
        client.set("status/clock", time.time())
        number = client.add("status/number")
        exchange.request_status()
        self._await_answers(f"status/answers/{number}")
        client.discard(f"status/answers/{number - 2}")
        entries: dict[int, dict[str, Any]] = {}
        unresponsive = {snapshot.rank: snapshot for snapshot in self._neighbours.unresponsive()}
        for rank in range(exchange.world_size):
            posted = client.get_if_published(f"status/rank/{rank}")
            if posted and posted.pop("number") >= number:
                unresponsive.update(
                    (s["rank"], decode(Snapshot, s)) for s in posted.pop("unresponsive")
                )
                entries[rank] = posted
        missing = [rank for rank in range(exchange.world_size) if rank not in entries]
        for last in final_states(client, missing):
            seen = unresponsive.get(last.rank, last)
            entries[last.rank] = {
                "snapshot": last if last.gone and seen.presence != Presence.DEAD else seen
            }
        return [entries[rank] for rank in sorted(entries)]

    def _await_answers(self, key: str) -> None:
        exchange = self._exchange
        due = monotonic() + ANSWER_PATIENCE + exchange.world_size / 2000
        while (late := monotonic() - due) < _FOR_SLOW_RANKS and not exchange.is_stopped:
            frozen = len(self._neighbours.with_presence(Presence.SILENT)) if late > 0 else 0
            if self._client.read_counter(key) >= exchange.world_size - exchange.departures - frozen:
                break
            if self._compares_clocks:
                self._client.set("status/clock", time.time())
            time.sleep(_TICK if self._compares_clocks else 0.1)

    def _lag(self) -> float:
        """The least by which this host's clock is behind the asker's."""
        readings = []
        for _ in range(_READINGS):
            readings.append(float(self._client.get_existing("status/clock")) - time.time())
            time.sleep(_TICK / 2)
        return max(readings)

    def _arrivals(self) -> list[tuple[str, str, str, int, float]]:
        """When this rank came to its latest calls: group, operation, line, number, wall time."""
        marks = arrivals_in(self._box.entries())
        for group, step, at in list(self._steps.forwards_ended):
            marks.append((group, END_OF_FORWARD, "", step, at))
        to_wall = time.time() - monotonic()
        share = _MOST_ARRIVALS // self._exchange.world_size
        latest = sorted(marks, key=lambda mark: mark[4])[-share:]
        return [(*mark[:4], round(mark[4] + to_wall, 4)) for mark in latest]
