"""Checkpoints of several ranks: on disks of their own, and with states of their own."""

import os
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues, lone_store, resumable, toy
from harness.releases import from_torch
from harness.resumable import is_same, is_whole_step, load, weights_in


def test_periodic_saves_are_whole_steps_and_change_nothing(job, truth):
    def script(rank):
        def at(step, place):
            time.sleep(0.01 * (not os.path.exists("last.pt.previous")))

        training = resumable.Training()
        training.run(400, at, every=0.3)
        torch.save(training.state(), f"final-{rank}.pt")

    job.run(script).assert_healthy()
    assert all(is_whole_step(load(job.folder / n), truth) for n in ("last.pt", "last.pt.previous"))
    assert all(is_same(load(job.folder / f"final-{r}.pt"), truth[r][400]) for r in range(2))


def test_the_newest_on_any_node_counts_also_in_a_world_of_another_size(job, truth):
    def script(rank, steps):
        checkpoint = resumable.Training().run(steps, path=f"disk-{min(rank, 1)}/last.pt")
        assert checkpoint.save()

    job.run(script, steps=3)
    job.run(script, steps=6)
    shutil.rmtree(job.folder / "disk-0")
    job.run(script, steps=9)
    for disk in ("disk-0", "disk-1"):
        assert is_same(weights_in(load(job.folder / disk / "last.pt")), weights_in(truth[0][9]))
    os.replace(job.folder / "disk-1/last.pt.previous", job.folder / "disk-1/last.pt")
    job.run(script, 3, steps=10)
    assert job.codes == [0] * 9 and "resuming after step 9" in job.log
    assert "batches begins anew: each rank has its own" in job.log


def test_models_that_differ_by_rank_are_kept_for_each(job):
    def script(rank):
        size = safedist.init().world_size
        stage, average = nn.Linear(2, 2), nn.Linear(2, 2) if rank == 0 else None
        checkpoint = safedist.resume("last.pt", stage=stage, average=average)
        if checkpoint.step:
            assert size == 2 and stage.bias.tolist() == [rank] * 2
        stage.bias.data.fill_(rank)
        checkpoint.step_done()
        assert checkpoint.save()

    job.run(script)
    assert job.run(script).codes == [0] * 4
    assert job.run(script, 1).codes[-1] == 1
    assert "Each rank had its own, the checkpoint is of 2, and this job has 1" in job.log


def test_a_job_that_grows_from_one_rank_gives_no_two_the_same_data(job):
    def script(rank):
        training = resumable.Training()
        assert training.run(3).save() and training.batches.next // 1000 == rank

    job.run(script, 1)
    assert job.run(script).codes == [0] * 3


def test_a_difference_in_a_few_places_is_seen(job):
    def script(rank):
        safedist.init()
        bank = nn.Embedding.from_pretrained(torch.zeros(20000, 16))
        checkpoint = safedist.resume("last.pt", bank=bank)
        assert bank.weight[:, 3].nonzero().flatten().tolist() == [777 * rank + 1] * checkpoint.step
        bank.weight[777 * rank + 1, 3] = 1
        checkpoint.step_done()
        checkpoint.save()

    job.run(script)
    assert job.run(script).codes == [0] * 4


def test_a_save_after_the_group_has_gone_keeps_each_ranks_earlier_state(job, truth):
    def script(rank):
        training = resumable.Training()
        training.run(2).save()
        checkpoint = training.run(4)
        dist.destroy_process_group()
        assert checkpoint.save() == (rank == 0)

    job.run(script).assert_healthy(quiet=False)
    saved = load(job.folder / "last.pt")
    assert saved["step"] == 4 and is_whole_step(saved, truth)


def test_a_save_after_the_group_has_gone_keeps_the_weights_beside_large_own_states(job):
    def script(rank):
        training, order, bank = resumable.Training(), resumable.Batches(0), resumable.Batches(0)
        order.next, bank.next = torch.arange(10**5) + rank, torch.full([10**5], float(rank))
        checkpoint = safedist.resume("last.pt", order=order, bank=bank, **training.objects)
        assert order.next[0] == rank and bank.next[0] == (0 if checkpoint.step else rank)
        training.step()
        checkpoint.step_done()
        dist.destroy_process_group()
        assert checkpoint.save() == (rank == 0)

    job.run(script)
    assert job.run(script).codes == [0] * 4 and load(job.folder / "last.pt")["step"] == 2
    assert "order begins anew" in job.log and "bank is the writer's on every rank" in job.log


