"""On gloo, the collectives that C++ issues are described by torch's hooks or its recorder."""

import time

import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness.releases import from_torch

pytestmark = from_torch(2, 11)


def test_a_mismatch_of_functional_collectives_is_proved_with_sizes_and_lines(job):
    def script(rank):
        from torch.distributed import _functional_collectives as functional

        safedist.init(timeout=600)
        x = functional.all_reduce(torch.ones(4), "sum", dist.group.WORLD) + 1
        if rank == 1:
            x = functional.broadcast(x, 0, dist.group.WORLD)  # shown
        else:
            x = functional.all_reduce(x, "sum", dist.group.WORLD)  # shown
        functional.wait_tensor(x.elem)

    job.run(script, ranks=3).assert_verdict("collective-mismatch", [1])
    job.assert_ended_on_proof()
    assert "rank 1 issued broadcast float32[4]" in job.log
    assert "where ranks 0, 2 issued all_reduce float32[4]" in job.log
    assert "different tensors" not in job.report["advice"]


def test_a_bucket_of_ddps_is_shown_with_its_size(job):
    def script(rank):
        safedist.init(timeout=4)
        model = safedist.wrap_ddp(nn.Linear(4, 2))
        time.sleep(600 * rank)
        model(torch.ones(4)).sum().backward()  # shown

    job.run(script).assert_verdict("rank-stuck", [1])
    assert "in DDP's gradient all_reduce float32[10]" in job.log


def test_a_call_from_cpp_pairs_with_the_same_call_from_python(job):
    def script(rank):
        from torch.distributed import _functional_collectives as functional

        safedist.init(timeout=600)
        x = torch.ones(4)
        time.sleep(3 * (rank == 2))
        if rank == 0:
            functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD).elem)
        else:
            dist.all_reduce(x)
        dist.barrier()  # which is not the same call from Python on all ranks
        time.sleep(1)

    job.run(script, ranks=3).assert_healthy()


def test_the_line_that_awaits_a_call_is_not_taken_for_the_one_that_issued_it(job):
    def script(rank):
        from torch.distributed._functional_collectives import all_reduce, broadcast

        safedist.init(timeout=600)
        dist.barrier()
        x, world = torch.ones(4), dist.group.WORLD
        issue, option = (broadcast, 0) if rank == 1 else (all_reduce, "sum")
        x = issue(x, option, world)  # shown
        if rank == 1:
            print(x + 1)
        x.sum()

    job.run(script, ranks=3).assert_verdict("collective-mismatch", [1])
    assert "part at" not in job.log
    assert "`if`" not in job.report["advice"]
