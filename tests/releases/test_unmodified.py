"""Scripts that never import safedist, under `safedist protect` and `safedist run`."""

import json
import os
import pickle
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed import barrier, init_process_group
from torch.nn.parallel import DistributedDataParallel

SAFEDIST = [sys.executable, "-m", "safedist"]


def protect_ranks(job, script, env=None):
    job.write(script)
    for rank in range(2):
        place = {"RANK": rank, "WORLD_SIZE": 2, **job.master, **(env or {})}
        job.start_command([*SAFEDIST, "protect", sys.executable, job.script], env=place)
    return job.wait()


@pytest.mark.parametrize("form", [["train.py"], ["-m", "train"]])
def test_the_script_starts_as_it_would_have(job, form):
    def script():
        site = sys.modules.get("sitecustomize")
        main = sys.modules["__main__"]
        loaded = [name for name in sys.modules if name.startswith(("tor", "safe"))]
        print(json.dumps([sys.argv, sys.path, main.__file__, site.__file__, loaded]))

    job.write(script)
    (job.folder / "theirs").mkdir()
    (job.folder / "theirs" / "sitecustomize.py").touch()
    path = os.pathsep.join([str(job.folder / "theirs"), job.environment(0, {})["PYTHONPATH"]])
    for prefix in ([], [*SAFEDIST, "protect"]):
        command = [*prefix, sys.executable, *form, "--lr", "a b", "--", "-m"]
        job.start_command(command, env={"PYTHONPATH": path})
    plain, protected = job.wait().output.splitlines()
    assert plain == protected
    assert job.log == ""


@pytest.mark.slow
def test_functions_that_are_imported_by_name_are_protected(job):
    def script(rank):
        assert init_process_group("gloo", timeout=timedelta(seconds=60)) is None
        barrier(device_ids=[0])
        model = DistributedDataParallel(nn.Linear(2, 2))
        assert type(model) is DistributedDataParallel
        assert b"safedist" not in pickle.dumps(model)
        assert pickle.loads(pickle.dumps(barrier)) is dist.barrier
        DistributedDataParallel(nn.Linear(2, 2 + rank))  # shown

    protect_ranks(job, script).assert_verdict("model-mismatch", [0, 1])


@pytest.mark.slow
def test_the_comparison_can_be_turned_down_from_outside(job):
    def script(rank):
        dist.init_process_group("gloo")
        network = nn.Sequential()
        network.add_module(f"head_{rank}", nn.Linear(2, 2))
        DistributedDataParallel(network)(torch.ones(2)).sum().backward()

    protect_ranks(job, script, {"SAFEDIST_VERIFY": "warn"}).assert_healthy(quiet=False)
    assert "head_1.weight" in job.log


@pytest.mark.slow
def test_a_worker_that_runs_an_unguarded_script_again_is_no_rank(job):
    def script():
        import safedist

        safedist.attach()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if __name__ == "__main__":
            worker = mp.get_context("spawn").Process(target=print, args=["worked"])
            worker.start()
            worker.join()

    job.write(script)
    job.start_script(fresh=True)
    job.wait().assert_healthy()
    assert "worked" in job.output and len(job.messages) == 1


@pytest.mark.slow
def test_children_of_spawn_are_protected(job):
    def script():
        def work(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            time.sleep(600 * rank)  # shown
            dist.all_reduce(torch.ones(1))  # shown

        if __name__ == "__main__":
            mp.spawn(work, nprocs=2)

    job.write(script)
    command = [*SAFEDIST, "protect", "--timeout=20s", sys.executable, job.script]
    job.start_command(command, env=job.master)
    job.wait().assert_verdict("rank-stuck", [1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["protect"], "no command was given"),
        (["protect", "train.py"], "Use: safedist protect python train.py"),
        (["protect", "--timeout=soon", "python"], "--timeout='soon' is not a timeout"),
        (["run", "--nproc-per-node", "x", "train.py", "--t", "5"], "nproc_per_node value: x"),
        (["run", "--timeout=10:00", "train.py"], "--timeout='10:00' is not a timeout"),
    ],
)
def test_a_bad_command_line_gets_one_line(words, message):
    result = subprocess.run([*SAFEDIST, *words], capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_group_of_a_checkpoints_child_process_is_left_to_torch(job):
    def script():
        if __name__ == "__main__":
            from torch.distributed.checkpoint import state_dict_saver as saver

            dist.init_process_group("gloo")
            options = {"async_checkpointer_type": saver.AsyncCheckpointerType.PROCESS}
            saver.async_save({"weight": torch.ones(2)}, checkpoint_id="saved", **options).result()
            dist.destroy_process_group()

    pytest.importorskip("torch.distributed.checkpoint._async_process_executor")
    job.write(script)
    place = {"RANK": 0, "WORLD_SIZE": 1, **job.master}
    job.start_command([*SAFEDIST, "protect", sys.executable, job.script], env=place)
    job.wait().assert_healthy()
    assert len(job.messages) == 1
