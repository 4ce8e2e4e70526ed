"""Rounds, verdicts and aborts, among simulated ranks."""

import pytest

from harness.watched import TIMEOUT, start_job
from safedist._base.timing import QUIET_FOR


def enter(ranks, op="barrier", **facts):
    for rank in ranks:
        rank.script.enter(op, **facts)


def complete(ranks):
    for rank in ranks:
        rank.script.complete()


def test_a_job_at_rest_holds_no_round_and_reads_one_counter(simulation):
    ranks, keys = start_job(simulation, 3), []
    ranks[1].client.link.pause = lambda method, key: keys.append(key)
    simulation.run(30)
    assert set(keys) == {"events"} and len(keys) <= 30


def test_a_stuck_rank_is_named_everywhere_at_the_timeout_and_before_any_abort(simulation):
    ranks = start_job(simulation, 4)
    enter(ranks[:2] + ranks[3:])
    simulation.run(TIMEOUT - 0.1)
    assert [(rank.reports, rank.notices) for rank in ranks] == [([], ["long-wait"])] * 4
    simulation.run(10)
    assert [rank.verdicts for rank in ranks] == [[("rank-stuck", [2])]] * 4
    released = [rank.released_at for rank in ranks if rank is not ranks[2]]
    assert max(rank.reported_at for rank in ranks) <= min(released)
    assert ranks[2].released_at is None and ranks[2].aborted_at > max(released)


def test_waits_that_end_just_in_time_are_never_reported(simulation):
    ranks = start_job(simulation, 3)
    for _ in range(3):
        late, *others = simulation.random.sample(ranks, 3)
        enter(others)
        simulation.run(TIMEOUT - simulation.random.random())
        enter([late])
        simulation.run(0.001)
        complete(ranks)
    simulation.run(5)
    assert [(rank.reports, rank.aborted_at) for rank in ranks] == [([], None)] * 3


@pytest.mark.parametrize("mode", ["proof", "timeout", "never"])
def test_a_mismatch_is_reported_in_seconds_and_ended_as_the_mode_says(simulation, mode):
    ranks, began = start_job(simulation, 3, mode=mode), simulation.now()
    enter(ranks[:2])
    enter(ranks[2:], "all_reduce")
    simulation.run(4)
    assert [rank.verdicts for rank in ranks] == [[("collective-mismatch", [2])]] * 3
    simulation.run(TIMEOUT + 5)
    for rank in ranks:
        if mode == "proof":
            assert 0 < rank.released_at - rank.reported_at < QUIET_FOR + 2
        else:
            assert not rank.released_at if mode == "never" else rank.released_at > began + TIMEOUT


def test_what_only_one_round_has_seen_is_not_reported(simulation):
    ranks = start_job(simulation, 3)

    def end_the_waits_once_claimed(method, key):
        if key.startswith("verdict/"):
            complete(ranks)

    for rank in ranks:
        rank.client.link.pause = end_the_waits_once_claimed
    enter(ranks[:2])
    enter(ranks[2:], "all_reduce")
    simulation.run(10)
    assert [(rank.reports, rank.script.waits()) for rank in ranks] == [([], [])] * 3


@pytest.mark.parametrize("cause", ["a thread", "a rank that does not wait"])
def test_work_on_one_rank_puts_off_the_end_of_all_until_it_is_over(simulation, cause):
    ranks = start_job(simulation, 4)
    enter(ranks[:3])
    enter(ranks[3:], "all_reduce")
    if cause == "a thread":
        ranks[1].script.at_work = "thread saver"
    else:
        complete(ranks[1:2])
    simulation.run(10)
    assert [(r.verdicts, r.released_at) for r in ranks] == [
        ([("collective-mismatch", [3])], None)
    ] * 4
    assert all("no-abort" in rank.notices for rank in ranks)
    ranks[1].script.at_work = ""
    enter(ranks[1:2] * (cause != "a thread"))
    simulation.run(7)
    assert None not in [rank.released_at for rank in ranks]


def test_work_puts_off_the_end_no_longer_than_the_timeout(simulation):
    ranks, began = start_job(simulation, 2), simulation.now()
    enter(ranks[:1])
    enter(ranks[1:], "all_reduce")
    ranks[0].script.at_work = "thread saver"
    simulation.run(TIMEOUT + 4)
    assert all(rank.released_at >= began + TIMEOUT for rank in ranks)


def test_waits_end_in_the_order_of_their_timeouts(simulation):
    ranks = start_job(simulation, 2)
    ranks[0].handler_takes = 100
    enter(ranks[:1])
    enter(ranks[1:], "all_reduce", timeout=TIMEOUT + 8)
    simulation.run(TIMEOUT)
    assert ranks[1].released_at - ranks[0].released_at > 4


@pytest.mark.parametrize("slow", [0, 1], ids=["store's host", "other"])
def test_the_stuck_rank_is_ended_only_after_the_last_handler(simulation, slow):
    ranks = start_job(simulation, 3)
    ranks[slow].handler_takes = 30
    enter(ranks[:2])
    simulation.run(TIMEOUT + 29)
    assert ranks[2].aborted_at is None and ranks[1 - slow].aborted_at
    simulation.run(10)
    assert ranks[2].aborted_at


def test_a_rank_that_does_not_answer_is_named(simulation):
    ranks = start_job(simulation, 3)
    ranks[1].client.link.hangs = True
    enter(ranks[::2])
    simulation.run(TIMEOUT + 8)
    assert [rank.verdicts for rank in ranks[::2]] == [[("rank-frozen", [1])]] * 2


@pytest.mark.parametrize("fate", ["hangs", "is_cut"])
def test_without_the_store_a_wait_still_ends_and_nobody_is_blamed(simulation, fate):
    ranks = start_job(simulation, 3)
    for rank in ranks:
        setattr(rank.client.link, fate, True)
    enter(ranks[1:])
    simulation.run(TIMEOUT + 5)
    assert [rank.verdicts for rank in ranks] == [[], [("unknown", [])], [("unknown", [])]]
    assert [rank.released_at is not None for rank in ranks] == [False, True, True]
    assert ranks[0].notices == ["store-lost"]


@pytest.mark.parametrize("before", ["started/", "state/", "stage/", "verdict/"])
def test_the_others_go_on_when_a_judge_freezes_between_two_calls(simulation, before):
    ranks = start_job(simulation, 4)
    ranks[0].client.link.pause = lambda method, key: 1e6 if key.startswith(before) else None
    enter(ranks[:1])
    simulation.run(2)
    enter(ranks[1:])
    simulation.run(TIMEOUT + 15)
    assert all(len(rank.reports) == 1 and rank.released_at for rank in ranks[1:])
    assert all(set(rank.reports[0].culprits) <= {0} for rank in ranks[1:])


def test_a_failure_after_a_recovery_gets_a_report_of_its_own(simulation):
    ranks = start_job(simulation, 3, mode="never")
    for late in (1, 2):
        enter(rank for rank in ranks if rank is not ranks[late])
        simulation.run(TIMEOUT + 4)
        enter([ranks[late]])
        for _ in range(3):
            complete(ranks)
        simulation.run(2)
    assert [rank.verdicts for rank in ranks] == [[("rank-stuck", [1]), ("rank-stuck", [2])]] * 3
