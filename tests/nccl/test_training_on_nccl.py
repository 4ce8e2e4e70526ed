"""Real training: the same weights as without safedist, the right devices, and planted faults."""

import os
import time

import fakegpu
import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness.plain import init_nccl, own_gpu
from harness.releases import IS_NCCL2, RELEASE, from_torch


def train(rank, kind, is_watched, fault):
    if is_watched:
        safedist.init(timeout=20 if fault == "stuck" else 600, device_id=own_gpu())
    else:
        init_nccl(device_id=own_gpu())
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)).cuda()
    if kind == "DDP":
        model = (safedist.wrap_ddp if is_watched else nn.parallel.DistributedDataParallel)(model)
    else:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step, batch in enumerate(torch.randn(4, 2, 5, 4)):
        if fault == "stuck" and (rank, step) == (3, 2):
            time.sleep(600)  # shown
        model(batch[rank // 2].cuda()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = [p if kind == "DDP" else p.full_tensor() for p in model.parameters()]
    os.write(1, f"{rank} {[p.detach().cpu().tolist() for p in whole]}\n".encode())
    dist.destroy_process_group()


KINDS = ["DDP", pytest.param("FSDP2 on a 2-D mesh", marks=from_torch(2, 6))]


@pytest.mark.parametrize("kind", KINDS)
def test_training_gives_the_same_weights_as_without_safedist(gpu_job, kind):
    gpu_job.run(train, 4, kind=kind, is_watched=True, fault=None).assert_healthy()
    gpu_job.run(train, 4, kind=kind, is_watched=False, fault=None)
    weights = gpu_job.output.splitlines()
    assert len(weights) == 8 and "nan" not in weights[0]
    assert weights[:4] == weights[4:]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stuck_rank_is_named_at_the_users_line(gpu_job, kind):
    gpu_job.run(train, 4, kind=kind, is_watched=True, fault="stuck")
    gpu_job.assert_verdict("rank-stuck", [3])


@pytest.mark.rig_only
def test_each_rank_keeps_to_its_own_gpu_in_every_helper(gpu_job):
    def script(rank):
        started = safedist.init()
        assert (started.backend, started.device) == ("nccl", torch.device("cuda", rank))
        assert started.timeouts.nccl == started.timeouts.process_group
        assert dist.group.WORLD.bound_device_id == (started.device if binds else None)
        dist.barrier()
        safedist.barrier(timeout=60)
        model = safedist.wrap_ddp(nn.Linear(2, 2).cuda())
        assert model.device_ids == [rank]
        safedist.check_in_sync(model)
        assert safedist.on_any_rank(rank == 1)
        with safedist.main_first():
            pass
        assert fakegpu.contexts() == [rank]

    binds = IS_NCCL2
    gpu_job.run(script).assert_healthy()
    assert "guess" not in gpu_job.log.lower()
    assert "NCCL enforces it" in gpu_job.log


@pytest.mark.rig_only
def test_a_later_set_device_moves_the_barrier_unless_torch_has_bound_the_group(gpu_job):
    def script(rank):
        safedist.init()
        torch.cuda.set_device(rank + 2)
        dist.barrier()
        safedist.barrier()
        assert safedist.on_any_rank(rank == 1)
        assert torch.cuda.current_device() == rank + 2
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        if not binds and hasattr(backend, "_comm_ptr"):
            assert backend._comm_ptr(), "the barrier made no communicator on the current GPU"

    # In the wheels of 2.16 this variable does nothing.
    binds = RELEASE >= (2, 16)
    gpu_job.run(script, env={"TORCH_DIST_USE_NCCL2": 0}).assert_healthy()


@pytest.mark.rig_only
@pytest.mark.parametrize("is_watched", [False, True])
def test_an_unmodified_script_may_count_on_the_gpu_that_torch_picks(gpu_job, is_watched):
    def script(rank):
        del os.environ["LOCAL_RANK"]  # as under srun
        if is_watched:
            safedist.attach()
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank)
        x = torch.ones(1, device="cuda")
        dist.all_reduce(x)
        assert x.item() == 2
        dist.destroy_process_group()

    assert gpu_job.run(script, nodes=[0, 1]).codes == [0, 0]


@pytest.mark.rig_only
def test_a_device_that_the_script_chose_stays(gpu_job):
    def script(rank):
        torch.cuda.set_device(3 - rank)
        assert safedist.init().device.index == 3 - rank
        dist.barrier()
        assert fakegpu.contexts() == [3 - rank]

    gpu_job.run(script).assert_healthy()


@pytest.mark.rig_only
def test_gloo_gets_no_device(gpu_job):
    def script():
        assert safedist.init("gloo").device.type == "cpu"
        safedist.barrier(device_ids=[0])
        assert not torch.cuda.is_initialized()

    gpu_job.run(script).assert_healthy()
