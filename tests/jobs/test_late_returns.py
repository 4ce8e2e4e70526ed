"""A rank may go on, or finish, while its peer is still on its way back from their last call."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness.delays import return_late
from harness.releases import from_torch


@pytest.mark.parametrize("kind", ["from anyone", "many tags"])
@pytest.mark.parametrize("last_is_sent", [True, False])
def test_sends_that_cannot_be_paired_are_told_by_their_number(job, kind, last_is_sent):
    def script(rank):
        begin_delay = return_late(torch._C._distributed_c10d.Work, "wait")
        safedist.init(timeout=12 if kind == "from anyone" else 600)
        for number in range(70):
            source, tag = (0, number) if kind == "many tags" else (None, 0)
            if rank == 1:
                if number == 69:
                    begin_delay()
                dist.irecv(torch.ones(1), source, tag=tag).wait()  # shown
            elif number < 69 or last_is_sent:
                dist.send(torch.ones(1), 1, tag=tag)

    job.run(script)
    job.assert_healthy() if last_is_sent else job.assert_verdict("rank-exited", [0])


def test_a_recv_from_anyone_needs_only_one_sender_to_stay(job):
    def script(rank):
        begin_delay = return_late(torch._C._distributed_c10d.Work, "wait")
        safedist.init(timeout=600)
        works = [dist.irecv(torch.ones(1)) for _ in range(2 * (rank == 0))]
        dist.barrier()
        begin_delay()
        for work in works:
            work.wait()
        for _ in range(2 * (rank == 1)):
            dist.send(torch.ones(1), 0)

    job.run(script, ranks=3).assert_healthy()


@from_torch(2, 11)
@pytest.mark.parametrize(
    ("owner", "method", "with_ddp"), [("ProcessGroup", "allreduce", False), ("Work", "wait", True)]
)
def test_a_call_that_the_peer_has_made_from_cpp(job, owner, method, with_ddp):
    def script(rank):
        from torch.distributed import _functional_collectives as functional

        begin_delay = return_late(getattr(dist, owner), method)
        safedist.init(timeout=600)
        x = torch.ones(4)
        if with_ddp:
            safedist.wrap_ddp(nn.Linear(4, 2))(x).sum().backward()
        if rank == 0:
            functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD).elem)
            time.sleep(3 * with_ddp)
        else:
            begin_delay()
            dist.all_reduce(x)

    job.run(script).assert_healthy()


@from_torch(2, 11)
def test_a_call_that_is_several_collectives(job):
    def script(rank):
        from torch.distributed import _functional_collectives as functional

        begin_delay = return_late(dist, "_broadcast_coalesced")
        safedist.init(timeout=600)
        model, x = safedist.wrap_ddp(nn.BatchNorm1d(2)), torch.randn(4, 2)
        if rank == 0:  # so that the ranks differ in their calls from Python
            functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD).elem)
        else:
            dist.all_reduce(x)
            begin_delay()
        with torch.no_grad():
            model(x)  # broadcasts buffers of two types

    job.run(script).assert_healthy()
