"""Jobs of up to 16,384 simulated ranks: python benchmarks/scale.py

The judge, the roll call, the model check and the exit wait are safedist's real code. A round
and the calls at rest run on a real TCPStore, with a second process answering for the ranks. The
other calls are counted in a simulation.
"""

import dataclasses
import heapq
import itertools
import multiprocessing
import threading
import time
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

from common import free_port, show

from safedist._base.codec import to_json
from safedist._base.frames import Frame
from safedist._base.store import StoreClient
from safedist._base.timing import EVENT_PERIOD
from safedist._core import channels, history
from safedist._core.snapshot import WORLD, Call, Evidence, Phase, Position, Snapshot, Wait
from safedist._core.state import Count, Need
from safedist._findings.judge import judge
from safedist._findings.model.manifest import Manifest
from safedist._findings.startup.checkin import CheckIn
from safedist._job.start.rollcall import RollCall
from safedist._job.watchdog.digests import DigestCheck
from safedist._job.watchdog.exchange import Exchange
from safedist._job.watchdog.pace import PaceCheck
from safedist._job.watchdog.rounds import Round, encode_state, post_state
from safedist._job.watchdog.sign_off import SignOff
from safedist._job.wrap.check import Comparison
from safedist._record.calls.groups import Group
from safedist._system.torch.stores import tcp_store

SIZES = (1024, 4096, 16384)
FAULTS = ("rank-stuck", "collective-mismatch")
CULPRIT = 777


def connect(port, serve=False):
    return tcp_store("127.0.0.1", port, serve, timedelta(seconds=60))


def state_of(rank, size, fault):
    """A rank of an ordinary training loop, with a full history and a deep stack."""
    frames = [
        Frame("engine.py", 40 + n, "train_one_epoch", "loss = step(batch)") for n in range(30)
    ]
    is_stuck, is_odd = (rank == CULPRIT and fault == kind for kind in FAULTS)
    last = 9624 - is_stuck
    signatures = ["all_reduce float32[65536]"] * 31 + [
        "barrier" if is_odd else "all_reduce float32[1]"
    ]
    calls = [
        Call(text.split()[0], WORLD, n, "returned", 1.0, site=frames[0], position=n, signature=text)
        for n, text in enumerate(signatures, last - 31)
    ]
    at = Position(f"0-{size - 1}", "gloo", last, 4812, 600, recent=history.pack(calls))
    compared = channels.COLLECTIVES, channels.CALLS
    at.issued = dict.fromkeys(compared, Count.exactly(last))
    waited = 600.0 if fault == "rank-stuck" else 1.0
    wait = Wait(
        "key",
        WORLD,
        calls[-1].op,
        Evidence.BLOCKED,
        waited,
        600,
        last,
        frames=frames[:3],
        blocks_script=True,
    )
    wait = dataclasses.replace(wait, signature=signatures[-1], span=Count.exactly(last))
    wait.needs = [Need(channel, last) for channel in compared]
    state = Snapshot(rank, "node", 1, positions={WORLD: at}, frames=frames[:3], calls=calls[-20:])
    return dataclasses.replace(state, waits=[] if is_stuck else [wait], threads={"main": frames})


def answer_for_all(port, size, fault, ready, begin):
    """Answer as real ranks do: spread over EVENT_PERIOD, and slow to send details."""
    store = connect(port)
    client = StoreClient(store, "", is_append_only=False)
    usual = to_json(encode_state(1, state_of(0, size, fault).outline(), []))
    ready.set()
    begin.wait()
    began = time.monotonic()
    for rank in range(size):
        if rank == CULPRIT:
            post_state(client, 1, state_of(rank, size, fault))
        else:
            store.set(f"state/{rank}", usual)
        if rank % 64 == 63:
            client.add("answers/1", 64)
            time.sleep(max(began + EVENT_PERIOD * rank / size - time.monotonic(), 0))
    while not client.read_counter("stage/1"):
        time.sleep(0.01)
    time.sleep(min(size / 8000, 1))
    for rank in client.get_existing("wanted/1")["ranks"]:
        client.publish(f"details/1/{rank}", state_of(rank, size, fault))


