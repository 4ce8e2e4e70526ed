"""The roll call: ranks check in before the backend starts, and agree on the job.

A store can outlive an attempt, so nothing that is found in it is trusted. Rank 0 opens a new
*epoch* by counting up, and the others check in under the newest epoch that they see, each drawing
a ticket. An answer names the tickets that it is for. One from an earlier attempt cannot name a
ticket that was drawn after it.
"""

from __future__ import annotations

import secrets
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Callable, List, Optional

from ..._base.codec import decode
from ..._base.log import log
from ..._base.ranks import pack_ranks, unpack_ranks
from ..._base.store import EVENTS, STATUS_REQUEST, StoreClient, interval_for
from ..._base.text import file_name
from ..._base.timing import CLOCK, Clock, pause_after
from ..._core.snapshot import Snapshot
from ..._findings.report import Report
from ..._findings.startup import roll_call
from ..._findings.startup.checkin import CheckIn, Problem
from ..._findings.startup.compare import find_problems, refusal
from ..watchdog.rounds import post_state

#: After a contradiction, the time for the remaining ranks to come and hear of it.
_TIME_FOR_LATE_RANKS = 6.0
#: The time to check in that ranks get even after the timeout, since rank 0 may be the late one.
_SHORTEST_CALL = 2.0
#: After its own timeout, how long a rank waits to hear from rank 0 who is missing.
ANSWER_GRACE = 3.0
#: The tokens of the jobs that this process has been a rank of.
_own_jobs: set[str] = set()


@dataclass
class RollCallResult:
    """Rank 0's answer to one epoch, as it is stored. With a `report`, the job must not start."""

    #: The tickets that this answer is for, and those among them of an earlier attempt.
    tickets: str
    outdated: str = ""
    token: str = ""
    #: The report folder, below SAFEDIST_DIR.
    folder: str = ""
    world_size: int = 0
    #: Whether several ranks would share a first GPU unless they are moved.
    crowded: bool = False
    #: The ranks under the same torchrun agent as rank 0.
    with_rank_0: str = ""
    first_host: str = ""
    #: What the checks have found that need not be fatal.
    suspects: List[Problem] = field(default_factory=list)
    report: Optional[Report] = None
    #: Filled in by each rank: the ranks on its host.
    on_host: List[int] = field(default_factory=list)


@dataclass
class _Ticket:
    """A rank's check-in under one epoch. Epoch 0 means that it has not seen any yet."""

    epoch: int
    number: int
    drawn_at: float
    has_given_up: bool = False
    #: Set if the answer to this epoch is not for this ticket.
    missed: _MissedJob | None = None


