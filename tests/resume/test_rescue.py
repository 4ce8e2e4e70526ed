"""After a failure, a survivor saves one whole step, or says why it does not."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues, resumable, toy
from harness.releases import from_torch
from harness.resumable import is_same, is_whole_step, load, weights_in


def fails(rank, victim, fault, where):
    def at(step, place):
        if (rank, step, place) == (victim, 5, where) and not cues.was_given("failed"):
            cues.give("failed")
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600 * (fault == "hang"))
            raise KeyError("label")

    training = resumable.Training(timeout=3 if fault == "hang" else 600)
    training.run(12, at).save()


@pytest.mark.parametrize(
    ("victim", "fault", "where", "nodes"),
    [
        (0, "kill", "backward", [0, 0]),
        (1, "raise", "forward", [0, 1]),
        (1, "hang", "backward", [0, 1]),
    ],
)
def test_the_job_goes_on_as_if_it_had_not_failed(job, truth, victim, fault, where, nodes):
    job.run(fails, nodes=nodes, victim=victim, fault=fault, where=where)
    rescued = load(job.folder / "last.pt")
    assert rescued["step"] == 5 and is_whole_step(rescued, truth)
    assert job.log.count("has rescued step 5") == 1 and "cannot rescue" not in job.log

    job.run(fails, nodes=nodes, victim=victim, fault=fault, where=where)
    assert job.codes[2:] == [0, 0]
    assert is_same(weights_in(load(job.folder / "last.pt")), weights_in(truth[0][12]))


def test_without_the_victims_own_state_every_rank_gets_an_earlier_one(job, truth):
    job.run(fails, victim=1, fault="kill", where="update")
    rescued = load(job.folder / "last.pt")
    assert rescued["step"] == 6 and is_whole_step(rescued, truth)

    job.run(fails, victim=1, fault="kill", where="update")
    assert job.codes[2:] == [0, 0] and "the state of batches is that of step 0" in job.log


def test_a_job_of_one_rank_rescues_itself_with_its_scaler(job):
    def script():
        model, _ = toy.begin()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0, growth_interval=1)
        checkpoint = safedist.resume("last.pt", model=model, optimizer=optimizer, scaler=scaler)
        for step in range(4):
            scaler.scale(model(toy.batch()).sum()).backward()
            assert step < 3
            scaler.step(optimizer)
            scaler.update()
            checkpoint.step_done()

    if not hasattr(getattr(torch, "amp", None), "GradScaler"):
        pytest.skip("needs a GradScaler for the CPU")
    rescued = load(job.run(script, 1).folder / "last.pt")
    assert (rescued["step"], rescued["scaler"]["scale"]) == (3, 16.0)
    assert type(rescued["scaler"]["scale"]) is float


@from_torch(1, 10)
def test_a_layers_extra_state_is_that_of_the_step(job):
    def script():
        class Counting(nn.Linear):
            passes = 0

            def forward(self, x):
                self.passes += 1
                return super().forward(x)

            def get_extra_state(self):
                return {"passes": self.passes}

        model, _ = toy.begin(lambda: nn.Sequential(Counting(4, 4)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        checkpoint = safedist.resume("last.pt", model=model, optimizer=optimizer)
        for step in range(4):
            model(toy.batch()).sum().backward()
            assert step < 3
            optimizer.step()
            checkpoint.step_done()

    assert load(job.run(script, 1).folder / "last.pt")["model"]["0._extra_state"] == {"passes": 3}


REFUSALS = {
    "mid-update": "an update of the weights was under way",
    "nan": "the weights are not finite, in model.weight",
    "swapped": "its tensors have changed since step_done()",
    "frozen": "its tensors have changed since step_done()",
    "large": "each rank has its own indices",
    "later large": "each rank has its own indices",
    "large in the end": "each rank may have its own indices",
    "shuffled": "each rank has its own indices",
    "late bank": "each rank may have its own indices",
    "accumulated": "its tensors have changed since step_done()",
    "last row": "its tensors have changed since step_done()",
    "late row": "its tensors have changed since step_done()",
    "kept alias": "its tensors have changed since step_done()",
    "unseen swap": "its tensors have changed since step_done()",
    "loaded": "its tensors have changed since step_done()",
    "caught": "a collective of that step failed",
    "drifted": "the replicas have drifted apart",
    "unwrapped": "no DDP model over all ranks",
    "split": "the optimizer communicates in its step",
}


@pytest.mark.parametrize("flaw", REFUSALS)
def test_a_survivor_refuses_and_the_last_checkpoint_stays(job, flaw):
    def script(rank):
        class Split(torch.optim.SGD):
            def step(self):
                dist.broadcast(net.weight.data, 0)

        def has_rank_0_been_told():
            return "Next:" in next(Path("node-0").glob("*.err")).read_text()

        def die_on_rank_1():
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        safedist.init(timeout=600)
        net = nn.Linear(4, 4)
        model = net if flaw == "unwrapped" else safedist.wrap_ddp(net)
        optimizer = (Split if flaw == "split" else torch.optim.SGD)(net.parameters(), lr=0.1)
        key, indices = nn.Linear(99, 4).requires_grad_(False), resumable.Batches(0)
        key.load_state_dict({"weight": torch.ones(4, 99), "bias": torch.ones(4)})
        indices.next = torch.arange(10**5) + rank * (flaw == "large")
        checkpoint = safedist.resume(
            "last.pt", model=model, optimizer=optimizer, key=key, indices=indices
        )
        checkpoint.save()
        longer = {"drifted": 10**4, "large in the end": 5, "late bank": 5, "accumulated": 12}
        alias, late = key.weight.data, dict.fromkeys(("late row", "kept alias", "unseen swap"), 6)
        # Steps 1, 2, 4 and 8 have fingerprints.
        for step in range({**longer, **late, "last row": 3}.get(flaw, 4)):
            if flaw == "late bank":
                indices.next = [step, torch.full([10**5], float((rank + 1) * (step == 4)))]
            if (flaw, step) in (("later large", 0), ("large in the end", 4)):
                indices.next[77] += rank + 1
            if (flaw, step) == ("shuffled", 0):
                indices.next = indices.next.roll(rank)
            if flaw in ("last row", "accumulated"):
                key.weight.detach().data[3, 50] += 1
            if flaw == "drifted" and (time.sleep(0.05) or has_rank_0_been_told()):
                break
            if (flaw, step) == ("caught", 3):
                die_on_rank_1()
            with contextlib.suppress(RuntimeError):
                (net if flaw == "drifted" else model)(toy.batch()).sum().backward()
            if flaw != "accumulated" or step % 4 == 3:
                optimizer.step()
            if (flaw, step) == ("nan", 3):
                net.weight.data[0, 0] = float("nan")
            if (flaw, step) != ("mid-update", 3):
                checkpoint.step_done()
        if flaw == "swapped":
            net.weight.data = net.weight.data + 1
        if flaw == "frozen":
            key.bias.data.mul_(0.9)
        if flaw == "loaded":
            net.load_state_dict(nn.Linear(4, 4).state_dict())
        if flaw in ("last row", "accumulated"):
            key.weight.detach().data[3, 50] += 1
        if flaw == "late row":
            key.weight.data[3, 50] += 1
        if flaw == "kept alias":
            alias.zero_()
        if flaw == "unseen swap":
            for tensor in net.state_dict().values():
                tensor.data.add_(1)
        time.sleep(1)  # for the comparisons in the background
        die_on_rank_1()
        dist.barrier()

    job.run(script, nodes=[0, 1])
    assert f"rank 0 cannot rescue the last step: {REFUSALS[flaw]}" in job.log
    assert load(job.folder / "last.pt")["step"] == 0


def test_an_average_of_the_weights_and_a_frozen_teacher_are_rescued(job):
    def script(rank):
        resumable.dies_with_an_average(rank)

    rescued = load(job.run(script, nodes=[0, 1]).folder / "last.pt")
    assert rescued["step"] == 12
    assert is_same(rescued["average"], load(job.folder / "average-1.pt"))


@from_torch(1, 10)
def test_a_helper_that_averages_the_buffers_too_is_rescued(job):
    def script(rank):
        class Average(dict):
            state_dict, load_state_dict = dict.copy, dict.update

        training = resumable.Training()
        # It differs by rank until its first update.
        average = Average(large=torch.full([10**5], float(rank)))
        checkpoint = safedist.resume("last.pt", average=average, **training.objects)
        for step in range(6):
            training.step()
            with torch.inference_mode():
                average.update({k: v + 1 for k, v in training.model.state_dict().items()})
                average["large"] = torch.full([10**5], step + 1j)
            checkpoint.step_done()
        time.sleep(1)  # for the comparisons in the background
        assert rank == 0
        training.step()

    rescued = load(job.run(script).folder / "last.pt")
    assert rescued["step"] == 6 and rescued["average"]["large"][-1] == 5 + 1j
    assert "could not" not in job.log


def test_a_change_in_the_very_first_step_after_the_call_is_seen(job):
    def script():
        model, _ = toy.begin(lambda: nn.Linear(4, 99))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        checkpoint = safedist.resume("last.pt", model=model, optimizer=optimizer)
        model(toy.batch()).sum().backward()
        optimizer.step()
        checkpoint.step_done()
        model.module.bias.detach().data[50] += 1
        raise KeyError("label")

    assert REFUSALS["last row"] in job.run(script, 1).log
    assert not (job.folder / "last.pt").exists()


def test_an_average_that_only_the_lost_rank_has_begun_to_update_is_not_replaced(job):
    def script(rank):
        def update(step, own, trained):
            if rank == 0 and step >= 4:
                own.data.mul_(0.9)

        resumable.dies_with_an_average(rank, update, steps=6, victim=0)

    assert "each rank may have its own average" in job.run(script).log
    assert not (job.folder / "last.pt").exists()


def test_an_average_that_one_rank_has_swapped_in_and_out_is_rescued(job):
    def script(rank):
        def update(step, own, trained):
            resumable.blend(step, own, trained)
            for _ in range(2 * ((rank, step) == (0, 4))):
                own.data, trained.data = trained.data, own.data

        resumable.dies_with_an_average(rank, update, steps=6)

    assert load(job.run(script).folder / "last.pt")["step"] == 6


@pytest.mark.parametrize("victim", [0, 1])
def test_an_average_that_is_none_on_other_ranks_is_rescued_by_its_rank_alone(job, victim):
    def script(rank):
        resumable.dies_with_an_average(rank, victim=victim, holders=[0])

    job.run(script)
    if victim == 0:
        assert "only other ranks have average" in job.log and not (job.folder / "last.pt").exists()
    else:
        rescued = load(job.folder / "last.pt")
        assert rescued["step"] == 12 and "as of step" not in rescued["by_rank"][1]
        assert is_same(rescued["average"], load(job.folder / "average-0.pt"))


def test_a_small_state_of_the_rescuer_alone_is_that_of_the_step(job):
    def script(rank):
        training = resumable.Training()
        tally = resumable.Batches(0) if rank == 0 else None
        checkpoint = safedist.resume("last.pt", tally=tally, **training.objects)
        assert rank or tally.next == checkpoint.step
        for step in range(checkpoint.step, 4):
            if (rank, step) == (1, 3) and not cues.was_given("failed"):
                cues.give("failed")
                os.kill(os.getpid(), signal.SIGKILL)
            training.step()
            if tally is not None:
                tally.next += 1
            checkpoint.step_done()

    job.run(script, nodes=[0, 1])
    assert job.run(script).codes[2:] == [0, 0] and "resuming after step 3" in job.log


def test_reading_data_and_moving_nothing_prevent_no_rescue(job):
    def script():
        model, _ = toy.begin()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        checkpoint = safedist.resume("last.pt", model=model, optimizer=optimizer)
        for step in range(4):
            model.to("cpu")(toy.batch()).sum().backward()
            assert all(parameter.data.norm() >= 0 for parameter in model.parameters())
            assert step < 3
            optimizer.step()
            checkpoint.step_done()

    assert load(job.run(script, 1).folder / "last.pt")["step"] == 3


def test_a_stop_that_no_step_reaches_saves_the_last_one_meanwhile(job, truth):
    def script(rank):
        checkpoint = resumable.Training().run(3)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        cues.wait_for_log("has rescued")  # stands for a long evaluation
        assert checkpoint.step == 3

    assert job.run(script).codes == [0, 0]
    assert is_whole_step(load(job.folder / "last.pt"), truth)


def test_nothing_is_kept_alive_once_it_is_saved(job):
    def script():
        import gc
        import weakref

        training = resumable.Training()
        training.run(3).save()
        model = weakref.ref(training.model.module)
        del training
        gc.collect()
        assert model() is None and "data" not in vars(nn.Parameter)

    job.run(script).assert_healthy()
