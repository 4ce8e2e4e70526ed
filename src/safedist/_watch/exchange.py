"""Comparing notes over the store, on a thread that may hang without harm.

At rest a rank reads one number a second, the bell. A rank with a question rings it and judges
that round: every rank posts its snapshot, and then fetches the judge's verdict.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Callable

from .._diagnose.diagnose import diagnose
from .._diagnose.snapshot import DEAD, LIVE, SILENT, Snapshot
from .._diagnose.verdict import Verdict
from .._log import log
from .._ranks import unpack_ranks
from .link import Link, StoreLostError, pause_after, poll
from .neighbours import Neighbours
from .observer import Observer

# The bell is three counts in one number, so that one call reads them all.
ROUND, DEPARTURE, KNOCK = 1, 1 << 24, 1 << 46
_AT_REST = 1.0
#: A rank that can run answers within a second; this is how long the judge waits for it.
_SILENCE = 2.5
_JUDGE_PATIENCE = 8.0
_SPREAD_PATIENCE = 2.0


@dataclass
class Round:
    """A verdict, and what this rank contributed to it."""

    verdict: Verdict
    snapshot: Snapshot
    #: The last of this rank's questions that the verdict answers.
    question: int
    departures: int
    handled: threading.Event = field(default_factory=threading.Event)
    #: Set once every rank that answered has the report.
    spread: threading.Event = field(default_factory=threading.Event)


class Exchange:
    def __init__(
        self,
        link: Link,
        world_size: int,
        observer: Observer,
        neighbours: Neighbours,
        deliver: Callable[[Round], None],
    ) -> None:
        self.link, self.world_size, self.rank = link, world_size, observer.status.rank
        self._observer, self._neighbours, self._deliver = observer, neighbours, deliver
        self.asked = self._answered = self._rounds = self._knocks = 0
        #: How many ranks are known to have left or died.
        self.departures = 0
        #: Called after each reading of the bell; returns whether the link is still needed.
        self.chore: Callable[[], bool] = lambda: True
        #: Whether a wait of this rank's has run out, so that the job is about to be ended.
        self.is_overdue: Callable[[], bool] = lambda: False
        self.finished = False
        self._errands: deque[Callable[[], object]] = deque()
        self._hurried_at = 0.0
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="safedist-exchange", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def ask(self) -> int:
        """Ask for a verdict on the job as it is now. Returns the question's number."""
        self.asked += 1
        self._wake.set()
        return self.asked

    def send(self, errand: Callable[[], object]) -> None:
        """Have store calls made on this thread, and read the bell more often for a while."""
        self._errands.append(errand)
        self._hurried_at = time.monotonic()
        self._wake.set()

    def stop(self) -> None:
        self.finished = True
        self._wake.set()
        # A thread that returns from torch's C++ while Python shuts down aborts the process.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1.0)

    def is_cut_off(self, patience: float = 3.0) -> bool:
        since = self.link.busy_since
        hangs = since is not None and time.monotonic() - since > patience
        return hangs or self.link.lost is not None

    def post_snapshot(self, number: int = 0) -> Snapshot:
        """Post this rank's snapshot, and those of neighbours that cannot post their own."""
        snapshot = self._observer.snapshot()
        mute = self._mute_neighbours() if number and self._speaks_for_node() else []
        self.link.put(f"state/{self.rank}", {"round": number, "own": snapshot, "mute": mute})
        return snapshot

    def _run(self) -> None:
        while not self.finished:
            self._wake.clear()
            try:
                self._cycle()
            except StoreLostError:
                return
            except Exception as error:
                log.trouble("compare notes with the other ranks", error)
            self._wake.wait(pause_after(time.monotonic() - self._hurried_at, self.world_size))

    def _cycle(self) -> None:
        while self._errands:
            self._errands.popleft()()
        knocks, rest = divmod(self.link.count("bell"), KNOCK)
        self.departures, rounds = divmod(rest, DEPARTURE)
        if knocks > self._knocks and not self._observer.status.gone:
            self._knocks = knocks
            self.link.bump(f"alive/{self.rank}")
        if rounds > self._rounds:
            self._take_part(rounds, judge=False)
        elif self.asked > self._answered:
            judge = self.link.bump(f"judge/{rounds + 1}") == 1
            if judge and self.is_overdue():
                self.link.bump(f"overdue/{rounds + 1}")
            # The judge rings. If it has died since, one of those that lost to it does.
            rings = judge or not poll(lambda: self._rung(rounds + 1), _SILENCE, self.world_size)
            if rings and self.link.bump(f"rung/{rounds + 1}") == 1:
                self.link.bump("bell", ROUND)
            self._take_part(rounds + 1, judge)
        elif not self.chore():
            self.finished = True

    def _rung(self, number: int) -> bool:
        return self.link.count("bell") % DEPARTURE >= number

    def _take_part(self, number: int, judge: bool) -> None:
        self._rounds, question, departures = number, self.asked, self.departures
        self._wake.set()  # go straight on to whatever came up meanwhile
        if self._neighbours.with_presence(SILENT) and self.link.count(f"overdue/{number}"):
            self._neighbours.ask_for_stacks()
        snapshot = self.post_snapshot(number)
        self.link.bump(f"answers/{number}")
        if judge:
            verdict = self._judge(number)
            self.link.post(f"verdict/{number}", verdict)
        else:
            patience = _JUDGE_PATIENCE + self.world_size / 1000
            posted = poll(lambda: self._verdict_or_stop(number), patience, self.world_size)
            if not isinstance(posted, dict):
                return
            verdict = Verdict.from_dict(posted)
        answered = unpack_ranks(verdict.answered)
        if self.rank in answered:
            self._answered = question
        result = Round(verdict, snapshot, self._answered, departures)
        self._deliver(result)
        if verdict.report is not None:
            self._spread(number, result, answered - unpack_ranks(verdict.gone))

    def _verdict_or_stop(self, number: int) -> object:
        return self.finished or self.link.fetch(f"verdict/{number}")

    def _spread(self, number: int, result: Round, running: frozenset[int]) -> None:
        """The first exit makes a launcher end the others, so wait until all have reported."""
        result.handled.wait(_SPREAD_PATIENCE)
        key = f"reported/{number}"
        self.link.bump(key, int(self.rank in running))
        poll(lambda: self.link.count(key) >= len(running), _SPREAD_PATIENCE, self.world_size)
        result.spread.set()

    def _judge(self, number: int) -> Verdict:
        heard: dict[int, Snapshot] = {}
        hearsay: dict[int, Snapshot] = {}
        last_words: dict[int, Snapshot] = {}

        def gather() -> bool:
            for rank in range(self.world_size):
                if rank not in heard:
                    posted = self.link.get(f"state/{rank}")
                    snapshot = last_words[rank] = Snapshot.from_dict(posted["own"])
                    if posted["round"] >= number or snapshot.gone:
                        heard[rank] = snapshot
                    if posted["round"] >= number:
                        hearsay.update((s["rank"], Snapshot.from_dict(s)) for s in posted["mute"])
            hearsay.update((s.rank, s) for s in self._mute_neighbours())
            silent = last_words.keys() - heard.keys()
            return self.finished or all(rank in hearsay and hearsay[rank].gone for rank in silent)

        began = time.monotonic()
        expected = self.world_size - self.departures
        poll(lambda: self.link.count(f"answers/{number}") >= expected, _AT_REST, 1)
        poll(gather, _SILENCE - (time.monotonic() - began), 250)
        heard[self.rank] = self._observer.snapshot()  # its own wait may have ended meanwhile
        return diagnose([_best(heard.get(r), hearsay.get(r), s) for r, s in last_words.items()])

    def _mute_neighbours(self) -> list[Snapshot]:
        return [n.snapshot() for n in self._neighbours.with_presence(DEAD, SILENT).values()]

    def _speaks_for_node(self) -> bool:
        speakers = self._neighbours.with_presence(LIVE)
        return not any(rank < self.rank and not n.snapshot().gone for rank, n in speakers.items())


def _best(own: Snapshot | None, hearsay: Snapshot | None, last_word: Snapshot) -> Snapshot:
    """A rank's own answer counts, unless it has died since."""
    if hearsay is not None and (own is None or (hearsay.presence == DEAD and not own.gone)):
        return hearsay
    # What it said in an earlier round tells nothing of where it is now.
    return own or Snapshot(last_word.rank, last_word.host, last_word.pid, SILENT)
