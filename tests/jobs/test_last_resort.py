"""An abort is the last resort: handlers of torch's errors, and threads that still work."""

import atexit
import contextlib
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import safedist
from harness import cues
from harness.job import ABORTED


def test_a_handler_gets_its_error_from_a_peer_that_is_slow_to_exit(job):
    def script(rank):
        safedist.init(timeout=600)
        dist.barrier()
        if rank == 1:
            atexit.register(time.sleep, 6)
            raise KeyError("label")
        try:
            dist.all_reduce(torch.ones(4))
        except RuntimeError:
            sys.exit(3)

    job.run(script).assert_verdict("rank-crashed", [1])
    assert job.codes == [3, 1]


def test_a_script_that_exits_in_its_handler_keeps_its_own_code(job):
    def script(rank):
        safedist.init(timeout=600)
        try:
            dist.recv(torch.ones(1), 1 - rank)
        except RuntimeError:
            sys.exit(75)

    job.run(script).assert_verdict("deadlock", [0, 1])
    assert job.codes == [75, 75]


def test_a_daemon_threads_collective_times_out_as_under_plain_torch_and_fails_nothing(job):
    def script(rank):
        def share():
            with pytest.raises(RuntimeError, match="Timed out waiting 3000ms"):
                dist.all_reduce(torch.ones(1), group=side)
            cues.give("gave up")

        safedist.init(timeout=600)
        side, done = dist.new_group(timeout=timedelta(seconds=3)), torch.zeros(1)
        if rank == 0:
            threading.Thread(target=share, daemon=True).start()
        while not done:
            time.sleep(0.1)
            done += cues.was_given("gave up")
            dist.all_reduce(done)

    job.run(script).assert_healthy(quiet=False)


def test_a_worker_may_serve_until_the_connection_closes(job):
    def script(rank):
        safedist.init(timeout=600)
        if rank == 0:
            dist.send(torch.ones(1), 1)
        with contextlib.suppress(RuntimeError):
            while rank == 1:
                dist.recv(torch.ones(1), 0)

    assert job.run(script).codes == [0, 0]


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_timeout_may_be_caught_and_if_that_fails_the_stuck_rank_is_ended(job, gives_up):
    def script(rank):
        safedist.init(timeout=3)
        try:
            if rank == 1:
                time.sleep(600) if gives_up else cues.wait_for("caught")  # shown
            dist.all_reduce(torch.ones(1))
        except RuntimeError:
            if gives_up:
                raise
            cues.give("caught")
            dist.destroy_process_group()
            place = {"rank": rank, "world_size": 2}
            safedist.init(timeout=60, init_method=f"file://{os.getcwd()}/again", **place)
            dist.all_reduce(torch.ones(1))

    job.run(script).assert_verdict("rank-stuck", [1])
    assert job.codes == ([ABORTED] * 2 if gives_up else [0, 0])


@pytest.mark.parametrize("place", ["executor", "far below"])
def test_a_handler_counts_wherever_the_wait_is(job, place):
    def script(rank):
        def wait(depth):
            wait(depth - 1) if depth else dist.all_reduce(torch.ones(1))

        safedist.init(timeout=3)
        if rank == 1:
            cues.wait_for("caught")
            sys.exit()
        try:
            ThreadPoolExecutor().submit(wait, 0).result() if place == "executor" else wait(200)
        except RuntimeError:
            cues.give("caught")

    assert job.run(script).codes == [0, 0]


def test_a_child_process_that_saves_is_not_ended(job):
    def script(rank):
        def save():
            cues.wait_for_log("Full report")
            time.sleep(5)
            cues.give("saved")

        safedist.init(timeout=8)
        if rank == 0:
            multiprocessing.get_context("fork").Process(target=save).start()
        dist.barrier() if rank == 2 else dist.all_reduce(torch.ones(1))

    job.run(script, ranks=3).assert_verdict("collective-mismatch", [2])
    assert job.gave("saved")


