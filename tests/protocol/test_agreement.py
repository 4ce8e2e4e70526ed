"""Ranks choose one call through the store, however they are paced and whatever the store does."""

import pytest

from harness.simulation import Simulation
from safedist._job.resume.agreement import Agreement

SEEDS = range(12)


def run(seed, size, trouble=lambda simulation, clients: None, late=0.0, calls=400, timeout=600):
    """Returns the call at which each rank has stopped, or None, and the longest that one took."""
    simulation = Simulation(seed)
    clients = [simulation.client() for _ in range(size)]
    asks_at, asker = simulation.now() + simulation.random.uniform(1, 3), seed % size
    longest = [0.0]

    def train(rank):
        def wishes():
            return ["stop"] if rank == asker and simulation.now() > asks_at else []

        agreement = Agreement(clients[rank], rank, size, timeout, wishes)
        for call in range(calls):
            began = simulation.now()
            if agreement.count_call():
                return call
            longest[0] = max(longest[0], simulation.now() - began)
            simulation.sleep(simulation.random.uniform(0.05, 0.15))
        return None

    tasks = [
        simulation.start_thread(f"rank {rank}", lambda rank=rank: train(rank), late * (rank == 1))
        for rank in range(size)
    ]
    simulation.start_thread("trouble", lambda: trouble(simulation, clients))
    try:
        return simulation.run(tasks), longest[0]
    finally:
        simulation.close()


@pytest.mark.parametrize("seed", SEEDS)
def test_all_stop_at_the_same_call(seed):
    stops, longest = run(seed, 2 + seed % 4)
    assert len(set(stops)) == 1 and stops[0] < 60 and longest < 1.5


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_round_that_a_rank_misses_is_called_off_and_tried_again(seed):
    stops, longest = run(seed, 2, late=10)
    assert len(set(stops)) == 1 and stops[0] is not None and longest < 6


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_all_stop_also_with_a_timeout_of_one_second(seed):
    stops, _ = run(seed, 2, timeout=1)
    assert len(set(stops)) == 1 and stops[0] is not None


@pytest.mark.parametrize("fault", ["is_cut", "hangs"])
@pytest.mark.parametrize("seed", SEEDS[:4])
def test_no_rank_stops_or_waits_for_long_if_one_has_lost_the_store(seed, fault):
    def trouble(simulation, clients):
        simulation.sleep(0.9)
        setattr(clients[0].link, fault, True)

    stops, longest = run(seed, 3, trouble, calls=100)
    assert stops == [None] * 3 and longest < 12


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_all_stop_at_one_call_after_the_store_has_hung_in_the_middle_of_a_round(seed):
    def trouble(simulation, clients):
        while not any(n for key, n in simulation.counters.items() if key.endswith("answers")):
            simulation.sleep(0.001)
        for hangs in (True, False):
            for client in clients:
                client.link.hangs = hangs
            simulation.sleep(15)

    stops, longest = run(seed, 3, trouble, calls=600)
    assert len(set(stops)) == 1 and stops[0] is not None and longest < 12
