"""Simulated jobs that cannot finish: whom the real sources lead to, and when they may be ended."""

from random import Random

import pytest

from harness.made_up_states import judge_twice
from harness.simulator.programs import RELEASES, Step, healthy_programs
from harness.simulator.rank import TIMEOUT
from harness.simulator.simulation import Simulation
from harness.simulator.stand_ins import standing_in
from safedist._base.ranks import unpack_ranks
from safedist._core.snapshot import WORLD, Presence
from safedist._findings.judge import judge

SEEDS = range(3)
ON_HOST = [name for name, release in RELEASES.items() if not release.is_on_device]
#: Without a recorder, nothing shows that a GPU has not finished a call.
WITH_EVIDENCE = [*ON_HOST, "nccl", "nccl with hooks"]
RIGHT = [Step("all_reduce"), Step("barrier", "twin")]
#: What the culprit does in place of that, and the verdict.
FAULTS = {
    "hang": ([Step("hang")], "rank-stuck"),
    "leave": ([], "rank-exited"),
    "operation": ([Step("all_gather")], "collective-mismatch"),
    "size": ([Step("all_reduce", size=2)], "collective-mismatch"),
    "order": (RIGHT[::-1], "deadlock"),
}


@pytest.fixture(autouse=True)
def _standing_in():
    with standing_in():
        yield


def plant(release, seed, wrong, right=RIGHT):
    """A job at its standstill, in which one rank has done `wrong` after a healthy beginning."""
    random = Random(f"{release} {wrong} {seed}")
    ranks = random.randint(3, 4)
    groups, before = healthy_programs(random, RELEASES[release], ranks, random.randint(0, 6))
    groups["twin"], culprit = groups[WORLD], random.randrange(ranks)
    programs = [
        [*program, *(wrong if rank == culprit else right), Step("synchronize")]
        for rank, program in enumerate(before)
    ]
    return Simulation(RELEASES[release], groups, programs).run_to_standstill(random), culprit


def two_looks(simulation):
    first = judge(simulation.look(after=15), earlier=frozenset())
    return first, judge(simulation.look(after=3), earlier=first.claimed())


def ended(verdict):
    return set().union(*map(unpack_ranks, verdict.ending.values()))


@pytest.mark.parametrize("release", WITH_EVIDENCE)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_blamed_on_its_rank(fault, release):
    wrong, kind = FAULTS[fault]
    # Two looks cannot see in which order a GPU runs the calls of two groups.
    is_provable = fault != "hang" and (fault != "order" or release in ON_HOST)
    for seed in SEEDS:
        simulation, culprit = plant(release, seed, wrong)
        first, second = two_looks(simulation)
        assert (first.report, first.ending, second.overdue) == (None, {}, False), seed
        assert bool(second.report) == bool(second.ending) == is_provable, seed
        if is_provable:
            assert (second.report.kind, second.report.culprits) == (kind, [culprit]), seed
            assert ended(second) == {r.number for r in simulation.ranks if not r.is_finished}, seed
        late = judge(simulation.look(after=TIMEOUT), earlier=second.claimed())
        assert (late.report.kind, late.report.culprits) == (kind, [culprit]), seed
        assert late.overdue, seed


@pytest.mark.parametrize("release", WITH_EVIDENCE)
@pytest.mark.parametrize("fault", ["hang", "leave"])
@pytest.mark.parametrize("step", [Step("ddp", size=2), Step("all_gather", is_from_cpp=True)])
def test_a_rank_that_is_missed_in_a_call_from_cpp_is_blamed(step, fault, release):
    if step.is_from_cpp and not RELEASES[release].has_counter:
        pytest.skip("that torch has no functional collectives")
    wrong, kind = FAULTS[fault]
    simulation, culprit = plant(release, 0, wrong, right=[step])
    second = two_looks(simulation)[1]
    # The stand-in for a flight recorder names no operation, and not every one needs all members.
    is_provable = fault == "leave" and (RELEASES[release].has_hooks or not step.is_from_cpp)
    assert (second.report and second.report.culprits) == ([culprit] if is_provable else None)
    report = judge(simulation.look(after=TIMEOUT), earlier=second.claimed()).report
    assert (report.kind, report.culprits) == (kind, [culprit])


