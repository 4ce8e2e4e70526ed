"""`safedist report` on what real jobs leave behind, whole and damaged."""

import json
import os
import shutil
import signal
import tempfile
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues
from safedist._commands.main import main


@pytest.fixture
def report(capsys, monkeypatch, tmp_path):
    def run(*words, temp=tmp_path, code=0):
        monkeypatch.setattr(tempfile, "tempdir", str(temp))
        assert main(["report", *map(str, words)]) in ([code] if code is not None else [0, 2])
        out, run.said = capsys.readouterr()
        return json.loads(out) if "--json" in words and out else out

    return run


def kill_all(job):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in job.processes:
            process.send_signal(number)
    job.wait()


def test_the_folders_of_several_nodes_give_the_same_report_with_every_state(job, report):
    def script(rank):
        safedist.init("gloo", timeout=600)
        assert rank != 2, "no labels"
        dist.barrier()

    job.run(script, nodes=[0, 0, 1])
    block = report(*(node.report_root for node in job.nodes.values()))
    assert block.rstrip() in job.node(0).log
    assert report.said == ""
    assert "==== Rank 2 (node-1" in report(job.folder, "--full")
    (folder,) = job.node(0).report_folders
    for name in ("report.json", "rank-1.json"):
        os.truncate(folder / name, 200)
    merged = report(job.folder, "--json")
    assert (merged["culprits"], len(merged["ranks"])) == ([2], 3)
    assert report.said.count("is cut off") == 2
    assert report(folder).startswith("safedist: rank 2 crashed with AssertionError: no labels")
    copies = [shutil.copytree(job.node(n).report_folders[0], job.folder / f"n{n}") for n in (1, 0)]
    assert report(*copies, "--json")["culprits"] == [2]
    for path in folder.glob("*.json"):
        path.unlink()
    assert report(folder) == block


def test_a_hung_job_that_was_killed_is_rebuilt_from_its_black_boxes(job, report):
    def script(rank):
        safedist.init("gloo", timeout=600)
        model = safedist.wrap_ddp(nn.Linear(2, 2))
        for step in range(9):
            cues.give(f"{rank}-{step}")
            time.sleep(600 * (rank == 1 and step == 5))
            model(torch.ones(2)).sum().backward()

    job.start(script, nodes=[0, 0, 1]).wait_for("0-5", "1-5", "2-5")
    report(job.node(0).report_root, temp=job.node(0).temp, code=2)
    assert "still running" in report.said
    time.sleep(6)
    kill_all(job)
    here = report(job.node(0).report_root, "--json", temp=job.node(0).temp)
    assert "No black box of rank 2" in here["warnings"][0]
    whole = report(job.node(0).temp, job.node(1).temp, "--json")
    assert (whole["kind"], whole["culprits"]) == ("terminated", [])
    assert whole["summary"].startswith("the job was killed from outside, after ranks 0, 2 had")
    assert whole["summary"].endswith("for rank 1")
    assert "time.sleep(600" in whole["evidence"][1]
    (box,) = job.node(1).temp.glob("*/rank-2.box")
    os.truncate(box, 70)
    assert "for rank 1" in report(job.folder)
    assert "rank-2.box is skipped" in report.said


def test_a_healthy_job_that_was_killed_points_at_nobody(job, report):
    def script():
        safedist.init("gloo", timeout=600)
        model = safedist.wrap_ddp(nn.Linear(2, 2))
        for step in range(10**9):
            model(torch.ones(2)).sum().backward()
            if step == 100:
                cues.give("running")

    job.start(script, 3).wait_for("running")
    kill_all(job)
    rebuilt = report("--json", temp=job.node(0).temp)
    assert (rebuilt["summary"], rebuilt["culprits"]) == ("the job was killed from outside", [])
    assert "train.py:" in "".join(rebuilt["evidence"])


def test_a_rank_that_was_killed_alone_on_its_node_gets_its_line(job, report):
    def script(rank):
        safedist.init("gloo", timeout=600)
        dist.all_reduce(torch.ones(7))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    job.run(script, nodes=[0, 1])
    assert "torch.ones(7)" not in "".join(job.report["evidence"])
    merged = report(job.folder, "--json")
    assert merged["culprits"] == [1]
    assert "torch.ones(7)" in "".join(merged["evidence"])
