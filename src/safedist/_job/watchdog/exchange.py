"""Comparing snapshots over the store, on a thread that may hang without harm.

At rest a rank reads one number, the event counter. A rank that wants a verdict raises it and
judges that round: every rank answers, and then fetches the judge's verdict.
"""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field
from typing import Any, Callable

from ..._base.codec import decode
from ..._base.ranks import unpack_ranks
from ..._base.store import (
    EVENTS,
    MOST_POLLS,
    ROUND,
    STATUS_REQUEST,
    StoreClient,
    StoreWorker,
    interval_for,
    read_events,
)
from ..._base.timing import ANSWER_PATIENCE, EVENT_PERIOD, pause_after
from ..._core.proof import Claim
from ..._core.snapshot import Presence, Snapshot
from ..._findings import kinds
from ..._findings.judge import Verdict
from ..._record.observer import Observer
from ..._system.boxes.neighbours import Neighbours
from .rounds import DECIDED, Round, post_state

_MOST_STATUS_REQUESTS = 1 << 12
_JUDGE_PATIENCE = 8.0
_REPORT_PATIENCE = 2.0


@dataclass
class RoundResult:
    """A verdict, and what this rank contributed to it."""

    verdict: Verdict
    snapshot: Snapshot
    #: The last of this rank's requests that the verdict answers.
    request: int
    departures: int
    #: The same on every rank; 0 where the store is out of reach.
    number: int = 0
    handled: threading.Event = field(default_factory=threading.Event)
    #: Set once every rank that answered has the report.
    all_reported: threading.Event = field(default_factory=threading.Event)


