"""What a rank does about a verdict. The protocol tests have the usual cases, and these the rest."""

import math
from dataclasses import replace

import pytest

from safedist._base.timing import QUIET_FOR
from safedist._core.snapshot import WORLD, Error, Evidence, Phase, Snapshot, Wait
from safedist._findings.judge import Verdict
from safedist._findings.report import Report
from safedist._job.watchdog.policy import EndingPolicy, OwnState
from safedist._record.rest import Rest

WAIT = Wait("key", WORLD, "all_reduce", Evidence.BLOCKED, 5, 600, blocks_script=True)
OTHERS_TIMED_OUT = Verdict(overdue=True, ending={"key": "1"})
THEY_HAVE_GONE = Verdict(has_failed_rank=True, have_waiters_gone=True)
PARKED = Rest(seconds_without_work=QUIET_FOR, seconds_until_going_on=math.inf)


def after(*verdicts, waits=(), mode="proof"):
    policy = EndingPolicy(mode)
    for verdict in verdicts:
        policy.note_verdict(100, verdict, Snapshot(0, waits=list(waits)))
    return policy


@pytest.mark.parametrize(("mode", "ends"), [("proof", True), ("timeout", False), ("never", False)])
def test_a_proven_wait_is_ended_once(mode, ends):
    policy = after(Verdict(ending={"key": "0"}, hurry=595), waits=[WAIT], mode=mode)
    assert policy.waits_to_end([replace(WAIT, key="the next")]) == []
    assert [policy.waits_to_end([WAIT]) for _ in range(2)] == [[WAIT] * ends, []]


def test_a_wait_that_outlasts_torchs_own_timeout_ends_the_process():
    policy = after(Verdict(ending={"key": "0"}, hurry=595), waits=[WAIT])
    policy.waits_to_end([WAIT])
    looks = [OwnState(Snapshot(0), [replace(WAIT, seconds=age)]) for age in (630, 700)]
    assert [policy.must_exit(100, look) for look in looks] == [False, True]


@pytest.mark.parametrize(
    ("verdicts", "status", "ends"),
    [
        ([OTHERS_TIMED_OUT, THEY_HAVE_GONE], {}, True),
        ([OTHERS_TIMED_OUT, Verdict(have_waiters_gone=True)], {}, False),
        ([OTHERS_TIMED_OUT, Verdict(has_failed_rank=True)], {}, False),
        ([THEY_HAVE_GONE], {}, False),
        ([OTHERS_TIMED_OUT, THEY_HAVE_GONE], {"phase": Phase.LEFT}, False),
        ([OTHERS_TIMED_OUT, THEY_HAVE_GONE], {"error": Error("", "", [], "closed")}, False),
    ],
    ids=["last", "they coped", "one still saves", "no hang", "works alone", "in its handler"],
)
def test_a_rank_that_does_not_wait_is_ended_last(verdicts, status, ends):
    look = OwnState(Snapshot(0, **status), rest=PARKED)
    assert after(*verdicts).must_exit(101, look) == ends


def test_a_rank_that_works_is_left_to_its_launcher():
    policy = after(OTHERS_TIMED_OUT, THEY_HAVE_GONE)
    looks = [OwnState(Snapshot(0), rest=Rest(0, idle, "", math.inf)) for idle in (0, QUIET_FOR)]
    assert [policy.must_exit(1e6, look) for look in looks] == [False, True]


def test_a_rank_that_is_not_blamed_is_left_to_its_launcher():
    blames_other = replace(OTHERS_TIMED_OUT, report=Report("rank-stuck", [2], "", ""))
    policy, look = after(blames_other, THEY_HAVE_GONE), OwnState(Snapshot(0), rest=PARKED)
    assert not policy.must_exit(1e6, look) and policy.is_spared(1e6, look)


@pytest.mark.parametrize(("idle", "ends"), [(59, False), (60, True)])
def test_a_rank_that_polls_is_ended_by_its_stall_timeout(idle, ends):
    polls = Rest(seconds_without_work=QUIET_FOR)
    look = OwnState(Snapshot(0, stall_timeout=60), rest=polls, seconds_idle=idle)
    assert after(OTHERS_TIMED_OUT, THEY_HAVE_GONE).must_exit(101, look) == ends


def test_a_failed_script_is_ended_only_if_what_keeps_it_alive_does_nothing():
    policy, failed = after(OTHERS_TIMED_OUT), Snapshot(0, phase=Phase.FAILED)
    assert not policy.must_exit(1e6, OwnState(failed, rest=Rest(seconds_without_work=1e6)))
    assert policy.must_exit(101, OwnState(failed, rest=Rest(QUIET_FOR)))


@pytest.mark.parametrize(
    ("waited", "goes_on_in", "ends"),
    [(10, 0, False), (10, 299, False), (10, 301, True), (600, 599, False), (600, 601, True)],
)
def test_a_stuck_rank_is_spared_if_it_may_go_on_by_itself(waited, goes_on_in, ends):
    waiter = Snapshot(1, waits=[replace(WAIT, seconds=waited)]).to_dict()
    report = Report("rank-stuck", [0], "rank 0 is stuck", "", ranks=[waiter])
    policy = after(replace(OTHERS_TIMED_OUT, report=report), THEY_HAVE_GONE)
    look = OwnState(Snapshot(0), rest=Rest(0, 1e6, "", goes_on_in))
    assert (policy.must_exit(1e6, look), policy.is_spared(1e6, look)) == (ends, not ends)
