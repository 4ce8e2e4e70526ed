"""A rescue where the host runs ahead of its GPU, and the checkpoints of models that need one."""

import copy
import os
import signal
import time

import fakegpu
import pytest
import torch
import torch.distributed as dist

import safedist
from harness import cues, resumable, sharded
from harness.releases import from_torch
from harness.resumable import is_whole_step, load


def dies_behind_the_others(rank):
    def at(step, place):
        if (rank, step, place) == (1, 12, "backward"):
            torch.cuda.synchronize()
            cues.wait_for("ahead")
            os.kill(os.getpid(), signal.SIGKILL)

    training = resumable.Training()
    training.run(2).save()
    training.run(15, at)  # in its first ten steps, DDP waits for the GPU
    cues.give("ahead")
    torch.cuda.synchronize()
    time.sleep(600)


def test_the_step_that_the_gpu_has_ended_is_saved_and_not_the_hosts(gpu_job):
    def script():
        resumable.write_truth(12)

    truth = resumable.read_truth(gpu_job.run(script).folder, 2)
    rescued = load(gpu_job.run(dies_behind_the_others).folder / "last.pt")
    assert rescued["step"] == 12 and is_whole_step(rescued, truth)
    assert "as of step" not in rescued["by_rank"][0]


def test_an_average_of_the_weights_is_rescued(gpu_job):
    def script(rank):
        resumable.dies_with_an_average(rank)

    rescued = load(gpu_job.run(script).folder / "last.pt")
    assert rescued["step"] == 12
    assert resumable.is_same(rescued["average"], load(gpu_job.folder / "average-1.pt"))


@from_torch(2, 15)
@pytest.mark.rig_only
def test_nothing_is_saved_after_a_cancelled_collective(gpu_job):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1, "FAKEGPU_DEAD_PEER": "error"}
    gpu_job.run(dies_behind_the_others, nodes=[0, 1], env=env)
    assert load(gpu_job.folder / "last.pt")["step"] == 2
    assert "cannot rescue the last step: a collective was cancelled" in gpu_job.log


def test_a_step_ends_without_waiting_for_the_gpu(gpu_job):
    def script():
        training = resumable.Training()
        scaler = torch.amp.GradScaler()
        scaler.scale(torch.ones(1, device=training.device))
        average = copy.deepcopy(training.model.module)
        checkpoint = safedist.resume("last.pt", scaler=scaler, average=average, **training.objects)
        for _ in range(3):
            training.step()
            checkpoint.step_done()
        fakegpu.busy(3)
        busy = torch.cuda.current_stream().record_event()
        torch.cuda.set_sync_debug_mode("error")
        checkpoint.step_done()
        assert not busy.query()
        torch.cuda.set_sync_debug_mode("default")
        assert checkpoint.save()
        dist.destroy_process_group()

    gpu_job.run(script).assert_healthy()


@pytest.mark.parametrize("wait", ["save", "barrier"])
def test_a_rank_that_loses_the_store_as_it_waits_on_it_still_rescues(gpu_job, wait):
    def script(rank):
        checkpoint = resumable.Training(timeout=10).run(3)
        if rank == 0:
            cues.wait_for("saving")
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        cues.give("saving")
        if wait == "barrier":
            safedist.barrier(timeout=10)
        checkpoint.save()

    assert load(gpu_job.run(script, nodes=[0, 1]).folder / "last.pt")["step"] == 3


def test_a_sharded_model_goes_on_as_in_an_unbroken_run(gpu_job):
    def script():
        safedist.init()
        for kind in ("fsdp1", "fsdp1 with original parameters", "fsdp2"):
            sharded.check_against_unbroken_run(kind)
        for kind in ("fsdp1 compiled", "fsdp2"):
            training = sharded.Training(kind)
            assert safedist.resume("fsdp1-3", **training.objects).step == 3
            assert {int(state["step"]) for state in training.optimizer.state.values()} == {3}
        dist.destroy_process_group()

    assert gpu_job.run(script).codes == [0, 0]