def test_a_heartbeat_may_lose_a_peer_that_has_finished(job):
    def script(rank):
        def beat(group):
            with contextlib.suppress(RuntimeError):
                dist.all_reduce(torch.ones(1), group=group)
            cues.give("lost")

        safedist.init(timeout=600)
        side = dist.new_group()
        dist.barrier()
        if rank == 1:
            cues.wait_for("beating")
            time.sleep(2)
        else:
            threading.Thread(target=beat, args=[side], daemon=True).start()
            cues.give("beating")
            time.sleep(2)
            cues.wait_for("lost")

    job.run(script).assert_healthy()


@pytest.mark.parametrize("is_daemon", [False, True])
def test_a_thread_that_saves_puts_off_an_early_abort_on_every_rank(job, is_daemon):
    def script(rank):
        def save():
            cues.wait_for_log("Full report")
            time.sleep(5)
            cues.give("saved")

        safedist.init(timeout=600)
        if rank == 0:
            threading.Thread(target=save, daemon=is_daemon).start()
        dist.barrier() if rank == 2 else dist.all_reduce(torch.ones(1))

    job.start(script, ranks=3)
    job.wait_for("saved")
    assert job.codes == [None] * 3
    job.wait().assert_verdict("collective-mismatch", [2])
    job.assert_ended_on_proof()


@pytest.mark.slow
def test_a_saver_outlives_the_function_of_spawn(job):
    def script():
        def save(rank):
            time.sleep(6 * rank)
            dist.barrier()
            cues.give(rank)

        def train(rank):
            safedist.init(timeout=120, rank=rank, world_size=2)
            threading.Thread(target=save, args=(rank,)).start()

        if __name__ == "__main__":
            mp.spawn(train, nprocs=2)

    job.write(script)
    job.start_script(env=job.master, fresh=True)
    job.wait().assert_healthy()
    assert job.gave(0) and job.gave(1)


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_work_in_the_script_that_has_started_the_ranks_puts_off_the_end(job, worker):
    def script():
        def train(rank, shared):
            safedist.init(timeout=600, rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1)) if rank else dist.barrier()

        def upload():
            cues.wait_for_log("the launching script's process")
            cues.give("uploaded")

        forks = multiprocessing.get_context("fork")
        idle = forks.Manager().dict(), forks.Pool(1)
        ranks = mp.start_processes(train, (idle[0],), 2, join=False, start_method="fork")
        (threading.Thread if worker == "thread" else forks.Process)(
            target=upload, daemon=True
        ).start()
        while not ranks.join():
            pass

    job.write(script, worker=worker)
    job.start_script(env=job.master)
    assert job.wait().codes == [1] and job.gave("uploaded")
    assert job.report["kind"] == "collective-mismatch"


def test_a_listener_holds_nothing_up_while_the_script_joins_another_thread(job):
    def script(rank):
        def listen():
            with contextlib.suppress(RuntimeError):
                dist.recv(torch.ones(1), 1 - rank)

        safedist.init(timeout=3)
        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        upload = threading.Thread(target=time.sleep, args=[5])
        upload.start()
        upload.join()
        dist.send(torch.ones(1), 1 - rank)
        listener.join()

    job.run(script).assert_healthy()


def test_a_script_may_wait_for_all_threads(job):
    def script():
        safedist.init(timeout=60)
        threading.Thread(target=time.sleep, args=[0.5]).start()
        for thread in threading.enumerate():
            if thread is not threading.current_thread():
                thread.join()
        assert threading.active_count() == 1

    job.run(script).assert_healthy()


@pytest.mark.parametrize("survives", [False, True])
def test_a_monitored_barrier_that_runs_out(job, survives):
    def script(rank):
        safedist.init(timeout=600)
        if rank == 2:
            cues.wait_for("survived 0", "survived 1") if survives else time.sleep(600)  # shown
            sys.exit()
        try:
            dist.monitored_barrier(timeout=timedelta(seconds=2))
        except RuntimeError:
            if not survives:
                raise
            cues.give(f"survived {rank}")

    job.run(script, ranks=3)
    if survives:
        job.assert_healthy()
    else:
        job.assert_verdict("rank-stuck", [2])