class Exchange:
    """Owns the store thread, on which this rank takes part in rounds.

    Its public methods never call the store on the caller's thread, except `request_status`.
    """

    def __init__(
        self,
        client: StoreClient,
        world_size: int,
        observer: Observer,
        neighbours: Neighbours,
        may_abort: bool,
    ) -> None:
        self.client, self.world_size, self.rank = client, world_size, observer.status.rank
        self._observer, self._neighbours, self._may_abort = observer, neighbours, may_abort
        #: These run on the store thread: for each verdict, for each request of `safedist status`,
        #: and whenever there is nothing else to do.
        self.on_result: Callable[[RoundResult], None] = lambda result: None
        self.on_status_request: Callable[[], None] = lambda: None
        self.on_idle: Callable[[], None] = lambda: None
        #: These run on whichever thread judges or answers: before it takes its snapshot, and on
        #: that snapshot if the verdict would leave the fault unexplained.
        self.before_snapshot: Callable[[], None] = lambda: None
        self.look_further: Callable[[Snapshot], Snapshot] = lambda own: own
        #: Whether a report stands, so that a later one needs no details.
        self.has_report: Callable[[], bool] = lambda: False
        #: What the latest verdict has claimed: the first look for a round that this rank judges.
        self._claim: Claim = frozenset()
        #: How many ranks are known to have left or died.
        self.departures = 0
        #: This rank's requests for a round, and those whose verdict the watchdog has acted on.
        self.requested = self.handled = 0
        self.answered = self._rounds = self._status_requests = 0
        #: How many ranks count as polling. The cap lets each look at a round once a second.
        self._pollers, self._hurried_at = min(world_size, MOST_POLLS), -math.inf
        purpose = "compare notes with the other ranks"
        self._worker = StoreWorker("exchange", purpose, self._cycle, self._pause, client.clock)

    @property
    def is_stopped(self) -> bool:
        return self._worker.is_stopped

    @property
    def has_open_request(self) -> bool:
        return self.requested > self.handled

    def start(self) -> None:
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()

    def request_round(self) -> int:
        """Ask for a verdict on the job as it is now. Returns the request's number."""
        self.requested += 1
        self._worker.wake()
        return self.requested

    def mark_handled(self, result: RoundResult) -> None:
        self.handled = max(self.handled, result.request)
        result.handled.set()

    def submit(self, task: Callable[[], object]) -> threading.Event:
        """Run `task` on the store thread, and read the event counter more often for a while."""
        self._hurried_at = self.client.clock.now()
        return self._worker.submit(task)

    def request_status(self) -> None:
        """Make every rank call `on_status_request`. The count turns back before it overflows."""
        step = 1 if self._status_requests < _MOST_STATUS_REQUESTS else -_MOST_STATUS_REQUESTS // 2
        self.client.add(EVENTS, step * STATUS_REQUEST)
        self._worker.wake()

    def neighbours_to_post(self) -> list[Snapshot]:
        """The states of the unresponsive ranks of this host, on the one rank that posts them."""
        found = self._neighbours.unresponsive()
        return found if found and self._neighbours.is_host_reporter(self.rank) else []

    def _pause(self) -> float:
        since_hurried = self.client.clock.now() - self._hurried_at
        return pause_after(since_hurried, interval_for(self._pollers), EVENT_PERIOD)

    def _cycle(self) -> None:
        events = read_events(self.client)
        self.departures = events.departures
        if events.status_requests != self._status_requests and self._observer.status.can_wait:
            self._status_requests = events.status_requests
            self.client.add(f"alive/{self.rank}")
            self.on_status_request()
        if events.rounds > self._rounds:
            self._take_part(events.rounds, is_judge=False)
        elif self.requested > self.answered:
            self._take_part(events.rounds + 1, is_judge=self._start_round(events.rounds + 1))
        else:
            self.on_idle()

    def _start_round(self, number: int) -> bool:
        """Start the round. Returns whether this rank is its judge, as the first to ask is."""
        client = self.client
        is_judge = client.add(f"judge/{number}") == 1
        # The judge announces it. If it has died since, one of those that lost to it does.
        has_started = not is_judge and client.wait_until(
            lambda: read_events(client).rounds >= number, ANSWER_PATIENCE, self._pollers
        )
        if not has_started and client.add(f"started/{number}") == 1:
            client.add(EVENTS, ROUND)
        return is_judge

    def _take_part(self, number: int, is_judge: bool) -> None:
        self._rounds, request, departures = number, self.requested, self.departures
        self._worker.wake()  # go straight on to whatever came up meanwhile
        self.before_snapshot()
        snapshot = self._observer.snapshot()
        post_state(self.client, number, snapshot, self.neighbours_to_post())
        self.client.add(f"answers/{number}")
        if is_judge:
            verdict, snapshot = self._judge(number)
        elif (posted := self._await_verdict(number, snapshot)) is not None:
            verdict = posted
        else:
            return
        answered = unpack_ranks(verdict.answered)
        if self.rank in answered:
            self.answered = request
        self._claim = verdict.claimed()
        if verdict.claim or verdict.report:
            self._hurried_at = self.client.clock.now()  # another round is about to follow
        result = RoundResult(verdict, snapshot, self.answered, departures, number)
        self.on_result(result)
        if verdict.report is not None:
            self._await_other_reports(result, answered - unpack_ranks(verdict.gone))

    def _judge(self, number: int) -> tuple[Verdict, Snapshot]:
        this_round = Round(self.client, number, self.world_size, self._claim)
        this_round.gather(self.world_size - self.departures, self._neighbours.unresponsive)
        own = self._observer.snapshot()
        verdict = this_round.judge(own)
        is_news = not self.has_report()
        if is_news and verdict.report is not None and verdict.report.kind == kinds.UNKNOWN:
            own = self.look_further(own)
            verdict = this_round.judge(own)
        if is_news and verdict.report is not None:
            is_the_end = (verdict.overdue or verdict.is_last_minute) and self._may_abort
            verdict = this_round.complete(
                verdict, is_the_end, lambda wanted: self._post_details(number, own, wanted)
            )
        this_round.announce(verdict)
        return verdict, own

    def _await_verdict(self, number: int, own: Snapshot) -> Verdict | None:
        client, has_posted = self.client, False

        def is_decided() -> bool:
            nonlocal has_posted
            stage = client.read_counter(f"stage/{number}")
            if 0 < stage < DECIDED and not has_posted:
                has_posted = True
                self._post_details(number, own, client.get_existing(f"wanted/{number}"))
            return stage >= DECIDED or self.is_stopped

        patience = _JUDGE_PATIENCE + self.world_size / 1000
        if client.wait_until(is_decided, patience, self._pollers) and not self.is_stopped:
            return decode(Verdict, client.get_existing(f"verdict/{number}"))
        return None

    def _post_details(self, number: int, own: Snapshot, wanted: dict[str, Any]) -> None:
        """Post all that is known of this rank and its frozen neighbours, if the judge wants it."""
        neighbours = self._neighbours
        if own.rank in wanted["ranks"]:
            self.client.publish(f"details/{number}/{own.rank}", self._observer.with_clues(own))
        if neighbours.with_presence(Presence.SILENT) and neighbours.is_host_reporter(self.rank):
            states = {snapshot.rank: snapshot for snapshot in neighbours.unresponsive()}
            if wanted["stacks"]:
                states.update(neighbours.ask_for_stacks())
            for rank, snapshot in states.items():
                if rank in wanted["ranks"]:
                    self.client.publish(f"details/{number}/{rank}", snapshot)

    def _await_other_reports(self, result: RoundResult, running: frozenset[int]) -> None:
        """The first exit makes a launcher end the others, so wait until all have reported."""
        self.client.clock.wait(result.handled, _REPORT_PATIENCE)
        key = f"reported/{result.number}"
        self.client.add(key, int(self.rank in running))
        self.client.wait_for_count(key, len(running), _REPORT_PATIENCE, self._pollers)
        result.all_reported.set()
