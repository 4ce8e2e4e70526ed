"""What NCCL demands of safedist, tested without a GPU."""

import ctypes
import os
import signal
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import safedist
from harness import cues, fakes
from harness.job import ABORTED
from harness.processes import wait_until
from safedist._job.devices import barrier_gpu, pick_gpu, plan_nccl
from safedist._torch import cuda
from safedist._torch.errors import echo_of


@pytest.mark.parametrize("work", [True, False], ids=["work", "no work"])
def test_an_issued_collective_is_reported_at_the_timeout_and_left_to_torch(job, work):
    """Also: no thread of safedist's touches CUDA or a Work on the way."""

    def script(rank):
        gpus = fakes.Gpus(2, collectives_return_work=work)
        safedist.init(timeout=4)
        if rank == 0:
            dist.all_reduce(torch.ones(1), async_op=True)  # shown
            gpus.finish_queued_work()
        else:
            cues.wait_for_log("is stuck")  # shown
            time.sleep(1)
            dist.all_reduce(torch.ones(1), async_op=True)
            gpus.finish_queued_work()

    job.run(script).assert_verdict("rank-stuck", [1])
    assert job.codes == [0, 0]
    assert "another thread" not in job.log


def test_a_host_that_has_run_ahead_is_no_waiter_once_the_others_catch_up(job):
    def script(rank):
        gpus = fakes.Gpus(2)
        safedist.init(timeout=3)
        time.sleep(rank)
        dist.all_reduce(torch.ones(1))
        gpus.finish_queued_work()
        time.sleep(5)

    job.run(script).assert_healthy(quiet=False)


def test_waiting_for_the_gpu_says_nothing_of_a_group_that_is_idle(job):
    def script(rank):
        gpus = fakes.Gpus(2, counts_completions=True)
        safedist.init(timeout=4)
        busy = dist.new_group()
        dist.all_reduce(torch.ones(1))
        for _ in range(5):
            time.sleep(1.5 * rank)
            dist.all_reduce(torch.ones(1), group=busy)
            gpus.finish_queued_work()

    job.run(script).assert_healthy(quiet=False)


def test_a_long_wait_on_a_patient_group_is_not_charged_to_the_world(job):
    def script(rank):
        gpus = fakes.Gpus(2, counts_completions=True)
        safedist.init(timeout=3)
        patient = dist.new_group(timeout=timedelta(hours=2))
        dist.all_reduce(torch.ones(1))
        time.sleep(7 * rank)
        dist.all_reduce(torch.ones(1), group=patient)
        gpus.finish_queued_work()

    job.run(script).assert_healthy()


def test_a_rank_whose_receive_is_enqueued_only_waits(job):
    def script(rank):
        gpus = fakes.Gpus(3, collectives_return_work=False)
        safedist.init(timeout=4)
        if rank == 2:
            time.sleep(600)
        dist.group.WORLD.recv([torch.ones(1)], rank + 1, 0)
        gpus.finish_queued_work()

    job.start(script, ranks=3)
    wait_until(lambda: job.nodes[0].report_folders, "a report")
    assert (job.report["kind"], job.report["culprits"]) == ("rank-stuck", [2])


def test_a_mismatch_that_hangs_in_item_is_likely_at_once_and_reported_at_the_timeout(job):
    def script(rank):
        fakes.Gpus(3)
        safedist.init(timeout=9)
        loss = SimpleNamespace(item=ctypes.CDLL(None).pause)
        if rank == 1:
            work = dist.broadcast(torch.ones(1), 0, async_op=True)
        else:
            work = dist.all_reduce(torch.ones(1), async_op=True)
        loss.item()
        work.wait()

    job.start(script, ranks=3)
    wait_until(lambda: job.nodes[0].report_folders, "a report")
    assert (job.report["kind"], job.report["culprits"]) == ("collective-mismatch", [1])
    assert "likely collective-mismatch, not proven" in job.log and job.codes == [None] * 3


def test_silent_ranks_that_are_ahead_are_waiters(job):
    def script(rank):
        fakes.Gpus(3)
        safedist.init(timeout=4)
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            time.sleep(600)  # shown
        dist.all_reduce(torch.ones(1))  # shown
        # Locked twice, with the GIL held. Unlike a sleep, this outlasts the signal for the stack.
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    job.run(script, ranks=3).assert_verdict("rank-stuck", [1])
    assert job.codes[1] == ABORTED and set(job.codes) <= {ABORTED, -signal.SIGKILL}


def test_a_silent_rank_for_which_nobody_waits_is_no_fault(job):
    def script(rank):
        fakes.Gpus(2)
        safedist.init(timeout=3)
        dist.all_reduce(torch.ones(1))
        ctypes.PyDLL(None).sleep(7) if rank else time.sleep(7)

    job.run(script).assert_healthy()


def test_sigterm_ends_a_process_that_cannot_get_the_gil(job):
    def script():
        safedist.init(timeout=600)
        cues.give("started")
        sum(iter(int, 1))

    job.start(script, ranks=1).wait_for("started")
    time.sleep(0.5)
    job.processes[0].send_signal(signal.SIGTERM)
    assert job.wait().codes == [-signal.SIGALRM]


