"""The roll call, among simulated processes."""

import itertools

import pytest

from safedist._base.store import StoreLostError
from safedist._findings.startup.checkin import CheckIn, Problem, Setup
from safedist._job.start import rollcall
from safedist._job.start.rollcall import ANSWER_GRACE, RollCall, wait_for_readers

TIMEOUT = 20.0
_pids = itertools.count(100)


class Process:
    """Attends the roll call `after` some seconds, or else at a random moment of the first one."""

    def __init__(self, simulation, rank, size, after=None, timeout=TIMEOUT, host="a", **facts):
        self.me = CheckIn(rank, size, host, next(_pids), **facts)
        self.client = simulation.client()
        self.answer = self.error = None

        def attend():
            self.call = RollCall(self.me, "job", timeout, self.keys_of, simulation)
            try:
                self.answer = self.call.attend(self.client, may_lead=True)
            except StoreLostError as error:
                self.error = error
            self.waited = self.call.waited

        after = simulation.random.random() if after is None else after
        self.task = simulation.start_thread(f"rank {rank}", attend, after)

    def keys_of(self, token):
        return self.client.with_prefix(f"{token}/")

    @property
    def verdict(self):
        report = self.answer.report
        return report and (report.kind, report.culprits)


def finish(simulation, processes):
    simulation.run([process.task for process in processes])
    return processes


def token_of(processes):
    """Checks that they have all been admitted to the same job."""
    assert [process.verdict for process in processes] == [None] * len(processes)
    (token,) = {process.answer.token for process in processes}
    assert token
    return token


def run_job(simulation, size, **options):
    return token_of(
        finish(simulation, [Process(simulation, rank, size, **options) for rank in range(size)])
    )


def test_ranks_come_in_any_order_and_learn_who_shares_their_host(simulation):
    hosts = ["a", "b/1", "a", "b:1", "b/1"]  # two of them have the same store key
    job = [Process(simulation, rank, 5, host=host) for rank, host in enumerate(hosts)]
    token = token_of(finish(simulation, job))
    assert [p.answer.on_host for p in job] == [[0, 2], [1, 4], [0, 2], [3], [1, 4]]
    assert max(p.waited for p in job) < 3
    assert all(f"{token}/state/{rank}" in simulation.values for rank in range(5))


def test_a_missing_rank_is_named_while_they_wait_and_at_the_timeout(simulation):
    job = [Process(simulation, rank, 4) for rank in (0, 1, 3)]
    simulation.run(5)
    assert {p.call.obstacle for p in job} == {"rank 2 has not checked in"}
    finish(simulation, job)
    assert [p.verdict for p in job] == [("init-incomplete", [2])] * 3
    assert all(TIMEOUT - 1 <= p.waited < TIMEOUT + ANSWER_GRACE for p in job)


def test_the_first_timeout_to_run_out_ends_the_roll_call(simulation):
    job = [Process(simulation, 0, 3, timeout=500), Process(simulation, 1, 3, timeout=5)]
    assert [p.verdict for p in finish(simulation, job)] == [("init-incomplete", [2])] * 2
    assert job[0].waited < 10


@pytest.mark.parametrize("twin", [0, 1])
def test_twins_are_refused_on_every_rank_long_before_the_timeout(simulation, twin):
    job = [Process(simulation, rank, 3, timeout=500) for rank in (0, 1, twin)]
    assert [p.verdict for p in finish(simulation, job)] == [("bad-config", [twin])] * 3
    assert max(p.waited for p in job) < 10


def test_differing_world_sizes_are_blamed_on_the_minority(simulation):
    job = [Process(simulation, rank, size, timeout=500) for rank, size in enumerate([3, 4, 3])]
    assert [p.verdict for p in finish(simulation, job)] == [("bad-config", [1])] * 3
    assert max(p.waited for p in job) < 10


def test_a_rank_that_cannot_work_is_refused_without_waiting_for_a_missing_one(simulation):
    broken = Setup(problems=[Problem("interface", True, "it has no eth9", "", "")])
    job = [Process(simulation, 0, 3), Process(simulation, 1, 3, setup=broken)]
    assert [p.verdict for p in finish(simulation, job)] == [("bad-config", [1])] * 2
    assert job[0].waited < TIMEOUT / 2


