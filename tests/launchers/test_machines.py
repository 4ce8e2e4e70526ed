"""Failures that look like a machine's, and after which no host may be excluded."""

import os
import pty
import shutil
import subprocess
import sys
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


def test_the_stall_timeout_works_in_gvisor(job):
    def script(rank):
        safedist.init(timeout=600, stall_timeout=5)
        dist.barrier()
        end = time.monotonic() + 12
        while rank == 1 and time.monotonic() < end:
            pass
        dist.barrier()
        print("has computed", flush=True)
        if rank == 1:
            time.sleep(3600)
        dist.barrier()

    sandbox = ["runsc", f"--root={job.folder}/runsc", "--network=none", "--ignore-cgroups", "do"]
    if not shutil.which("runsc") or subprocess.run([*sandbox, "true"], timeout=60).returncode:
        pytest.skip("needs gVisor's runsc, and root")
    job.write(script)
    job.folder.chmod(0o755)  # the sandbox starts with no rights
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    job.start_command([*sandbox, *launch, "--master_addr=127.0.0.1", str(job.script)])
    job.wait()
    assert job.output.count("has computed") == 2
    assert "safedist: rank 1 has been idle" in job.log
