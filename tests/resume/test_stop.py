"""should_stop is true on every rank at the same call."""

import atexit
import os
import re
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import safedist
from harness import cues, resumable
from harness.resumable import is_same, is_whole_step, load, weights_in


@pytest.mark.parametrize(
    ("name", "is_watched"), [("SIGTERM", True), ("SIGUSR1", True), ("SIGTERM", False)]
)
def test_ranks_at_different_paces_stop_at_one_call(job, name, is_watched):
    def script(rank):
        calls = []
        safedist.init() if is_watched else dist.init_process_group("gloo")
        for step in range(10**6):
            if (rank, step) == (1, 2):
                signal.signal(signal.Signals[name], lambda number, _: calls.append(number))
            if (rank, step) == (1, 5):
                os.kill(os.getpid(), signal.Signals[name])
            time.sleep(0.01 * (1 + rank))
            if safedist.should_stop():
                break
        assert safedist.should_stop() and len(calls) == (rank == 1)
        print(f"stopped at {step}")
        dist.barrier()

    job.run(script, nodes=[0, 0, 1])
    assert job.codes == [0, 0, 0] and len(set(job.output.splitlines())) == 1
    assert job.log.count(f"all ranks stop at this step, because of {name}") == 2 * is_watched


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_loaders_workers_survive_and_can_still_be_ended(job, method):
    def script():
        def start():
            return iter(DataLoader(range(10**6), num_workers=1, multiprocessing_context=method))

        del sys.modules["__main__"].__file__  # or a worker would run this script
        if os.getpgid(0) != os.getpid():
            os.setsid()
        safedist.init()
        earlier = start()
        next(earlier)
        assert not safedist.should_stop()
        later = start()
        next(later)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            os.killpg(0, number)
        time.sleep(0.3)
        assert [int(next(one)) for one in (earlier, later) for _ in range(9)][-1] == 9
        assert safedist.should_stop()

    assert job.run(script, 1).codes == [0]


def test_a_fork_servers_child_survives_a_signal_meant_for_the_shield_it_was_born_with(job):
    def script():
        from safedist._record.signals import shields

        shields.prepare(is_raised=False)
        shields.lower()
        assert not shields._raise_in(os.getpid())
        os.kill(os.getpid(), shields._RAISE)  # its parent had looked just before

    assert job.run(script, 1).codes == [0]


def test_a_forked_child_still_ends_on_sigterm(job):
    def script():
        import multiprocessing

        safedist.init()
        safedist.should_stop()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM and not safedist.should_stop()

    job.run(script, 1).assert_healthy()


def test_step_done_saves_and_exits_and_the_next_run_goes_on(job, truth):
    def script(rank):
        def at(step, place):
            if (rank, step, place) == (1, 3, "backward"):
                os.kill(os.getpid(), signal.SIGUSR1)

        is_first_run = not os.path.exists("last.pt")
        resumable.Training().run(400, at, pause=0.02 * is_first_run).save()

    assert job.run(script, nodes=[0, 1]).codes == [75, 75]
    assert is_whole_step(load(job.folder / "last.pt"), truth)
    assert not job.node(0).report_folders
    assert job.run(script, nodes=[0, 1]).codes[2:] == [0, 0]
    final = load(job.folder / "last.pt")
    assert is_same(weights_in(final), weights_in(truth[0][400]))


def test_safedist_run_waits_for_a_slow_save_and_does_not_restart(job):
    def script():
        dist.init_process_group("gloo")
        while not safedist.should_stop():
            cues.give(f"training-{dist.get_rank()}")
            time.sleep(0.05)
        cues.give("stopping")
        time.sleep(33 * (dist.get_rank() == 0))  # torchrun allows 30 s
        torch.save({}, f"saved-{dist.get_rank()}")
        sys.exit(75)

    job.write(script)
    agent = job.agent("--max_restarts=2", "--retry-exit-code=75")
    job.wait_for("training-0", "training-1")
    agent.send_signal(signal.SIGTERM)
    job.wait_for("stopping")
    for _ in range(2):
        agent.send_signal(signal.SIGTERM)
        time.sleep(0.5)
    assert job.wait().codes == [75] and (job.folder / "saved-0").exists()
    assert re.search("all ranks stopped at the same step, because of SIGTERM", job.log)


def test_a_rank_that_is_slow_to_exit_after_a_stop_is_no_failure(job):
    def script():
        checkpoint, rank = resumable.Training().run(1), dist.get_rank()
        os.kill(os.getpid(), signal.SIGUSR1)
        try:
            while True:
                checkpoint.step_done()
        finally:
            dist.destroy_process_group()
            if rank == 0:
                # This stands for Python's shutdown, which gives SIGTERM its default action.
                atexit.register(time.sleep, 600)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                cues.give("leaving")
            cues.wait_for("leaving")

    job.write(script)
    job.agent()
    assert "all ranks stopped at the same step, because of SIGUSR1" in job.wait().log
