"""Failures that look like a machine's, and after which no host may be excluded."""

import os
import pty
import time

import pytest
import torch.distributed as dist

import safedist
from harness import cues
from safedist._core.evidence import signs
from safedist._core.evidence.signs import Sign
from safedist._job import sessions


@pytest.mark.parametrize("lost", [0, 1])
def test_a_vanished_agent_gets_a_retry_and_its_last_warning_is_shown(job, lost):
    def script(rank, lost):
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == lost:
            reading = Sign(signs.MEMORY, "cgroup", 15 << 30, limit=16 << 30, per_second=1 << 20)
            sessions.current()._machine.on_shortage(reading)
            time.sleep(5)
            cues.lose_this_node()
        dist.barrier()

    job.write(script, lost=lost)
    job.static_agents(2, "--retry-exit-code=75")
    assert job.wait().codes[1 - lost] == 75
    report = job.node(1 - lost).report
    assert (report["kind"], report["culprits"], report["cause"]) == ("rank-died", [lost], "unknown")
    assert "it warned: the cgroup's memory is at 15 GB of 16 GB" in report["advice"]
    assert "out-of-memory killer" in report["advice"] and "xclude" not in report["advice"]


def test_a_closed_terminal_is_no_failed_disk(job):
    def script(rank):
        safedist.init(timeout=600)
        if rank == 1:
            window, terminal = pty.openpty()
            os.close(window)
            os.write(terminal, b"step 1")
        dist.barrier()

    job.run(script).assert_verdict("rank-crashed", [1])
    assert job.report["cause"] == "unknown"
    assert "tmux" in job.report["advice"] and "xclude" not in job.report["advice"]


def test_a_full_disk_with_no_path_excludes_no_host_when_rank_0_writes(job):
    def script(rank):
        safedist.init(timeout=600)
        if rank == 0:
            os.write(os.open("/dev/full", os.O_WRONLY), b"weights")
        dist.barrier()

    job.run(script).assert_verdict("rank-crashed", [0])
    assert job.report["culprit_hosts"] == [] and "xclude" not in job.report["advice"]
