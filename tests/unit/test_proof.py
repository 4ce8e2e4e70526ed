"""The proof and the door, on random states, against the plainest statement of each."""

from random import Random

from safedist._core.ending import door_for
from safedist._core.proof import claim, endless, prove
from safedist._core.state import Count, Demand, Need, Pending, State

SEEDS = range(1500)


def random_job(random):
    ranks = range(random.randint(1, 6))

    def demand():
        peers = frozenset(random.sample(ranks, random.randint(1, len(ranks))))
        needs = tuple(
            Need(channel, random.randint(1, 3), random.random() < 0.7, peer)
            for channel in random.sample("ab", random.randint(0, 2))
            for peer in [random.choice([None, None, None, random.choice(ranks)])]
        )
        spare = random.choice([0, 0, 0, 1, 2])
        return Demand("group", peers, needs, spare, random.random() < 0.3, random.random() < 0.05)

    def count():
        least = random.randint(0, 2)
        return Count(least, random.choice([least, least, least + 1, None]))

    def state():
        counts = {"a": count(), "b": count()}
        waits = tuple(
            Pending(
                random.choice(demands),
                key=str(number),
                holds=random.random() < 0.7,
                is_all_it_does=random.random() < 0.6,
                remaining=random.choice([None, 5.0, 50.0, -1.0]),
            )
            for number in range(random.choice([0, 1, 1, 1, 2]))
        )
        is_gone = random.random() < 0.15
        has_died, is_quiet = is_gone and random.random() < 0.5, random.random() < 0.6
        return State(lambda group, channel: counts[channel], waits, is_gone, has_died, is_quiet)

    demands = [demand() for _ in range(random.randint(1, 5))]
    return {rank: state() for rank in ranks}


def is_missing(job, rank, demand):
    if demand.is_unfinished and job[rank].has_died:
        return True
    for need in (need for need in demand.needs if need.peer in (None, rank)):
        least, most = job[rank].issued(demand.group, need.channel)
        if most is not None and most < need.place:
            return True
        if need.suffices and least >= need.place:
            return False
    return False


def naive_endless(job):
    def waits_given(lost):
        def never_ends(demand):
            lacking = [rank for rank in demand.peers & lost if is_missing(job, rank, demand)]
            return demand.is_hopeless or len(lacking) > demand.spare

        return {(r, w) for r, state in job.items() for w in state.waits if never_ends(w.demand)}

    gone, lost = {rank for rank, state in job.items() if state.is_gone}, set(job)
    for _ in job:  # the largest set of ranks that hold each other
        lost = gone | {rank for rank, wait in waits_given(lost) if wait.holds}
    for _ in job:  # and the smallest that those drag along
        lost |= {rank for rank, wait in waits_given(lost) if wait.is_all_it_does}
    return waits_given(lost)


def test_endless_is_the_naive_fixpoint():
    hanging = 0
    for seed in SEEDS:
        job = random_job(Random(seed))
        found = {(rank, wait) for rank, waits in endless(job).items() for wait in waits}
        assert found == naive_endless(job), seed
        hanging += bool(found)
    assert 0.2 < hanging / len(SEEDS) < 0.8, "the states are too alike for the test to mean much"


def test_a_proof_has_only_waits_that_the_look_before_has_found_unchanged():
    for seed in SEEDS:
        random = Random(seed)
        job = random_job(random)
        assert prove(job, frozenset()) is None, seed
        assert bool(prove(job, claim(job))) == bool(claim(job)), seed
        moved, change = random.choice(list(job)), {random.choice(["key", "counts"]): "another"}
        waits = tuple(wait._replace(**change) for wait in job[moved].waits)
        proof = prove({**job, moved: job[moved]._replace(waits=waits)}, claim(job))
        assert proof is None or moved not in proof.waits, seed


def test_the_door_opens_only_when_every_rank_is_blocked_for_good_or_gone_and_quiet():
    opened = 0
    for seed in SEEDS:
        job = random_job(Random(seed))
        proof = prove(job, claim(job))
        if door := proof and door_for(proof, job):
            waits = naive_endless(job)
            done = {rank for rank, wait in waits if wait.is_all_it_does}
            done |= {rank for rank, state in job.items() if state.is_gone and state.is_quiet}
            assert door.awaited == sorted(job.keys() - done), seed
            limits = [max(wait.remaining, 0) for _, wait in waits if wait.remaining is not None]
            assert door.seconds_left == min(limits), seed
            opened += not door.awaited
    assert opened > 20