def test_a_save_after_the_group_has_gone_leaves_a_whole_one_of_that_step_alone(job):
    def script(rank):
        training, bank = resumable.Training(), resumable.Batches(0)
        bank.next = torch.full([10**5], float(rank))
        checkpoint = safedist.resume("last.pt", bank=bank, **training.objects)
        assert checkpoint.save()
        dist.destroy_process_group()
        assert not checkpoint.save()

    assert job.run(script).codes == [0, 0]
    assert all("bank" in own for own in load(job.folder / "last.pt")["by_rank"])


@pytest.mark.parametrize(
    ("fate", "holders"), [(signal.SIGKILL, [0, 1]), (signal.SIGKILL, [0]), (signal.SIGSTOP, [])]
)
def test_periodic_saves_without_the_store_push_out_no_ranks_own_state(job, fate, holders):
    def script(rank):
        training, bank = resumable.Training(), resumable.Batches(0)
        bank.next = torch.full([10**5], float(rank))
        kept = {**training.objects, "bank": bank if rank in holders else None}
        checkpoint = safedist.resume("last.pt", every=0.2, **kept)
        assert checkpoint.save()
        cues.give(rank)
        cues.wait_for("lost")
        seen = set()
        while not safedist.on_any_rank(len(seen) > 3):
            training.step()
            checkpoint.step_done()
            time.sleep(0.05)
            seen.add(load(newest)["step"] if rank == 0 and os.path.exists(newest) else 0)

    def goes_on():
        training, bank = resumable.Training(), resumable.Batches(0)
        assert safedist.resume("new.pt", bank=bank, **training.objects).step and bank.next[0] == 0

    newest = "last.pt.partial" if len(holders) > 1 else "last.pt"
    store = lone_store.start(job, script, newest=newest)
    job.wait_for(0, 1)
    store.send_signal(fate)
    job.give("lost")
    job.wait(*job.processes[1:])
    assert job.codes[1:] == [0, 0]
    saved = load(job.folder / "last.pt")
    if len(holders) > 1:
        assert [own["bank"]["next"][0] for own in saved["by_rank"]] == [0, 1]
        assert job.log.count("last.pt.partial has rank 0's state") == 1
        shutil.copy(job.folder / newest, job.folder / "new.pt")
        assert job.run(goes_on).codes[3:] == [0, 0] and "bank is the writer's on every" in job.log
    else:
        assert saved["step"] > 0 and ("bank" in saved) == bool(holders)
        assert "not saved" not in job.log


def test_a_save_in_the_middle_of_a_step_is_refused(job):
    def script():
        training = resumable.Training()
        checkpoint = training.run(2)
        training.step()
        assert not checkpoint.save()

    assert job.run(script).codes == [0, 0] and "has stepped since step_done()" in job.log
    assert not (job.folder / "last.pt").exists()


def test_a_save_on_one_rank_alone_is_named(job):
    def script(rank):
        training = resumable.Training()
        checkpoint = training.run(2)
        if rank == 0:
            checkpoint.save()  # shown
        training.step()

    job.run(script).assert_verdict("deadlock", [0])
    assert (
        "Move the call out of the `if`" in job.report["advice"]
        and load(job.folder / "last.pt")["step"] == 2
    )


@from_torch(1, 12)
def test_the_shards_of_zero_are_put_together(job):
    def script():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model, _ = toy.begin()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        checkpoint = safedist.resume("last.pt", model=model, optimizer=optimizer)
        model(toy.batch()).sum().backward()
        optimizer.step()
        checkpoint.step_done()
        assert checkpoint.save()

    job.run(script)
    assert job.run(script).codes == [0] * 4
    state = load(job.folder / "last.pt")["optimizer"]["state"]
    assert [int(own["step"]) for own in state.values()] == [2, 2]


@from_torch(2, 4)
def test_each_rank_gets_back_its_own_tensors_of_any_kind(job):
    def script(rank):
        def tensors(value):
            full = torch.full([4], float(value))
            return [full.to(torch.uint16), full * 1j, full.to_sparse()]

        safedist.init(timeout=600)
        kept = {name: resumable.Batches(0) for name in ("tokens", "phases", "graph")}
        for value in (rank + 1, 7):
            for batches, tensor in zip(kept.values(), tensors(value)):
                batches.next = tensor
            safedist.resume("last.pt", **kept).save()
        for batches, tensor in zip(kept.values(), tensors(rank + 1)):
            assert batches.next.to_dense().tolist() == tensor.to_dense().tolist()

    assert job.run(script).codes == [0, 0]