class RollCall:
    """One process's part in the roll call, with its deadline.

    `attend` hangs if the store does, so it runs on a thread of its own. The script's thread reads
    the attributes meanwhile.
    """

    def __init__(
        self,
        me: CheckIn,
        job_id: str,
        timeout: float,
        client_for: Callable[[str], StoreClient],
        clock: Clock = CLOCK,
    ) -> None:
        """`client_for` gives the keys of the attempt with that token."""
        self._me, self._job_id, self._client_for = me, job_id, client_for
        self._clock, self._began, self._timeout = clock, clock.now(), timeout
        #: Set from outside to make `attend` return.
        self.is_abandoned = False
        #: What is holding things up, in words, once the store has been reached.
        self.obstacle = ""
        self.is_checked_in = False

    @property
    def waited(self) -> float:
        return self._clock.now() - self._began

    def attend(self, client: StoreClient, may_lead: bool) -> RollCallResult | None:
        """Take part, and return rank 0's answer. Returns None if none came in time."""
        answer = self._take_part(client, may_lead and self._me.rank == 0)
        if answer is not None and answer.report is None:
            _own_jobs.add(answer.token)
            hosts = self._client_for(answer.token).get_existing(_host_key(self._me.host))
            answer.on_host = sorted(unpack_ranks(hosts[self._me.host]))
        return answer

    def _take_part(self, client: StoreClient, leads: bool) -> RollCallResult | None:
        answer = self._lead(client) if leads else None
        return answer or self._follow(client, leads)

    def _lead(self, client: StoreClient) -> RollCallResult | None:
        """Call the roll. Returns None if another process claims rank 0 with a newer epoch."""
        attendance, called_again_at = None, float("-inf")
        while not self.is_abandoned:
            attendance = attendance or _Attendance(client, self._me)
            attendance.collect()
            if attendance.is_superseded():
                return None
            if self._me in attendance.leftovers:
                # An answer without a token tells the true rank 0 to take over.
                client.publish(f"{attendance.epoch}/answer", RollCallResult(tickets=""))
                return self._left_over()
            report = roll_call.contradiction(attendance.current)
            if report and self.waited - called_again_at > 2 * _TIME_FOR_LATE_RANKS:
                # One of the two may have died since it checked in, so call the roll again.
                attendance, called_again_at = None, self.waited
                continue
            if report is None and attendance.has_certain_problem():
                report = refusal(attendance.problems(), self._me.line)
            if self._is_time_to_answer(attendance, has_failed=report is not None):
                return self._answer(client, attendance, report)
            missing = set(range(self._me.world_size)) - {c.rank for c in attendance.current}
            self.obstacle = roll_call.not_checked_in(missing)
            attendance.announce(self.obstacle)
            self._clock.sleep(pause_after(attendance.age) / 4)
        return None

    def _is_time_to_answer(self, attendance: _Attendance, has_failed: bool) -> bool:
        if attendance.is_complete() or (has_failed and attendance.age > _TIME_FOR_LATE_RANKS):
            return True
        if attendance.age <= _SHORTEST_CALL:
            return False
        return self.waited >= self._timeout or attendance.has_anyone_given_up()

    def _answer(
        self, client: StoreClient, attendance: _Attendance, report: Report | None
    ) -> RollCallResult:
        me, token, problems = self._me, secrets.token_hex(6), attendance.problems()
        if report is None and not attendance.is_complete():
            report = roll_call.incomplete(attendance.current, me.world_size, self.waited)
        report = report or refusal(problems, me.line)
        if report is not None and not report.warnings:
            report.warnings = [str(p) for p in problems if p.headline != report.summary]
        answer = RollCallResult(
            tickets=pack_ranks(attendance.by_ticket),
            outdated=attendance.outdated_tickets(),
            token=token,
            folder=f"{self._job_name(client)}/attempt-{me.restarts}-{token[:4]}",
            world_size=me.world_size,
            crowded=attendance.is_crowded(),
            with_rank_0=pack_ranks(
                c.rank for c in attendance.current if (c.host, c.agent) == (me.host, me.agent)
            ),
            first_host=me.host,
            suspects=problems,
            report=report,
        )
        if report is None:
            _write_first_keys(self._client_for(token), attendance.current)
        client.publish(f"{attendance.epoch}/answer", answer)
        return answer

    def _job_name(self, client: StoreClient) -> str:
        earlier = client.get_if_published("job") if self._me.restarts else None
        name = file_name(self._job_id or earlier or time.strftime("%Y%m%d-%H%M%S"))
        client.publish("job", name)
        return name

    def _follow(self, client: StoreClient, may_take_over: bool) -> RollCallResult | None:
        ticket = _Ticket(0, 0, self._clock.now())
        self.obstacle = roll_call.NOT_OPENED
        while not self.is_abandoned and self.waited < self._timeout + ANSWER_GRACE:
            # Read before the answer, so that no answer to this ticket is passed over.
            newest = client.read_counter("epoch")
            if answer := _unread_answer(client, ticket):
                if ticket.number in unpack_ranks(answer.outdated):
                    return self._left_over()
                if ticket.number in unpack_ranks(answer.tickets):
                    return answer
                if may_take_over and not answer.token:
                    return self._take_part(client, leads=True)
                ticket.missed, self.is_checked_in = _MissedJob(client, answer, self._me), False
                self.obstacle = roll_call.not_opened_again(answer.report)
            if newest != ticket.epoch:
                ticket = self._check_in(client, newest)
            elif refused := self._look_for_refusal(client, ticket):
                return refused
            waited = self._clock.now() - ticket.drawn_at
            self._clock.sleep(pause_after(waited / 2, interval_for(self._me.world_size)))
        return None

    def _check_in(self, client: StoreClient, epoch: int) -> _Ticket:
        ticket = _Ticket(epoch, drawn_at=self._clock.now(), number=client.add(f"{epoch}/tickets"))
        client.publish(f"{epoch}/in/{ticket.number}", self._me)
        return ticket

    def _look_for_refusal(self, client: StoreClient, ticket: _Ticket) -> RollCallResult | None:
        """While there is no answer: read rank 0's news, and tell it when this rank's time is up."""
        if ticket.missed is not None:
            report = ticket.missed.refusal()
            return RollCallResult(tickets="", report=report) if report else None
        if not ticket.epoch or self._clock.now() - ticket.drawn_at <= 0.5:
            return None
        self.is_checked_in = True
        if news := client.get_if_published(f"{ticket.epoch}/news"):
            self.obstacle, outdated = news
            if ticket.number in unpack_ranks(outdated):
                return self._left_over()
        if self.waited >= self._timeout and not ticket.has_given_up:
            client.add(f"{ticket.epoch}/gave-up")
            ticket.has_given_up = True
        return None

    def _left_over(self) -> RollCallResult:
        return RollCallResult(tickets="", report=roll_call.left_over(self._me))


