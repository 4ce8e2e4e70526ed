"""A rank's real watchdog, exchange and sign-off in a simulation, around a script that is data."""

import math
from dataclasses import replace
from types import SimpleNamespace

from safedist._base.frames import Frame
from safedist._core import history
from safedist._core.channels import COLLECTIVES
from safedist._core.snapshot import WORLD, Call, Error, Evidence, Phase, Position, Snapshot, Wait
from safedist._core.state import Count, Need
from safedist._job.watchdog.exchange import Exchange
from safedist._job.watchdog.local import LocalJudge
from safedist._job.watchdog.notices import Notices
from safedist._job.watchdog.policy import EndingPolicy
from safedist._job.watchdog.reporter import Reporter
from safedist._job.watchdog.rounds import post_state
from safedist._job.watchdog.schedule import RoundSchedule
from safedist._job.watchdog.sign_off import FAILURE, SignOff
from safedist._job.watchdog.watchdog import Watchdog
from safedist._record.rest import Rest

from .simulation import Ended

TIMEOUT = 20.0
_NO_NEIGHBOURS = SimpleNamespace(
    all=dict, unresponsive=list, with_presence=lambda *kinds: {}, ask_for_stacks=dict
)


class Script:
    """In the observer's place. A test says what the rank issues, and when its wait ends."""

    failed_group = None

    def __init__(self, clock, rank, size):
        self._clock, self._size = clock, size
        self.status = Snapshot(rank, f"node-{rank}", 1, frames=[Frame("train.py", 1, "main")])
        self.progress, self._calls, self._wait = 0, [], None
        #: What a test says is at work beside the trainer, and since when the rank is measured.
        self.at_work, self._at_rest_since = "", None

    def enter(self, op, **facts):
        n = len(self._calls) + 1
        self._calls.append(Call(op, WORLD, n, "waiting", 0, position=n, signature=op))
        wait = Wait(
            f"{op}/{n}",
            WORLD,
            op,
            Evidence.BLOCKED,
            0,
            TIMEOUT,
            n,
            blocks_script=True,
            signature=op,
        )
        self._wait = (
            replace(wait, span=Count(n, n), needs=[Need(COLLECTIVES, n)], **facts),
            self._clock.now(),
        )

    def complete(self):
        self._wait, self.progress = None, self.progress + 1

    def waits(self):
        if self._wait is None:
            return []
        return [replace(self._wait[0], seconds=self._clock.now() - self._wait[1])]

    def snapshot(self):
        n = len(self._calls)
        at = Position(f"0-{self._size - 1}", "gloo", n, 0, TIMEOUT, {COLLECTIVES: Count(n, n)})
        at.recent = history.pack(self._calls)
        state = replace(self.status, positions={WORLD: at}, waits=self.waits())
        state.seconds_at_rest, state.at_work = self.read().seconds, self.at_work
        return state

    # In the place of the meter of rest.

    def open(self):
        pass

    def start(self):
        self._at_rest_since = self._at_rest_since or self._clock.now()

    def stop(self):
        self._at_rest_since = None

    def read(self):
        now = self._clock.now()
        if self.at_work:
            self._at_rest_since = self._at_rest_since and now
        seconds = now - (self._at_rest_since or now)
        return Rest(seconds if self._wait else 0.0, seconds, self.at_work, math.inf)

    def with_clues(self, snapshot):
        return snapshot

    def update_box(self):
        pass


class Rank:
    """Alone on its node. Rank 0 hosts the store. It notes what it would print, and when it ends."""

    def __init__(self, simulation, rank, size, mode="proof", several_agents=False):
        self._simulation, self.client = simulation, simulation.client()
        self.script = script = Script(simulation, rank, size)
        self.reports, self.notices, self.reported_at, self.aborted_at = [], [], None, None
        self.agent_files = SimpleNamespace(retract_report=lambda: None)
        #: For how long its script works on after the error, before it fails.
        self.handler_takes, self.released_at = 0.0, None
        policy = EndingPolicy(mode)
        self.exchange = exchange = Exchange(
            self.client, size, script, _NO_NEIGHBOURS, policy.may_abort
        )
        self.sign_off = SignOff(exchange, script.snapshot, rank == 0, several_agents)
        dumps = SimpleNamespace(write_states=lambda report, own: None)
        shared = {
            "observer": script,
            "neighbours": _NO_NEIGHBOURS,
            "exchange": exchange,
            "policy": policy,
            "notices": Notices(
                self, TIMEOUT, policy.may_abort, list, simulation, lambda said: None
            ),
            "reporter": Reporter(self, dumps, script, exchange, policy, lambda report: report),
        }
        self._reporter = shared["reporter"]
        exchange.has_report = lambda: self._reporter.has_failed
        self._watchdog = Watchdog(
            signals=SimpleNamespace(got_sigterm=bool, is_sigterm_the_scripts=bool),
            local_judge=LocalJudge(node_folder=None, store_hosts=[0], **shared),
            schedule=RoundSchedule(size, False, TIMEOUT),
            sign_off=self.sign_off,
            aborter=self,
            rest=script,
            idleness=SimpleNamespace(seconds=float, seconds_quiet=float),
            releaser=self,
            on_unneeded=lambda: None,
            **shared,
        )
        exchange.on_result, exchange.on_idle = self._watchdog.deliver, self.sign_off.step

    def start(self):
        post_state(self.client, 0, self.script.snapshot())
        self._simulation.sleep(self._simulation.random.random())
        self.exchange.start()
        self._watchdog.start()

    def finish(self, timeout=TIMEOUT):
        """The script ends. The task gives whether the rank was free to go, and when it went."""

        def leave():
            self.script.status.phase = Phase.EXITED
            return self.sign_off.finish(self.sign_off.success(timeout)), self._simulation.now()

        return self._simulation.start_thread("script", leave)

    @property
    def verdicts(self):
        return [(report.kind, report.culprits) for report in self.reports]

    # In the places of the publisher, the releaser and the aborter.

    def publish(self, report, occasion):
        self.reports.append(report)
        self.reported_at = self._simulation.now()
        return report

    def say_once(self, task, event, message, **fields):
        self.notices.append(event)
        return False

    def raises(self, wait):
        return True

    can_release = raises

    def release(self, wait):
        def fail():
            self.script.status.error = Error("closed", "", [], "timeout")
            self.script.complete()
            self._simulation.sleep(self.handler_takes)
            self.script.status.phase, self.script.status.has_ended = Phase.FAILED, True
            self._reporter.tell_of_end()
            self.sign_off.finish(FAILURE)
            self.aborted_at, self.client.link.is_cut = self._simulation.now(), True

        self.released_at = self._simulation.now()
        self._simulation.start_thread("script", fail)

    def abort(self, report):
        self.aborted_at, self.client.link.is_cut = self._simulation.now(), True
        raise Ended


def start_job(simulation, size, **options):
    ranks = [Rank(simulation, rank, size, **options) for rank in range(size)]
    simulation.run([simulation.start_thread("init", rank.start) for rank in ranks])
    return ranks
