"""`safedist status` on running jobs."""

import ctypes
import glob
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues
from harness.status import STATUS, line_of, status
from safedist._system.boxes.folder import REQUESTS


def test_the_rank_that_is_habitually_last_is_named_though_clocks_differ(job):
    def script(rank):
        wall_clock = time.time
        time.time = lambda: wall_clock() + 40 * (rank == 0)
        safedist.init("gloo", timeout=120)
        model, step = safedist.wrap_ddp(nn.Linear(2, 2)), 0
        while not safedist.on_any_rank(cues.was_given("stop")):
            time.sleep(0.3 * (rank == 2))
            model(torch.ones(2)).sum().backward()
            if (step := step + 1) == 12:
                cues.give("running")

    job.start(script, nodes=[0, 1, 1]).wait_for("running")
    (seen,) = status(job, "--json")
    assert [(r["rank"], r["host"]) for r in seen["ranks"]] == list(
        enumerate(["node-0", *["node-1"] * 2])
    )
    assert all(r["step"] >= 12 and r["frames"][0]["file"] == "train.py" for r in seen["ranks"])
    assert seen["straggler"]["rank"] == 2
    assert 0.15 < seen["straggler"]["seconds"] < 1
    assert "rank 2 (node-1) is habitually last, by " in status(job, node=1)
    job.give("stop")
    job.wait().assert_healthy()


def test_a_hang_is_shown_from_another_host_and_goes_on_undisturbed(job):
    def script(rank):
        safedist.init("gloo", timeout=600)
        dist.barrier()
        cues.give(f"up-{rank}")
        while rank == 1 and not cues.was_given("go"):
            time.sleep(1)
        dist.all_reduce(torch.ones(1))

    job.start(script, nodes=[0, 0, 1]).wait_for("up-0", "up-1", "up-2")
    time.sleep(2)
    text = status(job, job.node(1).report_root, node=9)
    assert f"train.py:{line_of(job, 'time.sleep(1)')} " in text.partition("ranks 0, 2, in all_")[0]
    assert "for rank 1 (timeout 10m)" in text
    job.processes[1].send_signal(signal.SIGSTOP)
    (seen,) = status(job, "--json")
    assert (seen["waited_for"], seen["ranks"][1]["presence"]) == ([1], "silent")
    job.processes[0].send_signal(signal.SIGSTOP)
    assert "from this host's black boxes" in status(job)
    for process in job.processes:
        process.send_signal(signal.SIGCONT)
    job.give("go")
    job.wait().assert_healthy(quiet=False)


def test_a_rank_that_holds_the_gil_for_seconds_is_waited_for(job):
    def script(rank, requests):
        safedist.init("gloo", timeout=120)
        cues.give(rank)
        if rank == 1:
            while not glob.glob(requests):
                time.sleep(0.01)
            ctypes.PyDLL(None).sleep(4)
        cues.wait_for("stop")

    requests = f"{job.node(0).temp}/safedist*/{REQUESTS}/*.ask"
    job.start(script, nodes=[0, 1], requests=requests).wait_for(0, 1)
    (seen,) = status(job, "--json")
    assert [rank["presence"] for rank in seen["ranks"]] == ["live", "live"]


def test_watch_refreshes_until_the_job_ends(job):
    def script():
        safedist.init("gloo", timeout=600)
        cues.give("up")
        cues.wait_for("go")

    job.start(script).wait_for("up")
    job.start_command([*STATUS, "--watch"])
    while job.output.count("2 ranks on 1 host") < 2 and job.codes[-1] is None:
        time.sleep(0.2)
    job.give("go")
    job.wait().assert_healthy(quiet=False)
    assert job.messages[-1].startswith("the job no longer answers")


def test_without_a_job_it_says_so_and_leaves_nothing(job):
    assert "no running job answers at" in status(job, "a/b", code=1)
    assert status(job, "--json", code=1) == []
    assert [path.name for path in job.folder.iterdir()] == ["node-0"]
    theirs = job.folder / ".safedist-status" / "notes.txt"
    theirs.parent.mkdir()
    theirs.touch()
    os.utime(theirs, (1, 1))
    status(job, ".", code=1)
    assert theirs.exists()
    assert "is not a folder" in status(job, __file__, code=2)
