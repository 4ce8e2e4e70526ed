"""A group that is not the job's is left alone, and a rank that is inside one only waits."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.distributed_c10d import _new_process_group_helper

import safedist
from harness import cues


@pytest.mark.parametrize("watch", ["init", "attach"])
def test_a_second_world_keeps_its_timeout_and_is_not_recorded(job, watch):
    def script(rank):
        from safedist._job import sessions

        def second_world():
            # Its ranks are the job's in reverse, and the table that is written for it is wrong.
            store, timeout = dist.FileStore("side", 2), timedelta(minutes=30)
            made = _new_process_group_helper(
                2, 1 - rank, [], "gloo", store, group_name="side", timeout=timeout
            )
            group = made[0] if isinstance(made, tuple) else made
            tables = c10d._world.pg_group_ranks if hasattr(c10d, "_world") else c10d._pg_group_ranks
            tables[group] = {0: 0, 1: 1}
            return group

        if watch == "init":
            safedist.init(timeout=60)
        else:
            dist.init_process_group("gloo")
        side, pair = second_world(), dist.new_group()
        safedist.attach(timeout=60)
        for group in (side, pair, None):
            dist.all_reduce(torch.ones(1), group=group)
        backend = side._get_backend(torch.device("cpu")) if hasattr(side, "_get_backend") else side
        assert backend.options._timeout == timedelta(minutes=30)
        if hasattr(c10d, "_get_default_timeout"):
            assert c10d._get_default_timeout("gloo") == timedelta(minutes=30)
        assert [group.calls for group in sessions.current().recorder.groups.all()] == [1, 1]

    job.run(script).assert_healthy()


@pytest.mark.parametrize("inside", ["making", "calling"])
def test_a_rank_that_waits_in_another_world_is_not_blamed(job, inside):
    def script(rank):
        safedist.init(timeout=4)
        dist.barrier()
        if rank == 2 and inside == "making":
            time.sleep(600)
        if rank > 0:
            store = dist.FileStore("side", 2)
            side = dist.ProcessGroupGloo(store, rank - 1, 2, timedelta(seconds=600))
            time.sleep(600 * (rank == 2))
            side.allreduce([torch.ones(1)]).wait()
        dist.barrier()

    job.start(script, ranks=3).wait_except(1).assert_verdict("rank-stuck", [2])


def test_a_wait_in_another_world_may_outlast_the_jobs_timeout(job):
    def script(rank):
        def join(place):
            made = _new_process_group_helper(
                2, place, [], "gloo", dist.FileStore("side", 2), group_name="side", timeout=long
            )
            return made[0] if isinstance(made, tuple) else made

        long = timedelta(seconds=600)
        safedist.init(timeout=3)
        dist.barrier()
        side = join(rank)
        time.sleep(6 * rank)
        dist.all_reduce(torch.ones(1), group=side)
        dist.barrier()

    job.run(script).assert_healthy()


@pytest.mark.parametrize("wait", ["rpc_sync", "to_here", "shutdown"])
def test_the_caller_of_an_rpc_only_waits(job, wait):
    def script(rank):
        from torch.distributed import rpc

        safedist.init(timeout=4)
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{os.getcwd()}/rpc",
            rpc_timeout=0,
            _transports=["uv"],
            _channels=["basic"],
        )
        if rank > 0:
            rpc.init_rpc(f"worker{rank}", rank=rank - 1, world_size=2, rpc_backend_options=options)
            cues.give(f"ready {rank}")
        cues.wait_for("ready 1")
        cues.wait_for("ready 2")
        time.sleep(600 * (rank == 2))
        if rank == 1 and wait == "rpc_sync":
            rpc.rpc_sync("worker2", time.sleep, (600,))
        elif rank == 1 and wait == "to_here":
            rpc.remote("worker2", time.sleep, (600,)).to_here()
        elif rank == 1:
            rpc.shutdown()
        dist.barrier()

    job.start(script, ranks=3, env={"TP_SOCKET_IFNAME": "lo"})
    job.wait_except(1).assert_verdict("rank-stuck", [2])
