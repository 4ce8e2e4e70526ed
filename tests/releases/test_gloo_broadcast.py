"""safedist's knowledge of gloo's broadcast, checked against the real one."""

import time

import torch
import torch.distributed as dist

from harness import cues
from safedist._system.torch_text.gloo_broadcast import needed_by


def test_no_member_gets_through_without_those_that_it_is_said_to_need(job):
    def script(rank):
        dist.init_process_group("gloo")
        # gloo aborts a process whose last reference to a tensor it drops during the exit.
        members, x = list(range(5)), torch.ones(1)
        for late in members:
            dist.barrier()
            if rank == late:
                time.sleep(0.5)
                cues.give(late)
            dist.broadcast(x, 3)
            if late in needed_by(rank, 3, members):
                assert cues.was_given(late), f"rank {rank} has not needed rank {late}"
        dist.barrier()

    assert [needed_by(rank, 3, range(5)) for rank in range(5)] == [
        [3],
        [3, 4],
        [3],
        [0, 2, 4],
        [1, 3],
    ]
    assert job.run(script, ranks=5).codes == [0] * 5