def first_look(size, fault):
    """What the round before has claimed."""
    usual = state_of(0, size, fault).outline()
    states = [dataclasses.replace(usual, rank=rank) for rank in range(size)]
    states[CULPRIT] = state_of(CULPRIT, size, fault).outline()
    return judge(states, earlier=frozenset()).claimed()


def one_round(size, fault):
    """Of the round that confirms a fault: its seconds, the judge's CPU seconds, and the report."""
    port, context = free_port(), multiprocessing.get_context("spawn")
    server, ready, begin = connect(port, serve=True), context.Event(), context.Event()
    client = StoreClient(connect(port), "", is_append_only=False)
    for rank in range(size):
        post_state(client, 0, Snapshot(rank))
    earlier = first_look(size, fault)
    ranks = context.Process(target=answer_for_all, args=(port, size, fault, ready, begin))
    ranks.start()
    ready.wait()
    begin.set()
    began, cpu = time.monotonic(), time.thread_time()
    this_round = Round(client, 1, size, earlier)
    this_round.gather(size, list)
    verdict = this_round.complete(this_round.judge(state_of(0, size, fault)), False, lambda _: None)
    this_round.announce(verdict)
    seconds, cpu = time.monotonic() - began, time.thread_time() - cpu
    ranks.join()
    del server
    assert (verdict.report.kind, verdict.report.culprits) == (fault, [CULPRIT])
    return seconds, cpu, verdict.report


class Counting:
    def __init__(self, store):
        self._store, self.calls = store, 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self._store, name)


class Simulation:
    """Runs ranks as threads, one at a time on a made-up clock, against a store in memory."""

    CALL_SECONDS = 25e-6

    def __init__(self):
        self.now, self.calls = 0.0, 0
        self._values, self._counts = {}, Counter()
        self._sleepers, self._order = [], itertools.count()

    def set(self, key, value):
        self._values[key] = self._serve(value)

    def get(self, key):
        return self._serve(self._values[key])

    def add(self, key, amount):
        self._counts[key] += amount
        return self._serve(self._counts[key])

    def run(self, tasks):
        """`tasks` are pairs of a starting time and a function."""
        threading.stack_size(256 * 1024)
        threads = [
            threading.Thread(target=self._live, args=[self._alarm(at), task]) for at, task in tasks
        ]
        for thread in threads:
            thread.start()
        with mock.patch.multiple(time, monotonic=lambda: self.now, sleep=self._sleep):
            self._wake_next()
            for thread in threads:
                thread.join()

    def _serve(self, result):
        self.now, self.calls = self.now + self.CALL_SECONDS, self.calls + 1
        return result

    def _alarm(self, at):
        lock = threading.Lock()
        lock.acquire()
        heapq.heappush(self._sleepers, (at, next(self._order), lock))
        return lock

    def _live(self, alarm, task):
        alarm.acquire()
        try:
            task()
        finally:
            self._wake_next()

    def _sleep(self, seconds):
        alarm = self._alarm(self.now + seconds)
        self._wake_next()
        alarm.acquire()

    def _wake_next(self):
        if self._sleepers:
            at, _, lock = heapq.heappop(self._sleepers)
            self.now = max(self.now, at)
            lock.release()


def exchange_for(rank, size, store):
    state = Snapshot(rank, phase=Phase.EXITED)
    observer = SimpleNamespace(status=state)
    return Exchange(
        StoreClient(store, "", is_append_only=False), size, observer, None, may_abort=False
    )


class PostedPace:
    """In the place of a rank's own pace, in a job that has run for one window."""

    slice_seconds = 10.0

    def __init__(self):
        self.timeline, self._began = self, time.monotonic()

    @property
    def count(self):
        return 6 + int((time.monotonic() - self._began) / self.slice_seconds)

    def summary(self):
        return {}


