"""Checkpoints of sharded models. Those of FSDP1 need a GPU, and are in tests/nccl."""

import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import safedist
from harness import cues, sharded
from harness.releases import from_torch
from harness.resumable import is_same, load

pytestmark = [from_torch(2, 8), pytest.mark.slow]


def test_each_kind_goes_on_as_in_an_unbroken_run(job):
    def script():
        safedist.init()
        for kind in ("fsdp2", "tensor parallel", "own experts", "stages"):
            sharded.check_against_unbroken_run(kind)

    assert job.run(script).codes == [0, 0] and "Warning" not in job.log


def test_only_what_differs_by_rank_beside_buffers_is_tied_to_the_size_of_the_world(job):
    def script(kind, steps):
        safedist.init()
        training = sharded.Training(kind)
        checkpoint = safedist.resume(kind, **training.objects)
        assert checkpoint.step == steps
        training.run(range(1), checkpoint)
        assert checkpoint.save()

    job.run(script, kind="fsdp2", steps=0).run(script, 1, kind="fsdp2", steps=1)
    job.run(script, kind="stages", steps=0).run(script, 1, kind="stages", steps=1)
    assert job.codes == [0] * 5 + [1] and "with a world size of 2" in " ".join(job.log.split())


def test_a_folder_of_format_1_loads(job):
    def script():
        from torch.distributed.fsdp import fully_shard

        safedist.init()
        model = fully_shard(nn.Linear(2, 2, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
        assert safedist.resume("last", model=model, optimizer=optimizer).step == 7
        assert model.weight.full_tensor().tolist() == [[1, 2], [3, 4]]
        momentum = optimizer.state[model.weight]["momentum_buffer"].full_tensor()
        assert momentum.tolist() == [[5, 6], [7, 8]] and optimizer.param_groups[0]["lr"] == 0.25

    shutil.copytree(Path(__file__).parents[1] / "samples" / "sharded-1", job.folder / "last")
    assert job.run(script, 1).codes == [0]


def test_a_state_that_an_object_cannot_take_is_refused(job):
    def script():
        def refused(message, **objects):
            with pytest.raises(safedist.ModelMismatchError, match=message):
                safedist.resume("last", model=training.model, **objects)

        safedist.init()
        training = sharded.Training("fsdp2")
        checkpoint = safedist.resume("last", **training.objects)
        training.run(range(1), checkpoint)
        assert checkpoint.save()
        parameters = list(training.model.parameters())
        refused("no state of that name", renamed=training.optimizer)
        refused("another kind", optimizer=torch.optim.SGD(parameters, 0.1, 0.9))
        groups = [{"params": parameters[:1]}, {"params": parameters[1:]}]
        refused("groups have other parameters", optimizer=torch.optim.Adam(groups))

    assert job.run(script, 1).codes == [0]


def test_others_files_stay_in_the_folder_and_a_full_disk_is_named(job):
    def script():
        safedist.init()
        training = sharded.Training("fsdp2")
        os.mkdir("last")
        Path("last/best.pt").write_text("best")
        with pytest.raises(safedist.ConfigError, match="holds the working directory"):
            safedist.resume(os.getcwd(), **training.objects)
        checkpoint = safedist.resume("last", **training.objects)
        for step in range(3):
            training.run([step], checkpoint)
            assert checkpoint.save() and checkpoint.save()
        os.rename("last.previous", "gone")
        os.rename("last", "last.previous")  # where a writer may be killed
        checkpoint = safedist.resume("last", **training.objects)
        assert checkpoint.step == 3 and os.listdir("last") == ["best.pt"]
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        assert not checkpoint.save()

    assert job.run(script, 1).codes == [0] and "last: File too large" in job.log
    assert (job.folder / "last/best.pt").read_text() == "best"
    assert load(job.folder / "last.previous/rest.pt")["step"] == 3
    assert not list(job.folder.glob(".last*"))


def test_a_sharded_model_resumes_in_a_world_of_another_size(job):
    def script(rank, steps, path, width):
        from torch.distributed.fsdp import fully_shard

        safedist.init()
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(nn.Linear(4, width), nn.Linear(width, 1)))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        checkpoint = safedist.resume(path, model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in range(checkpoint.step, steps):
            optimizer.zero_grad()
            model(torch.ones(2, 4)).sum().square().backward()
            optimizer.step()
            scheduler.step()
            checkpoint.step_done()
            assert checkpoint.save()
        torch.save([p.full_tensor() for p in model.parameters()], f"{path}-{rank}.pt")
        cues.give(f"{path}-{steps}")

    job.run(script, 1, steps=5, path="unbroken", width=6)
    job.run(script, steps=3, path="last", width=6)
    next((job.folder / "last").glob("__1_*")).write_bytes(b"")
    job.run(script, 1, steps=5, path="last", width=6)
    assert job.codes == [0] * 4 and "resuming after step 2" in job.log and "is damaged" in job.log
    assert is_same(load(job.folder / "last-0.pt"), load(job.folder / "unbroken-0.pt"), 1e-6)
    job.run(script, 1, steps=6, path="last", width=7)
    assert "does not fit the model" in job.log and not job.gave("last-6")