class _Attendance:
    """Opens an epoch, and owns its check-ins. It runs on rank 0's roll call thread."""

    def __init__(self, client: StoreClient, leader: CheckIn) -> None:
        self._client = client
        self.epoch = client.add("epoch")
        self._opened_at = client.clock.now()
        self.by_ticket = {0: leader}
        self._news: list[str] = []
        #: The check-ins of this attempt, and those of processes left over from an earlier one.
        self.current: list[CheckIn] = [leader]
        self.leftovers: set[CheckIn] = set()

    @property
    def age(self) -> float:
        return self._client.clock.now() - self._opened_at

    def collect(self) -> None:
        for ticket in range(1, self._client.read_counter(f"{self.epoch}/tickets") + 1):
            if ticket in self.by_ticket:
                continue
            if fields := self._client.get_if_published(f"{self.epoch}/in/{ticket}"):
                self.by_ticket[ticket] = decode(CheckIn, fields)
        self.leftovers = roll_call.outdated(list(self.by_ticket.values()))
        self.current = [c for c in self.by_ticket.values() if c not in self.leftovers]

    def is_superseded(self) -> bool:
        return self._client.read_counter("epoch") != self.epoch

    def has_anyone_given_up(self) -> bool:
        return self._client.read_counter(f"{self.epoch}/gave-up") > 0

    def announce(self, obstacle: str) -> None:
        """Tell the waiting ranks what holds things up, and which tickets are outdated."""
        news = [obstacle, self.outdated_tickets()]
        if news != self._news and self.age > 1:
            self._news = news
            self._client.publish(f"{self.epoch}/news", news)

    def is_complete(self) -> bool:
        return len(self.current) >= max(c.world_size for c in self.current)

    def outdated_tickets(self) -> str:
        return pack_ranks(ticket for ticket, c in self.by_ticket.items() if c in self.leftovers)

    def has_certain_problem(self) -> bool:
        return any(p.certain for c in self.current if c.setup for p in c.setup.problems)

    def is_crowded(self) -> bool:
        """Whether several ranks would share a first GPU unless they are moved."""
        first_gpus = Counter(
            (c.host, c.on_first_gpu_of) for c in self.current if c.on_first_gpu_of is not None
        )
        return any(count > 1 for count in first_gpus.values())

    def problems(self) -> list[Problem]:
        with log.guard("compare the ranks' settings"):
            return find_problems(self.current, self.is_crowded())
        return []


class _MissedJob:
    """A roll call that closed without this process. Its job may be running, or long dead.

    To find out, the roll call's thread asks that job's ranks for a sign of life.
    """

    def __init__(self, client: StoreClient, answer: RollCallResult, me: CheckIn) -> None:
        self._client, self._world_size, self._me = client, answer.world_size, me
        self._key = f"{answer.token}/alive/{me.rank if me.rank < answer.world_size else 0}"
        self._may_run = bool(answer.token) and not answer.report and answer.token not in _own_jobs
        if self._may_run:
            self._signs_before = client.read_counter(self._key)
            client.add(f"{answer.token}/{EVENTS}", STATUS_REQUEST)

    def refusal(self) -> Report | None:
        """A report if the job has shown life, which leaves no place for this process."""
        if self._may_run and self._client.read_counter(self._key) != self._signs_before:
            return roll_call.job_already_running(self._me, self._world_size)
        return None


def wait_for_readers(client: StoreClient, answer: RollCallResult) -> None:
    """After a failure, keep the store up until the other ranks have heard of it."""
    readers, key = len(unpack_ranks(answer.tickets)), f"{answer.token}/told"
    if readers:
        client.add(key)
        client.wait_for_count(key, readers, 2.5)


def _host_key(host: str) -> str:
    return f"host/{file_name(host)}"


def _unread_answer(client: StoreClient, ticket: _Ticket) -> RollCallResult | None:
    if not ticket.epoch or ticket.missed is not None:
        return None
    posted = client.get_if_published(f"{ticket.epoch}/answer")
    return decode(RollCallResult, posted) if posted else None


def _write_first_keys(attempt: StoreClient, check_ins: list[CheckIn]) -> None:
    """Post each rank's state and each host's ranks, so that readers know those keys to exist."""
    # Two hosts can have the same key.
    by_key: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for c in check_ins:
        post_state(attempt, 0, Snapshot(c.rank, c.host, c.pid))
        by_key[_host_key(c.host)].setdefault(c.host, []).append(c.rank)
    for key, hosts in by_key.items():
        attempt.set(key, {host: pack_ranks(ranks) for host, ranks in hosts.items()})
