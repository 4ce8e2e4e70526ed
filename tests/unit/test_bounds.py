"""Healthy programs: every source's bounds hold the truth, and no states of theirs give a claim."""

from dataclasses import replace
from functools import lru_cache
from random import Random
from typing import NamedTuple

import pytest

from harness.made_up_states import judge_twice
from harness.simulator.programs import RELEASES, healthy_programs
from harness.simulator.simulation import Simulation
from harness.simulator.stand_ins import standing_in
from safedist._core import channels
from safedist._core.snapshot import DDP_BACKWARD, POINT_TO_POINT, Presence, Snapshot
from safedist._core.state import Count
from safedist._core.waits.demands import demand_of
from safedist._findings.case import Case

SEEDS = range(10)
STATES_OF_RANK = 8


class Sighting(NamedTuple):
    """A rank's state from one source, with the truth of that moment."""

    snapshot: Snapshot
    #: By group and channel: the calls that the backend has taken, and those the script has begun.
    truth: dict
    #: The call that the rank was in, or had made last.
    index: int
    moment: int


def sight(simulation, rank, presence):
    snapshot = rank.snapshot() if presence == Presence.LIVE else rank.from_box(presence)
    backend, truth = simulation.backend, {}
    for name, group in rank.groups.items():
        # A black box may lack a group on which no call has been made yet.
        listed = getattr(snapshot.positions.get(group.name), "issued", ())
        for channel in backend.channels_of(rank.number, name).union(listed):
            key = rank.number, name, channel
            truth[group.name, channel] = backend.taken(*key), backend.begun[key]
    return Sighting(snapshot, truth, rank.latest_call, backend.now())


@lru_cache(maxsize=None)
def healthy_run(release, seed):
    """The finished simulation, and each rank's sightings from all along it."""
    random = Random(f"{release} {seed}")
    groups, programs = healthy_programs(random, RELEASES[release], random.randint(2, 4), 12)
    share = STATES_OF_RANK / (3 * sum(map(len, programs)) / len(programs))
    with standing_in():
        simulation = Simulation(RELEASES[release], groups, programs)
        sightings = [[] for _ in programs]
        for _ in simulation.run(random):
            rank = random.choice(simulation.ranks)
            if random.random() < 0.02:
                rank.update_box()
            if random.random() < share and not rank.is_finished:
                if not rank.is_issuing and random.random() < 0.8:
                    rank.stand_still(60)
                presences = [
                    random.choice([Presence.SILENT, Presence.SILENT, Presence.DEAD]),
                    *[Presence.LIVE] * random.randint(0, 1),
                ]
                sightings[rank.number] += [sight(simulation, rank, p) for p in presences]
        assert all(rank.is_finished for rank in simulation.ranks), seed
        for rank in simulation.ranks:
            sightings[rank.number].append(sight(simulation, rank, Presence.LIVE))
    return simulation, sightings


@pytest.fixture(params=RELEASES)
def runs(request):
    return [(seed, *healthy_run(request.param, seed)) for seed in SEEDS]


def test_every_count_lies_within_its_bounds(runs):
    for seed, _, sightings in runs:
        for snapshot, truth, *_ in (sighting for own in sightings for sighting in own):
            for (group, channel), (taken, begun) in truth.items():
                count = snapshot.issued(group, channel)
                where = seed, snapshot.rank, snapshot.presence, group, channel
                assert count.least <= begun and not count.is_below(taken), where


def work_behind(simulation, sighting, wait):
    """The last of the backend's calls that a wait is for, if the rank ever issued it."""
    rank, group = simulation.ranks[sighting.snapshot.rank], simulation.names[wait.group]
    if wait.op in POINT_TO_POINT:
        return rank.works[int(wait.key.rpartition("/")[2]) or sighting.index]
    if wait.number:
        return rank.works[group, wait.number]
    works = simulation.backend.collectives[rank.number, group]
    if wait.op == DDP_BACKWARD and wait.span.most is None:
        # A black box knows only where the step began.
        step = sighting.snapshot.positions[wait.group].steps
        return rank.last_buckets.get((group, step))
    place = wait.span.most or sighting.truth.get((wait.group, channels.COLLECTIVES), [0])[0]
    return works[place - 1] if 0 < place <= len(works) else None


def test_no_wait_asks_for_more_than_its_call_has_needed(runs):
    checked = 0
    for seed, simulation, sightings in runs:
        for sighting in (sighting for own in sightings for sighting in own):
            waiter = sighting.snapshot
            for wait in waiter.waits if not waiter.gone else ():
                work = work_behind(simulation, sighting, wait)
                if work is None or not work.completed_at:
                    continue
                group, taken = simulation.names[wait.group], simulation.backend.taken
                members = simulation.ranks[waiter.rank].groups[group].members
                members = members if wait.peer is None else [waiter.rank, wait.peer]
                demand = demand_of(waiter, wait, frozenset(members))
                # Each need has to hold alone, since wide bounds can leave any of them to decide.
                peers = demand.peers - {waiter.rank}
                ended_at = max(work.completed_at, sighting.moment)
                lacking = {
                    peer
                    for peer in peers
                    for need in demand.needs
                    if need.peer in (None, peer)
                    if taken(peer, group, need.channel, by=ended_at) < need.place
                }
                assert len(lacking) <= demand.spare, (seed, waiter.rank, waiter.presence, wait)
                checked += bool(peers and demand.needs)
    assert checked > 50, "too few waits were seen for the test to mean anything"


def widened(snapshot, random):
    def widen(count):
        most = count.most is not None and random.random() < 0.7
        return Count(
            random.randint(0, count.least), count.most + random.randint(0, 1) if most else None
        )

    positions = {
        name: replace(
            at,
            issued={c: widen(n) if random.random() < 0.4 else n for c, n in at.issued.items()},
            unlisted_transfers=widen(at.unlisted_transfers),
        )
        for name, at in snapshot.positions.items()
    }
    return replace(snapshot, positions=positions)


def test_no_states_of_any_moments_give_a_claim(runs):
    for seed, _, sightings in runs:
        random = Random(seed)
        alive = [
            [s.snapshot for s in own if s.snapshot.presence != Presence.DEAD] for own in sightings
        ]
        for number in range(30):
            states = [random.choice([*own, own[-1]]) for own in alive]
            if number % 2:
                states = [widened(state, random) for state in states]
            assert not Case(states, None).claim, (seed, number)
            if number < 6:
                verdict = judge_twice(states)
                assert (verdict.report, verdict.ending) == (None, {}), (seed, number)
