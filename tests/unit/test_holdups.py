"""The advice on what a rank is stuck on, and the evidence without which it must not appear."""

import pytest

from harness.made_up_states import position_after, wait_at
from safedist._base.frames import Frame
from safedist._core.evidence import obstacle
from safedist._core.evidence.obstacle import Obstacle, Process
from safedist._core.snapshot import WORLD, Evidence, Phase, Presence, Snapshot
from safedist._findings.judge import judge
from safedist._system.proc.mounts import network_mount_among
from safedist._system.python import stacks

MORE_TIME = "only slow"


def rank(number, waits=False, host="a", **fields):
    return Snapshot(
        number,
        host,
        pid=100 + number,
        positions={WORLD: position_after(5 + waits, "0-2")},
        waits=[wait_at(6, "barrier", Evidence.BLOCKED, 61, 60, blocks_script=True)] * waits,
        **fields,
    )


def lock(pid, parent=1, kind=obstacle.FILE_LOCK):
    return Obstacle(kind, "/cache.lock", holders=[Process(pid, "python", parent)])


def report_on(obstacle, host="a"):
    return judge([rank(0, True, host), rank(1, obstacle=obstacle), rank(2, True)]).report


def read(seconds, mount=""):
    return Obstacle(obstacle.FILE, "/data/x", obstacle.READING, mount, seconds)


def receive(seconds):
    return Obstacle(obstacle.SOCKET, "127.0.0.1:80", obstacle.READING, seconds=seconds)


def child(is_working):
    return Obstacle(obstacle.CHILD, child=Process(7, "tar", 101, is_working))


@pytest.mark.parametrize(
    ("obstacle", "said", "unsaid"),
    [
        (None, MORE_TIME, "stdin|debugger|compil|lock|child|mount"),
        (Obstacle(obstacle.PROMPT), "stdin", f"{MORE_TIME}|breakpoint"),
        (Obstacle(obstacle.DEBUGGER), "breakpoint", f"{MORE_TIME}|stdin"),
        (Obstacle(obstacle.COMPILER), MORE_TIME, "C++"),
        (Obstacle(obstacle.BUILD), "Build it once", "delete|recompiles"),
        (Obstacle(obstacle.BUILD_LOCK, "/lock", holders=[]), "delete it", MORE_TIME),
        (Obstacle(obstacle.BUILD_LOCK, "/lock"), "/lock", "delete"),
        (lock(7, kind=obstacle.BUILD_LOCK), MORE_TIME, "delete"),
        (Obstacle(obstacle.FILE_LOCK, "/lock", holders=[]), "/lock", "delete|held by"),
        (lock(7), "held by process 7 (python)", f"{MORE_TIME}|Release"),
        (lock(7, parent=100), "held by rank 0's child process 7", "Release"),
        (lock(101), "held by rank 1 itself", "Release"),
        (read(55, "nfs4 mount /data"), "on the nfs4 mount /data", MORE_TIME),
        (read(55), "reading /data/x", f"{MORE_TIME}|mount"),
        (read(2, "nfs4 mount /data"), MORE_TIME, "Check|not returned"),
        (receive(55), "data from 127.0.0.1:80", MORE_TIME),
        (receive(0), MORE_TIME, "Check|not returned"),
        (child(False), "process 7 (tar)", f"{MORE_TIME}|fork"),
        (child(True), MORE_TIME, "fork"),
    ],
)
def test_advice_follows_from_the_evidence(obstacle, said, unsaid):
    report = report_on(obstacle)
    assert (report.kind, report.culprits) == ("rank-stuck", [1])
    assert said in report.advice
    assert [words for words in unsaid.split("|") if words in report.advice] == []


def test_a_holder_that_waits_for_the_waiter_is_the_culprit_of_a_deadlock():
    report = report_on(lock(100))
    assert (report.kind, report.culprits) == ("deadlock", [0])
    assert "before rank 0 enters barrier" in report.advice


def test_the_same_pid_on_another_host_is_no_holder():
    report = report_on(lock(100), host="b")
    assert (report.kind, report.culprits) == ("rank-stuck", [1])
    assert "rank 0" not in report.advice


def test_a_rank_that_only_waits_for_a_stuck_ranks_lock_is_not_blamed():
    ranks = [
        rank(0, True),
        rank(1, obstacle=lock(102)),
        rank(2, obstacle=Obstacle(obstacle.PROMPT)),
    ]
    report = judge(ranks).report
    assert (report.kind, report.culprits) == ("rank-stuck", [2])
    assert "stdin" in report.advice and "/cache.lock, for which rank 1 waits" in report.advice


def test_ranks_that_wait_for_each_others_locks_are_both_blamed():
    ranks = [rank(0, True), rank(1, obstacle=lock(102)), rank(2, obstacle=lock(101))]
    assert judge(ranks).report.culprits == [1, 2]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_the_terminal_is_named_for_sighup_alone_even_in_a_job_that_hung(name):
    ranks = [
        rank(0, phase=Phase.TERMINATED, signal="SIGTERM"),
        rank(1, phase=Phase.TERMINATED, signal=name),
    ]
    report = judge([*ranks, rank(2, True)]).report
    assert name in report.summary and "because it hung" in report.advice
    assert ("terminal" in report.advice) == (name == "SIGHUP")


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGKILL"])
def test_only_sigkill_can_be_the_out_of_memory_killers(name):
    report = judge(
        [rank(0, True), rank(1, presence=Presence.DEAD, signal=name), rank(2, True)]
    ).report
    assert name in report.summary
    assert ("out-of-memory" in report.advice) == (name == "SIGKILL")
    assert ("terminal" in report.advice) == (name == "SIGHUP")


@pytest.mark.parametrize(
    ("path", "mount"),
    [("/data/x", "nfs4 mount /data"), ("/data/local/x", ""), ("/data/../x", ""), ("/database", "")],
)
def test_only_a_network_mount_is_named(path, mount):
    mounts = {"/": "ext4", "/data": "nfs4", "/data/local": "xfs"}
    assert network_mount_among(mounts, path) == mount


def test_a_recursion_does_not_hide_its_caller():
    caller, recursion = Frame("train.py", 9, "<module>"), Frame("train.py", 2, "walk")
    assert stacks.own_frames([caller, *[recursion] * 50]) == [recursion, caller]


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_dump_that_is_cut_gets_an_earlier_line_only_if_the_stack_is_the_same(has_moved):
    line, deep = Frame("train.py", 9, "<module>"), [Frame("/site-packages/a.py", 2, "walk")] * 100
    earlier = Snapshot(0, frames=[line], threads={"MainThread": [line, *deep[:60]]})
    dumped = [*deep[1:], Frame("/site-packages/a.py", 3, "walk")] if has_moved else deep
    assert (line in stacks.own_frames_in_dump(dumped, earlier)) != has_moved