def calls_at_rest(size, sample=64, seconds=30):
    """A sample of the ranks of a job that trains, on a real store."""
    port = free_port()
    server = connect(port, serve=True)
    group = Group(WORLD, range(size), 600)
    recorder = SimpleNamespace(groups=SimpleNamespace(all=lambda: [group]), open_calls=list)
    stores, exchanges = [Counting(connect(port)) for _ in range(sample)], []
    for rank, store in enumerate(stores):
        exchange = exchange_for(rank, size, store)
        digests = DigestCheck(exchange.client, rank, recorder, print)
        pace = PaceCheck(exchange.client, rank, size, PostedPace(), print)
        exchange.on_idle = lambda digests=digests, pace=pace: (digests.step(), pace.step())
        exchange.start()
        exchanges.append(exchange)

    def train(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            group.calls += 1
            group.checkpoints[group.calls & -group.calls] = group.calls, group.calls, 0
            time.sleep(0.1)
        return time.monotonic(), sum(store.calls for store in stores)

    (began, before), (ended, after) = train(10), train(seconds)
    for exchange in exchanges:
        exchange.stop()
    del server
    return (after - before) / (ended - began) / sample


def roll_call(rank, size, store):
    client = StoreClient(store, "", is_append_only=False)
    call = RollCall(CheckIn(rank, size, f"node-{rank // 8}", 1), "", 600, lambda token: client)
    assert call.attend(client, may_lead=True).report is None


def model_check(rank, size, store):
    comparison = Comparison(
        StoreClient(store, "", is_append_only=False), "model", range(size), rank, float
    )
    assert comparison.run(Manifest([], {}), "", "", dict) is None


def exit_wait(rank, size, store):
    exchange = exchange_for(rank, size, store)
    state = Snapshot(rank, phase=Phase.EXITED)
    sign_off = SignOff(exchange, lambda: state, hosts_store=rank == 0, several_agents=True)
    exchange.on_idle = sign_off.step
    sign_off.announce(sign_off.success(600))
    # The store thread's loop runs right here, so that a rank is one thread.
    exchange._worker._wake = SimpleNamespace(clear=int, set=int, wait=time.sleep)
    exchange._worker._run()
    assert sign_off.may_exit.is_set()


def calls_per_rank(phase, size):
    """The ranks come to `phase` evenly over ten seconds, whatever their number."""
    simulation, finished = Simulation(), []

    def task(rank):
        return lambda: finished.append(phase(rank, size, simulation))

    simulation.run([(10 * rank / size, task(rank)) for rank in range(size)])
    assert len(finished) == size
    return simulation.calls / size


def main():
    print(f"Figures in a row are for {', '.join(f'{size:,}' for size in SIZES)} ranks.")
    show("Store calls per rank and second at rest", f"{calls_at_rest(SIZES[-1]):.2f}", "1")
    for fault in FAULTS:
        seconds, cpu, reports = zip(*(one_round(size, fault) for size in SIZES))
        show(f"{fault}: gathering and judging, s", row(seconds, ".1f"), "5")
        per_rank = [used / size * 1e6 for used, size in zip(cpu, SIZES)]
        show(f"{fault}: the judge's CPU per rank, us", row(per_rank, ".0f"), "no growth")
        show(f"{fault}: console lines", row([len(str(r).splitlines()) for r in reports], "d"), "40")
    for phase in (roll_call, model_check, exit_wait):
        calls = [calls_per_rank(phase, size) for size in SIZES]
        show(
            f"Store calls per rank in the {phase.__name__.replace('_', ' ')}",
            row(calls, ".0f"),
            "no growth",
        )


def row(values, style):
    return " / ".join(format(value, style) for value in values)


if __name__ == "__main__":
    main()
