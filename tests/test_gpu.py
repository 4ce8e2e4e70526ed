"""The paths that need real NCCL."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist

GPUS = torch.cuda.device_count()
RANKS = min(GPUS, 2)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
two_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
ON_GPUS = {"env": {"CUDA_VISIBLE_DEVICES": "0,1"}, "fresh": True}


def test_training_on_nccl(job):
    def script(rank):
        started = safedist.init(timeout=120)
        assert (started.backend, started.device) == ("nccl", torch.device("cuda", rank))
        dist.barrier()
        model = safedist.wrap_ddp(nn.Linear(2, 2).to(started.device))
        assert model.device_ids == [rank]
        model(torch.ones(2, device=started.device)).sum().backward()
        safedist.barrier()

    job.run(script, RANKS, **ON_GPUS).assert_healthy()
    assert "best-guess" not in job.log


@two_gpus
def test_a_stuck_rank_is_reported_before_nccl_gives_up(job):
    def script(rank):
        tensor = torch.ones(1, device=safedist.init(timeout=20).device)
        dist.all_reduce(tensor)
        if rank == 1:
            time.sleep(600)  # shown
        dist.all_reduce(tensor)  # shown
        torch.cuda.synchronize()

    job.run(script, **ON_GPUS).assert_verdict("rank-stuck", [1])


@two_gpus
def test_a_crash_ends_a_rank_that_waits_in_item(job):
    def script(rank):
        tensor = torch.ones(1, device=safedist.init(timeout=60).device)
        dist.all_reduce(tensor)
        tensor.item() / (1 - rank)  # shown
        dist.all_reduce(tensor)
        tensor.item()

    job.run(script, **ON_GPUS).assert_verdict("rank-crashed", [1])