def test_synchronize_lets_go_of_the_gil_first_where_torch_holds_it(job):
    def script():
        gpus = fakes.Gpus(1)
        safedist.init()
        torch.cuda.synchronize()
        print([call for call in gpus.calls if "synchronize" in call])

    job.run(script, ranks=1).assert_healthy()
    first = ["Stream.synchronize"] if torch.__version__.startswith(("1.", "2.0.")) else []
    assert job.output.strip() == str([*first, "synchronize"])


@pytest.mark.parametrize("end", ["raise", "abort"])
def test_a_victim_that_fails_first_is_not_blamed(job, end):
    def script(rank):
        fakes.Gpus(3)
        safedist.init(timeout=600)
        if rank == 1:
            time.sleep(600)
        dist.all_reduce(torch.ones(1))
        time.sleep(2)
        if rank == 0 and end == "raise":
            raise RuntimeError("NCCL communicator was aborted on rank 0.")
        if rank == 0:
            os.abort()
        time.sleep(600)

    job.start(script, ranks=3)
    wait_until(lambda: job.nodes[0].report_folders, "a report")
    assert job.report["culprits"] in ([], [1])


def test_a_small_send_to_a_rank_that_has_left_is_no_proof(job):
    def script(rank):
        fakes.Gpus(2)
        safedist.init(timeout=600)
        if rank == 0:
            work = dist.broadcast(torch.ones(1), 0, async_op=True)
            time.sleep(6)
            cues.give(f"finished {work is not None}")
            os._exit(0)

    job.run(script).assert_healthy()
    assert job.gave("finished True")


def test_each_rank_takes_its_own_gpu_and_barriers_follow_it(job):
    def script(rank):
        gpus = fakes.Gpus(4)
        started = safedist.init()
        assert (started.backend, started.device) == ("nccl", torch.device("cuda", rank))
        assert started.timeouts.nccl == started.timeouts.process_group
        bound = gpus.init_arguments.get("device_id")
        assert bound == (started.device if binds else None)
        assert ("NCCL_ASYNC_ERROR_HANDLING" in gpus.init_variables) == (not enforces)
        dist.barrier()
        safedist.barrier()
        try:
            torch.cuda.set_device(rank + 2)
        except safedist.ConfigError as error:
            assert binds and "before safedist.init()" in str(error)
        dist.barrier()
        assert gpus.barrier_devices == [[rank], [rank], [rank if binds else rank + 2]]

    binds, enforces = cuda.binds_device_itself(), cuda.enforces_timeout_by_default()
    job.run(script).assert_healthy()
    assert ("set NCCL_ASYNC_ERROR_HANDLING=1" in job.log) == (not enforces)


def test_a_device_that_the_script_chose_stays(job):
    def script(rank):
        gpus = fakes.Gpus(2)
        torch.cuda.set_device(1 - rank)
        assert safedist.init().device.index == 1 - rank
        assert gpus.calls.count("set_device") == 1

    job.run(script).assert_healthy()


def test_gloo_gets_no_device(job):
    def script():
        gpus = fakes.Gpus(2)
        assert safedist.init("gloo").device.type == "cpu"
        safedist.barrier(device_ids=[0])
        assert gpus.current is None and gpus.init_arguments.get("device_id") is None
        assert gpus.barrier_devices == [[]]

    job.run(script).assert_healthy()


@pytest.mark.parametrize(
    ("local_rank", "gpus", "current", "crowded", "expected"),
    [
        (3, 8, None, True, 3),
        (3, 1, None, True, 0),  # one visible GPU per process
        (3, 8, 5, True, 5),
        (3, 8, 0, True, 3),  # the script only touched CUDA
        (3, 8, 0, False, 0),
    ],
)
def test_pick_gpu(local_rank, gpus, current, crowded, expected):
    assert pick_gpu(local_rank, gpus, current, crowded) == expected


def test_a_barrier_runs_where_the_script_works():
    assert barrier_gpu(current=1, after_init=1, used=None) == 1
    assert barrier_gpu(current=1, after_init=1, used=3) == 3
    assert barrier_gpu(current=2, after_init=1, used=1) == 2


@pytest.mark.parametrize(
    ("variables", "new_torch", "added", "enforced"),
    [
        ({}, False, {"NCCL_ASYNC_ERROR_HANDLING": "1"}, True),
        ({}, True, {}, True),
        ({"NCCL_BLOCKING_WAIT": "1"}, False, {}, True),
        ({"NCCL_ASYNC_ERROR_HANDLING": "0"}, False, {}, False),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, True, {}, False),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, False, {"NCCL_ASYNC_ERROR_HANDLING": "1"}, True),
    ],
)
def test_nccl_is_made_to_enforce_the_timeout_unless_the_user_objects(
    variables, new_torch, added, enforced
):
    plan = plan_nccl(variables, new_torch)
    assert (plan.variables, plan.enforced) == (added, enforced)


@pytest.mark.parametrize(
    ("error", "echo"),
    [
        (RuntimeError("NCCL communicator was aborted on rank 3."), "other"),
        (RuntimeError("ncclRemoteError: ... remote process exited or network error"), "closed"),
        (RuntimeError("Watchdog caught collective operation timeout: WorkNCCL(...)"), "timeout"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), ""),
        (ConnectionError("Connection closed by peer"), ""),
    ],
)
def test_backend_errors_are_echoes(error, echo):
    assert echo_of(error) == echo
