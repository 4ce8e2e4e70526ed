"""A rank has finished when Python has, and the store's port is free after the group is gone."""

import contextlib
import fcntl
import os
import re
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import safedist
from harness import cues

LAST_WORDS = """
import atexit, multiprocessing, os, sys, threading
import torch.distributed as dist
import safedist
from safedist._job.lifecycle import Lifecycle

def say(word):
    os.write(1, f"<{word}>".encode())

def after_main_thread():
    threading.main_thread().join()
    dist.barrier()
    say("thread")

def main(fails):
    finish = Lifecycle.finish
    Lifecycle.finish = lambda self, how: (say(f"finish {how.code}"), finish(self, how))
    atexit.register(say, "early")
    safedist.init("gloo", store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(say, "late")
    threading.Thread(target=after_main_thread).start()
    work = ["sleep 1; echo '<child>'"]
    multiprocessing.get_context("fork").Process(target=os.system, args=work).start()
    assert not fails

if __name__ == "__main__":
    method, fails = sys.argv[1], sys.argv[2] == "True"
    if method == "plain":
        main(fails)
    else:
        child = multiprocessing.get_context(method).Process(target=main, args=[fails])
        child.start()
        child.join()
"""


@pytest.mark.parametrize(
    ("method", "fails"),
    [("plain", True), pytest.param("spawn", False, marks=pytest.mark.slow), ("fork", True)],
)
def test_finish_comes_after_threads_children_and_atexit(tmp_path, method, fails):
    (tmp_path / "train.py").write_text(LAST_WORDS)
    command = [sys.executable, "train.py", method, str(fails)]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    *before, last = re.findall(r"<(.*?)>", ran.stdout)
    assert last == ("finish 1" if fails else "finish None"), ran.stderr
    # Whether a forked child calls its atexit functions depends on the release of Python.
    assert set(before) >= {"thread", "child", *(() if method == "fork" else ("early", "late"))}


def test_any_rank_may_serve_the_next_job_on_the_same_port(job):
    def script(rank):
        for host in (0, 0, 1, 2):
            safedist.init(timeout=30, rank=(rank - host) % 3, world_size=3)
            dist.barrier()
            dist.destroy_process_group()

    job.run(script, ranks=3).assert_healthy()


def test_the_port_is_free_when_the_last_rank_has_destroyed_the_group(job):
    def script(rank):
        safedist.init(timeout=30)
        if rank == 0:
            cues.wait_for("destroyed")
        dist.destroy_process_group()
        cues.give("destroyed")
        if rank == 0:
            socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()

    job.run(script).assert_healthy()


@pytest.mark.parametrize("awaited", ["lock", "process", "pipe"])
def test_a_finished_rank_does_not_stay_while_another_awaits_its_exit(job, awaited):
    def script(rank):
        safedist.init(timeout=20)
        others, pid = dist.new_group([1, 2]), torch.tensor([os.getpid()])
        lock = os.open("results.lock", os.O_CREAT | os.O_WRONLY)
        if rank == 0 and awaited == "lock":
            fcntl.flock(lock, fcntl.LOCK_EX)
        if rank == 0 and awaited == "pipe":
            packer = subprocess.Popen("cat; touch packed", shell=True, stdin=subprocess.PIPE)  # noqa: F841
        dist.broadcast(pid, 0)
        while rank == 1 and awaited == "pipe" and subprocess.call(["test", "-e", "packed"]):
            time.sleep(0.2)
        while rank == 1 and awaited == "lock":  # it polls, and so is never idle
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
        with contextlib.suppress(OSError):
            while rank == 1 and awaited == "process" and os.readlink(f"/proc/{int(pid)}/cwd"):
                time.sleep(0.2)
        if rank:
            dist.barrier(others)

    assert job.run(script, 3).codes == [0] * 3
    assert "Full report" not in job.log and "TCPStore" not in job.log


def test_the_stores_host_is_named_on_every_node_if_it_leaves_early(job):
    def script(rank):
        safedist.init(timeout=60)
        dist.barrier()
        if rank == 0:
            dist.destroy_process_group()
            cues.give("destroyed")
        else:
            cues.wait_for("destroyed")
            dist.all_reduce(torch.ones(1))  # shown

    job.run(script, nodes=[0, 1]).assert_verdict("rank-exited", [0])


@pytest.mark.slow
@pytest.mark.parametrize("end", ["finishes", "destroys the group", "hangs"])
def test_a_file_that_the_script_never_closes_is_flushed(job, end):
    def script(rank):
        safedist.init(timeout=600)
        safedist.on_abort(lambda report: None)
        metrics = open(f"metrics-{rank}", "w")  # noqa: SIM115
        metrics.write("loss")
        if end == "hangs":
            dist.recv(torch.ones(1), 1 - rank)
        elif end == "destroys the group":
            safedist.shutdown()

    job.run(script, fresh=True)
    assert [(job.folder / f"metrics-{rank}").read_text() for rank in (0, 1)] == ["loss"] * 2
