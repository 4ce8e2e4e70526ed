"""Real limits: a job that will run into one is warned in time, and a healthy one is not."""

import os
import re
import resource
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import safedist
from harness import cgroups, cues, servers
from harness.network import with_mount
from harness.releases import from_torch

LIMIT = 500 << 20


@pytest.mark.slow
@from_torch(2, 5)
def test_a_leak_is_announced_before_the_kill(job):
    def script(rank, cgroup, limit):
        def leak(index):
            # By the clock, so that it is as steady on a busy machine.
            share = 0.6 + 0.008 * (time.monotonic() - began)
            while rank == 1 and len(kept) << 20 < share * limit - at_first:
                kept.append(b"x" * (1 << 20))
            time.sleep(0.2)
            return index

        cgroups.join(cgroup)
        safedist.on_notice(lambda notice: print(notice.kind, flush=True))
        safedist.init(timeout=600)
        dist.barrier()
        kept, began, at_first = [], time.monotonic(), cgroups.memory_in_use(cgroup)
        for _ in torch.utils.data.DataLoader(range(9999), num_workers=1, collate_fn=leak):
            dist.barrier()

    with cgroups.limited_memory(job, LIMIT) as cgroup, servers.chat() as chat:
        job.run(script, env=chat.variables, cgroup=cgroup, limit=LIMIT)
    # Either rank may print either, and each has a log of its own. The posts show the order.
    warning, verdict = sorted(job.messages[1:])
    said = "node-0 will run out of memory in about .*; rank 1's loader workers grow by (.*) MB a"
    assert 160 < float(re.match(said, warning).group(1)) < 320
    # The kernel kills the worker, and may kill its rank too before the memory is free.
    assert verdict.startswith(("rank 1 crashed", "rank 1 died"))
    assert job.output == "shortage\n"
    assert [post["event"] for post in chat.posts] == ["notice", "failure"]
    assert job.report["cause"] == "code" and "loader workers grow" in job.report["cause_summary"]


@pytest.mark.slow
def test_the_page_cache_is_no_alarm(job):
    def script(rank, cgroup, limit):
        cgroups.join(cgroup)
        safedist.init(timeout=600)
        # As steadily as a leak, up to the limit and on.
        began, share, most = time.monotonic(), 0, 0
        with open("data", "a+b", buffering=0) as file:
            at_first = cgroups.memory_in_use(cgroup)
            while rank == 0 and share < 1.03:
                share = 0.7 + 0.012 * (time.monotonic() - began)
                while file.tell() < share * limit - at_first:
                    file.write(bytes(1 << 20))
                os.fsync(file.fileno())
                file.seek(0)
                while file.read(1 << 20):  # some hosts take back the pages that lie unused
                    pass
                most = max(most, cgroups.memory_in_use(cgroup))
                time.sleep(0.5)
        if most > 0.93 * limit:
            cues.give("filled")
        dist.barrier()

    kind = subprocess.check_output(["stat", "-fc%T", job.folder], text=True, timeout=60)
    if kind.strip() == "tmpfs":
        pytest.skip("the temp folder is in memory, and so has no page cache")
    with cgroups.limited_memory(job, LIMIT) as cgroup:
        job.run(script, cgroup=cgroup, limit=LIMIT).assert_healthy()
    if not job.gave("filled"):
        pytest.skip("this host does not let the page cache grow")


@pytest.mark.slow
def test_open_files_and_shared_memory_are_announced(job):
    def script():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 1000))
        safedist.init(timeout=600)
        began, last = time.monotonic(), 0
        with open("/dev/shm/batches", "wb") as file:
            while (share := 0.8 + 0.005 * (time.monotonic() - began)) < 0.98:
                os.posix_fallocate(file.fileno(), 0, int(share * (64 << 20)))
                while last < share * 1000:
                    last = os.dup(0)
                time.sleep(0.2)

    job.write(script)
    job.start_command(
        with_mount("-t tmpfs -o size=64m tmpfs /dev/shm", [sys.executable, job.script])
    )
    job.wait().assert_healthy(quiet=False)
    assert sorted(re.findall("will run out of (.*) in about", job.log)) == [
        "file descriptors in rank 0",
        "space in /dev/shm",
    ]


@pytest.mark.slow
def test_a_full_disk_explains_a_save_that_does_not_say_why(job):
    def script():
        safedist.init(timeout=600)
        torch.save(torch.ones(1 << 20), os.path.join(os.environ["SAFEDIST_DIR"], "model.pt"))

    job.write(script)
    (job.folder / "small").mkdir()
    command = with_mount("-t tmpfs -o size=1m tmpfs small", [sys.executable, job.script])
    job.start_command(command, env={"SAFEDIST_DIR": job.folder / "small"})
    assert job.wait().codes == [1]
    text = " ".join(job.log.split())
    assert f"Cause: the machine node-0: the disk of {job.folder}/small is at 1 MB of 1 MB" in text
    assert "Fix the exception" not in text


@pytest.mark.slow
def test_a_report_says_that_the_cpu_limit_held_the_job_back(job):
    def script(cgroup):
        cgroups.join(cgroup)
        safedist.init(timeout=600)
        began = time.process_time()
        while time.process_time() < began + 0.25:
            pass
        raise KeyError("label")

    # The limit must lie below the share of a core that a busy machine gives anyway.
    limits = {"cpu.cfs_quota_us": 4000, "cpu.max": "4000 100000"}
    with cgroups.limited(job, "cpu", limits) as cgroup:
        job.run(script, ranks=1, cgroup=cgroup)
    assert job.report["cause"] == "code"
    assert "the CPU limit has held the job back" in job.log