@pytest.mark.parametrize("release", WITH_EVIDENCE)
def test_a_rank_that_hangs_or_freezes_anywhere_is_the_only_one_blamed(release):
    for seed in range(8):
        random = Random(f"{release} {seed}")
        ranks = random.randint(2, 5)
        groups, programs = healthy_programs(random, RELEASES[release], ranks, 8)
        programs = [[*program, Step("barrier"), Step("synchronize")] for program in programs]
        culprit = random.randrange(ranks)
        anywhere = [n for n, step in enumerate(programs[culprit][:-1]) if step.op != "wait"]
        programs[culprit].insert(random.choice(anywhere), Step("hang"))
        simulation = Simulation(RELEASES[release], groups, programs).run_to_standstill(random)
        assert not judge(simulation.look(after=TIMEOUT - 10)).claim, seed
        states = simulation.look(after=20)
        report = judge(states, earlier=frozenset()).report
        assert (report.kind, report.culprits) == ("rank-stuck", [culprit]), seed
        states[culprit] = simulation.ranks[culprit].from_box(Presence.SILENT)
        # On a GPU, a rank that cannot speak may be waiting with the GIL held.
        allowed = [[culprit]] if release in ON_HOST else [[culprit], []]
        assert judge(states, earlier=frozenset()).report.culprits in allowed, seed


@pytest.mark.parametrize("release", WITH_EVIDENCE)
@pytest.mark.parametrize("fault", ["leave", "operation"])
def test_no_proof_ends_a_job_while_any_rank_is_at_work(fault, release):
    simulation, culprit = plant(release, 0, FAULTS[fault][0])
    claim = judge(simulation.look(after=15), earlier=frozenset()).claimed()
    for rank in simulation.ranks:
        rank.at_work = "thread saver"
        verdict = judge(simulation.look(after=3), earlier=claim)
        assert (verdict.report.culprits, verdict.ending) == ([culprit], {}), rank.number
        assert "thread saver" in verdict.put_off.text, rank.number
        rank.at_work = ""
    assert judge(simulation.look(after=3), earlier=claim).ending


@pytest.mark.parametrize("release", ON_HOST)
def test_a_rank_that_does_not_wait_keeps_the_door_shut(release):
    programs = [[Step("recv", other=1)], [Step("recv", other=0)], [Step("hang")]]
    simulation = Simulation(RELEASES[release], {WORLD: [0, 1, 2]}, programs)
    second = two_looks(simulation.run_to_standstill(Random(0)))[1]
    assert (second.report.kind, second.ending) == ("deadlock", {})


@pytest.mark.parametrize("release", RELEASES)
def test_whatever_is_scrambled_only_ranks_that_never_finish_are_claimed(release):
    proofs = 0
    for seed in range(14):
        random = Random(f"{release} {seed}")
        groups, programs = healthy_programs(random, RELEASES[release], random.randint(2, 3), 5)
        program = random.choice(programs)
        calls = [n for n, step in enumerate(program) if step.op not in ("wait", "synchronize")]
        if calls:
            program.insert(random.choice(calls), program.pop(random.choice(calls)))
        simulation, claimed = Simulation(RELEASES[release], groups, programs), set()
        for _ in simulation.run(random):
            if random.random() < 0.03 and not any(rank.is_issuing for rank in simulation.ranks):
                claimed |= judge_twice(simulation.look(after=15)).claimed()
        claimed |= judge_twice(simulation.look(after=15)).claimed()
        # Some ranks get through a broadcast that another fails to join. The job hangs all the same.
        assert not claimed or not all(rank.is_finished for rank in simulation.ranks), seed
        proofs += bool(claimed)
    assert proofs or release not in WITH_EVIDENCE, "no program hangs, so the test means nothing"


@pytest.mark.parametrize("release", ON_HOST)
def test_a_wait_that_cannot_be_made_to_raise_keeps_the_door_shut(release):
    programs = [[], [Step("recv")]]
    simulation = Simulation(RELEASES[release], {WORLD: [0, 1]}, programs)
    second = two_looks(simulation.run_to_standstill(Random(0)))[1]
    assert (second.report.kind, second.ending) == ("rank-exited", {})
