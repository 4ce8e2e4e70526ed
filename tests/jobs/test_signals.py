"""Signals that end a job: the script stops at once, and is not aware of safedist's handler."""

import ctypes
import faulthandler
import itertools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import safedist
from harness import cues
from safedist._core.snapshot import Presence
from safedist._job import sessions
from safedist._system.python.frame_copies import has_gil


@pytest.mark.parametrize("shuts_down", [False, True])
def test_a_later_faulthandler_gets_its_stacks_and_sigterm_still_ends_the_rank(job, shuts_down):
    def script():
        safedist.init(timeout=600)
        with open("stacks", "w") as file:
            faulthandler.register(signal.SIGTERM, file, chain=True)
            if shuts_down:
                safedist.shutdown()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)

    assert job.run(script, ranks=1).codes == [-signal.SIGTERM]
    assert 'train.py", line' in (job.folder / "stacks").read_text()
    if not shuts_down:
        job.assert_verdict("terminated", [])


def test_a_faulthandler_that_does_not_chain_keeps_the_rank_alive(job):
    def script():
        safedist.init(timeout=600)
        assert not faulthandler.unregister(signal.SIGTERM)
        faulthandler.register(signal.SIGTERM)
        safedist.shutdown()
        os.kill(os.getpid(), signal.SIGTERM)

    job.run(script, ranks=1).assert_healthy()
    assert 'train.py", line' in job.log


def test_a_terminal_that_closes_is_named(job):
    def script(rank):
        safedist.init(timeout=600)
        dist.barrier()
        cues.give(rank)
        time.sleep(600)  # shown

    job.start(script).wait_for(0, 1)
    for process in job.processes:
        process.send_signal(signal.SIGHUP)
    job.wait().assert_verdict("terminated", [])
    assert "SIGHUP" in job.report["summary"] and "tmux" in job.report["advice"]
    assert job.codes == [-signal.SIGHUP] * 2


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_no_thread_of_the_script_runs_during_the_hooks(job, name):
    def script():
        def count():
            while True:
                logging.getLogger("train").warning("step")
                counts.append(sum(map(len, [counts])))

        def await_child():
            try:
                child.wait()
            finally:
                os.mkdir("ran on")

        def hook(report):
            before = len(counts)
            child.kill()
            logging.getLogger("train").warning("the lock of logging is free")
            helper = threading.Thread(target=time.sleep, args=[0.5])
            helper.start()
            helper.join()
            cues.give(f"{len(counts) - before} steps")

        counts, child = [], subprocess.Popen(["sleep", "60"])
        logging.basicConfig(filename=os.devnull)
        safedist.on_abort(hook)
        safedist.init(timeout=600)
        for target in (count, count, await_child):
            threading.Thread(target=target).start()
        os.kill(os.getpid(), signal.Signals[name])  # shown
        os.mkdir("ran on")

    job.run(script, ranks=1).assert_verdict("terminated", [])
    assert job.codes == [-signal.Signals[name]]
    assert job.gave("0 steps") and not (job.folder / "ran on").exists()


def test_a_rank_in_a_collective_stops_its_other_threads_and_skips_its_finally(job):
    def script(rank):
        def count():
            cues.give("counting")
            while True:
                counts.append(time.sleep(0.001))

        def hook(report):
            before = len(counts)
            cues.give("hook")
            cues.wait_for("peer is gone")
            time.sleep(0.5)
            cues.give(f"{len(counts) - before} steps")

        counts = []
        safedist.init(timeout=600)
        if rank == 1:
            time.sleep(600)
        safedist.on_abort(hook)
        try:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            threading.Thread(target=count).start()
            work.wait()
        finally:
            os.mkdir("ran on")

    job.start(script).wait_for("counting")
    job.processes[0].send_signal(signal.SIGTERM)
    job.wait_for("hook")
    job.processes[1].send_signal(signal.SIGKILL)
    job.give("peer is gone")
    assert job.wait().codes[0] == -signal.SIGTERM
    assert job.gave("0 steps") and not (job.folder / "ran on").exists()


def test_a_script_that_trains_off_the_main_thread_is_stopped_too(job):
    def script():
        def train():
            safedist.on_abort(lambda report: (cues.give("hook"), time.sleep(0.5)))
            safedist.init(timeout=600)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)

        threading.Thread(target=train).start()
        cues.wait_for("hook")
        os.mkdir("ran on")

    assert job.run(script, ranks=1).codes == [-signal.SIGTERM]
    assert job.gave("hook") and not (job.folder / "ran on").exists()


def test_the_script_sees_the_default_action_and_a_childs_signal_is_not_its_own(job):
    def script():
        safedist.init(timeout=600)
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        assert signal.set_wakeup_fd(-1) == -1
        faulthandler.register(signal.SIGTERM, chain=True)  # so the child inherits a chain to ours
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        assert signal.signal(signal.SIGTERM, lambda *_: cues.give("handled")) is signal.SIG_DFL
        os.kill(os.getpid(), signal.SIGTERM)
        cues.wait_for("handled")

    job.run(script, ranks=1).assert_healthy()


@pytest.mark.skipif(not has_gil(), reason="a frozen rank gives its stack only with a GIL")
def test_the_report_on_sigterm_has_the_line_of_a_frozen_neighbour(job):
    def script(rank):
        safedist.init(timeout=600)
        dist.barrier()
        if rank == 1:
            freeze = map(ctypes.PyDLL(None)["raise"], [signal.SIGTERM.value]), iter(int, 1)
            sum(itertools.chain(*freeze))  # shown
        (neighbour,) = sessions.current()._neighbours.all().values()
        while neighbour.presence() != Presence.SILENT:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGTERM)

    job.run(script).assert_verdict("terminated", [])
    assert job.codes == [-signal.SIGTERM, -signal.SIGKILL]


def test_a_frozen_rank_leaves_its_line_and_ends_although_it_handles_sigalrm(job):
    def script():
        signal.signal(signal.SIGALRM, print)
        safedist.init(timeout=600)
        # All in C and with the GIL held. The second call shortens the alarm that the first sets.
        libc = ctypes.PyDLL(None)
        calls = map(libc["raise"], [signal.SIGTERM.value]), map(libc.alarm, [6]), iter(int, 1)
        sum(itertools.chain(*calls))

    assert job.run(script, ranks=1).codes == [-signal.SIGALRM]
    (stacks,) = job.folder.rglob("rank-0.fault")
    assert ('train.py", line' in stacks.read_text()) == has_gil()


@pytest.mark.parametrize("code", [0, 143])
def test_an_exit_in_the_scripts_handler_is_no_mistake_of_the_script(job, code):
    def script(rank):
        safedist.init(timeout=600)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(code))
        for step in range(3):
            if step == 2 and rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(600)
            dist.barrier()

    job.run(script, code=code).assert_verdict("rank-exited", [1])
    assert job.report["cause"] == "outside" and "rank 1 got SIGTERM" in job.report["summary"]
    assert "They part" not in job.log


def test_a_rank_that_exits_in_its_handler_frees_a_waiter_for_its_own_before_it_goes(job):
    def script(rank):
        safedist.init(timeout=600)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        dist.barrier()
        if rank == 1:
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
            dist.recv(torch.ones(1), 0)
        # The process takes long to end, and keeps the group's connections until then.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.sleep, ctypes.c_void_p(600), None)
        time.sleep(3)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)

    job.start(script, env={"SAFEDIST_ABORT": "timeout"})
    job.wait_except(0)
    assert job.codes == [None, 0]
