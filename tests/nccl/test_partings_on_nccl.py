"""Where the ranks parted, though their hosts have run on."""

import fakegpu
import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues
from harness.job import ABORTED
from harness.releases import from_torch

pytestmark = from_torch(2, 14)


@pytest.mark.parametrize("ahead", [0, 100])
def test_the_branch_is_shown_however_far_the_hosts_have_come(gpu_job, ahead):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        dist.all_reduce(x)
        if rank == 1:  # shown
            dist.all_reduce(x.repeat(2))  # shown
        for _ in range(ahead):
            dist.all_reduce(x)
        dist.barrier()

    gpu_job.run(script, 3).assert_verdict("collective-mismatch", [1])
    assert "Move the call out of the `if`" in gpu_job.report["advice"]


def test_a_save_under_a_rank_guard_blames_the_saver(gpu_job):
    def script(rank):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.fsdp import fully_shard

        safedist.init(timeout=600)
        model = fully_shard(nn.Linear(6, 6).cuda())
        model(torch.ones(2, 6, device="cuda")).sum().backward()
        if rank == 0:  # shown
            whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
            whole["weight"].cpu()
        dist.destroy_process_group()

    gpu_job.run(script, 3).assert_verdict("collective-mismatch", [0])
    assert "Call it on every rank" in gpu_job.report["advice"]


def test_an_exception_whose_finally_blocks_is_the_verdict(gpu_job):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        try:
            if rank == 0:
                raise KeyError("label")  # shown
            dist.all_reduce(x)
            x.sum().item()
        finally:
            dist.barrier()

    gpu_job.run(script, 3).assert_verdict("rank-crashed", [0])


def test_an_exception_that_left_the_forward_pass_is_named(gpu_job):
    def script(rank):
        class Net(nn.Linear):
            def forward(self, x):
                assert (rank, step) != (1, 2)
                return super().forward(x)

        safedist.init(timeout=600)
        model = safedist.wrap_ddp(Net(4, 4).cuda())
        for step in range(6):  # noqa: B007
            try:  # shown
                loss = model(torch.ones(4, device="cuda")).sum()
            except AssertionError:
                continue
            loss.backward()
        dist.barrier()

    gpu_job.run(script, 3).assert_verdict("collective-mismatch", [1])
    assert gpu_job.report["advice"].startswith("The forward pass raised an exception on rank 1")


@pytest.mark.parametrize("steps", [0, 1])
def test_a_broadcast_that_a_rank_left_out_before_ddp_is_no_fault_of_the_transport(gpu_job, steps):
    def script(rank):
        # The others may get through the constructor, and then only the timeout ends the job.
        device = safedist.init(timeout=20).device
        dist.barrier()
        if rank != 2:  # shown
            dist.broadcast(torch.ones(4, device=device), 0)  # shown
        model = safedist.wrap_ddp(nn.Linear(4, 4).to(device))
        for _ in range(steps):
            model(torch.ones(2, 4, device=device)).sum().backward()
            torch.cuda.synchronize()

    gpu_job.run(script, 3).assert_verdict("collective-mismatch", [2])


@pytest.mark.rig_only
def test_a_read_puts_off_the_end_while_only_fsdps_prefetch_hangs(gpu_job):
    def script(rank):
        from torch.distributed.fsdp import fully_shard

        safedist.init(timeout=600)
        trunk, *experts = (nn.Linear(4, width).cuda() for width in (4, 2, 8))
        for module in (trunk, *experts):
            fully_shard(module)
            module(torch.ones(4, device="cuda")).sum().backward()
        torch.cuda.synchronize()
        trunk.set_modules_to_forward_prefetch([experts[rank]])
        features = trunk(torch.ones(4, device="cuda"))
        fakegpu.busy(14 * rank)
        features.cpu()
        cues.give(f"saved {rank}")
        torch.cuda.synchronize()

    gpu_job.start(script).wait_for("saved 1")


@pytest.mark.rig_only
def test_a_hook_in_backward_puts_off_the_end(gpu_job):
    def script(rank):
        def save(gradient):
            fakegpu.busy(14)
            gradient.cpu()
            cues.give("saved")

        safedist.init(timeout=600)
        model = safedist.wrap_ddp(nn.Linear(4, 4).cuda())
        x = torch.ones(4, device="cuda", requires_grad=True)
        for _ in range(2):
            model(x).sum().backward()
        dist.all_reduce(x.detach().clone())
        torch.cuda.synchronize()
        if rank == 0:
            dist.broadcast(x.detach(), 1)
        else:
            features = x * 2
            features.register_hook(save)
            model(features).sum().backward()
        x.sum().item()

    assert gpu_job.run(script).codes == [ABORTED] * 2 and gpu_job.gave("saved")


def test_a_backward_pass_that_is_skipped_under_fsdp_is_called_that(gpu_job):
    def script(rank):
        from torch.distributed.fsdp import fully_shard

        x = torch.ones(2, 8, device=safedist.init(timeout=600).device)
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda()
        for module in (*model, model):
            fully_shard(module)
        for step in range(4):
            loss = model(x).sum()
            if (rank, step) == (1, 2):  # shown
                break
            loss.backward()
        dist.all_reduce(x)
        x.tolist()

    gpu_job.run(script).assert_verdict("collective-mismatch", [1])
    assert gpu_job.report["advice"].startswith("Rank 1 skipped a backward pass")
    assert "forward" not in gpu_job.report["advice"]
