"""A call that the backend never took leaves no trace in the record."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist

import safedist
from harness.releases import from_torch


@pytest.mark.parametrize("kind", ["refused", "meta", pytest.param("fake", marks=from_torch(2, 8))])
def test_a_rank_that_makes_such_calls_alone_stays_in_step(job, kind):
    def script(rank):
        from safedist._job import sessions

        def record():
            recorder = sessions.current().recorder
            world = recorder.groups.by_name["world"]
            position = world.position(0)
            sent = [n for name, n in position.issued.items() if name[:4] == "send" and n.least]
            ring = [(entry.index, entry.number) for entry in recorder.box.entries()]
            return world.calls, world.digest, world.last_call, world.irregular, sent, ring

        def communicate(is_real):
            device = "meta" if kind == "meta" and not is_real else "cpu"
            length = 3 if kind == "refused" and not is_real else 2
            with contextlib.suppress(RuntimeError, ValueError):
                pieces = [torch.ones(length, device=device) for _ in range(2)]
                dist.all_gather(pieces, torch.ones(2, device=device))
            if not is_real:
                with contextlib.suppress(RuntimeError, ValueError):
                    if kind != "meta" or hasattr(torch._C._distributed_c10d, "FakeWork"):
                        dist.send(torch.ones(2, 2, device=device).t(), 1)
            if kind == "fake":
                dist.barrier()

        mode = contextlib.nullcontext
        if kind == "fake":
            from torch._subclasses.fake_tensor import FakeTensorMode as mode
            from torch.distributed._tools import fake_collectives  # noqa: F401

        safedist.init(timeout=60)
        # The same stack makes real calls too, so that the hot path knows it.
        for is_real in [True, *[False] * (70 * (rank == 0)), True]:
            before = record()
            with contextlib.nullcontext() if is_real else mode():
                communicate(is_real)
            assert (record() != before) == is_real

    job.run(script).assert_healthy()


def test_a_refused_call_that_every_look_finds_under_way_is_no_mismatch(job):
    def script(rank):
        def slow_to_refuse(group, *args):
            time.sleep(0.1 * (len(args[0][0][0]) == 3))
            return allgather(group, *args)

        allgather, dist.ProcessGroup.allgather = dist.ProcessGroup.allgather, slow_to_refuse
        safedist.init(timeout=60)
        for length in [2, *[3] * (50 * (rank == 0)), 2]:
            with contextlib.suppress(RuntimeError, ValueError):
                dist.all_gather([torch.ones(length) for _ in range(2)], torch.ones(2))

    job.run(script).assert_healthy()