def test_a_rank_that_died_after_checking_in_is_no_twin_of_its_successor(simulation):
    leader, dead = Process(simulation, 0, 3), Process(simulation, 1, 3)
    simulation.run(3)
    dead.call.is_abandoned = True
    job = [leader, Process(simulation, 1, 3, after=1), Process(simulation, 2, 3, after=3)]
    token_of(finish(simulation, job))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_leftover_of_an_earlier_attempt_is_sent_away_and_the_job_goes_on(simulation, rank):
    leftover = Process(simulation, rank, 3, agent=0, restarts=0)
    job = [Process(simulation, r, 3, agent=0, restarts=1) for r in (0, 1)]
    job.append(Process(simulation, 2, 3, after=8, agent=0, restarts=1))
    simulation.run(7)
    assert "left over from an earlier attempt" in leftover.answer.report.summary
    token_of(finish(simulation, job))


def test_restart_counts_of_different_agents_are_not_compared(simulation):
    job = [Process(simulation, rank, 2, agent=rank, restarts=rank) for rank in range(2)]
    token_of(finish(simulation, job))


def test_a_second_roll_call_on_the_same_store_gets_fresh_keys(simulation):
    first = run_job(simulation, 3)
    job = [Process(simulation, rank, 3, after=0 if rank else 2) for rank in range(3)]
    assert token_of(finish(simulation, job)) != first


def test_the_failure_of_an_earlier_roll_call_is_not_taken_for_this_ones(simulation):
    finish(simulation, [Process(simulation, rank, 3, timeout=3) for rank in range(2)])
    job = [Process(simulation, rank, 3, after=0 if rank else 2) for rank in range(3)]
    token_of(finish(simulation, job))


@pytest.mark.parametrize("is_running", [True, False])
def test_a_latecomer_is_refused_only_if_the_job_shows_life(simulation, monkeypatch, is_running):
    token = run_job(simulation, 2)
    monkeypatch.setattr(rollcall, "_own_jobs", set())  # it is another process
    late = Process(simulation, 1, 2)
    simulation.run(3)
    assert simulation.counters[f"{token}/events"], "it has not asked the job"
    if is_running:
        simulation.counters[f"{token}/alive/1"] += 1
    finish(simulation, [late])
    if is_running:
        assert "another process is its rank 1" in late.answer.report.summary
    else:
        assert late.answer is None and "closed without this rank" in late.call.obstacle


def test_a_rank_0_that_comes_just_after_the_others_timeout_still_starts_the_job(simulation):
    job = [Process(simulation, rank, 3, after=0 if rank else TIMEOUT + 0.2) for rank in range(3)]
    token_of(finish(simulation, job))


def test_without_rank_0_the_others_give_up(simulation):
    (alone,) = finish(simulation, [Process(simulation, 1, 2)])
    assert alone.answer is None and alone.call.obstacle == "rank 0 has not opened the roll call"
    assert TIMEOUT + ANSWER_GRACE <= alone.waited < TIMEOUT + ANSWER_GRACE + 2


def test_a_lost_store_is_raised_at_once_and_new_connections_can_try_again(simulation):
    job = [Process(simulation, rank, 3) for rank in range(2)]
    simulation.run(3)
    for process in job:
        process.client.link.is_cut = True
    assert all(p.error and p.waited < 5 for p in finish(simulation, job))
    run_job(simulation, 3)


def test_after_a_failure_a_rank_stays_until_the_others_have_read_the_answer(simulation):
    first, last = finish(simulation, [Process(simulation, rank, 3, timeout=3) for rank in (0, 1)])
    stays = simulation.start_thread("0", lambda: wait_for_readers(first.client, first.answer))
    simulation.start_thread("1", lambda: wait_for_readers(last.client, last.answer), after=1)
    began = simulation.now()
    simulation.run([stays])
    assert 1 <= simulation.now() - began < 2
