"""Real jobs that are slower than they could be. Each trains until it has been told so."""

import gc
import json
import random
import re
import time
from multiprocessing.connection import Client, Listener

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import safedist
from harness import cgroups, cues
from harness.status import line_of, status
from safedist._commands.report.html.page import render_page
from safedist._findings.report import Report


def notices(node, kind):
    lines = (json.loads(line) for line in node.log.splitlines() if line.startswith("{"))
    return [line for line in lines if line["event"] == kind]


@pytest.mark.parametrize(
    ("phase", "nodes", "slow", "every"),
    [
        ("data", [0, 0, 1], [2], 4),
        ("backward", [0, 1, 1], [1, 2], 1),
        pytest.param("forward", [0, 1], [0], 1, marks=pytest.mark.slow),
        pytest.param("optimizer", [0, 1], [1], 1, marks=pytest.mark.slow),
    ],
)
def test_every_node_names_the_ranks_the_phase_and_the_line_once(job, phase, nodes, slow, every):
    def script(rank):
        def stall(now_in):
            if now_in == phase and rank in slow and step % every == 0:
                time.sleep(0.15 * every)

        class Samples(list):
            def __getitem__(self, index):
                stall("data")
                return torch.ones(2, requires_grad=True)

        class Descent(torch.optim.SGD):
            def step(self):
                stall("optimizer")

        safedist.init("gloo", timeout=20)
        safedist.on_notice(lambda notice: print(notice.kind, flush=True))
        layer, step = nn.Linear(2, 2), 0
        layer.register_forward_pre_hook(lambda *_: stall("forward"))
        layer.weight.register_hook(lambda _: stall("backward"))
        model = safedist.wrap_ddp(layer)
        optimizer = Descent(model.parameters(), lr=0.1)
        state = random.getstate()
        for batch in DataLoader(Samples(range(9999))):
            model(batch).sum().backward()
            optimizer.step()
            step += 1  # noqa: SIM113 - the dataset reads it
            if safedist.on_any_rank(cues.was_given("stop")):
                break
        assert random.getstate() == state

    job.start(script, nodes=nodes, env={"SAFEDIST_LOG": "json"}).wait_for_log('"straggler"')
    time.sleep(5)  # for it to be said again, if it were
    job.give("stop")
    job.wait().assert_healthy()
    for node in job.nodes.values():
        (said,) = notices(node, "straggler")
        assert (said["ranks"], said["phase"]) == (slow, phase)
        assert said["lines"] == [f"train.py:{line_of(job, 'time.sleep(')}"]
        assert said["hosts"] == (["node-1"] if len(slow) == 2 else [])
    assert job.output.split().count("straggler") == 1


@pytest.mark.slow
def test_the_shape_of_the_script_hides_no_straggler(job):
    def script(rank):
        def closure():
            model(torch.ones(2)).sum().backward()

        def cross_validate():
            while not safedist.on_any_rank(cues.was_given("stop")):
                optimizer.step(closure)

        safedist.init("gloo", timeout=20)
        dist.recv(torch.ones(1), 0) if rank else dist.send(torch.ones(1), 1)
        layer = nn.Linear(2, 2)
        layer.register_forward_pre_hook(lambda *_: time.sleep(0.15 * rank))
        model = safedist.wrap_ddp(layer)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        cross_validate()

    job.start(script).wait_for_log("rank 1 (node-0) costs the job")
    assert "of its time, in its forward pass" in job.log


@pytest.mark.slow
def test_forward_passes_under_no_sync_are_no_evaluation(job):
    def script(rank):
        safedist.init("gloo", timeout=20)
        layer = nn.Linear(2, 2)
        layer.register_forward_pre_hook(lambda *_: time.sleep(0.08))
        model = safedist.wrap_ddp(layer)
        while True:
            with model.no_sync():
                for _ in range(3):
                    model(torch.ones(2)).sum().backward()
            model(torch.ones(2)).sum().backward()
            time.sleep(0.5 * rank)

    job.start(script).wait_for_log("rank 1 (node-0) costs the job")


@pytest.mark.slow
def test_a_rank_that_gets_its_batches_from_a_slow_one_is_not_named(job):
    def script(rank):
        safedist.init("gloo", timeout=20)
        listener = rank == 0 and Listener(("127.0.0.1", 0))
        address = [listener and listener.address]
        dist.broadcast_object_list(address)
        pipe = listener.accept() if rank == 0 else rank == 1 and Client(address[0])
        model = safedist.wrap_ddp(nn.Linear(2, 2))
        while True:
            if rank == 0:
                pipe.send(time.sleep(0.2))
            elif rank == 1:
                pipe.recv()
            model(torch.ones(2)).sum().backward()

    job.start(script, ranks=3).wait_for_log("rank 0 (node-0) costs the job")


@pytest.mark.slow
def test_ranks_that_only_make_collectives_from_cpp_are_compared(job):
    pytest.importorskip("torch.distributed._functional_collectives")

    def script(rank):
        from torch.distributed import _functional_collectives as functional

        safedist.init("gloo", timeout=20)
        layer = nn.Linear(2, 2)
        while True:
            time.sleep(0.15 * rank)
            layer(torch.ones(2)).sum().backward()
            functional.wait_tensor(functional.all_reduce(layer.bias.grad, "sum", dist.group.WORLD))

    job.start(script).wait_for_log("rank 1 (node-0) costs the job")


@pytest.mark.slow
def test_an_inline_validation_that_waits_for_its_loader_accuses_nobody(job):
    def script(rank):
        class Pictures(list):
            def __getitem__(self, index):
                time.sleep(0.1)
                return torch.ones(2)

        safedist.init("gloo", timeout=12)
        model = safedist.wrap_ddp(nn.Linear(2, 2))
        for step in range(240):
            model(torch.ones(2)).sum().backward()
            for batch in DataLoader(Pictures(range(6))) if (rank, step % 8) == (0, 7) else ():
                model.module(batch)

    job.run(script).assert_healthy()


@pytest.mark.slow
def test_garbage_collection_is_a_phase_and_status_shows_it(job):
    def script(rank):
        safedist.init("gloo", timeout=20)
        model, litter = safedist.wrap_ddp(nn.Linear(2, 2)), [[] for _ in range(1_000_000 * rank)]
        while not safedist.on_any_rank(cues.was_given("stop")):
            model(torch.ones(2)).sum().backward()
            if litter:
                gc.collect()

    job.start(script).wait_for_log("of its time, in garbage collection\n")
    text = status(job)
    assert re.search(r"rank +step .* gc .*waiting\n +0 .*%\n +1 .*%\n", text)
    (seen,) = status(job, "--json")
    assert seen["time_lost"]["ranks"] == [1]
    quick, slow = (rank["step_time"] for rank in seen["ranks"])
    assert slow["split"]["gc"] > slow["seconds"] / 2
    assert quick["split"]["waiting"] > quick["seconds"] / 2
    job.give("stop")
    job.wait().assert_healthy(quiet=False)


@pytest.mark.slow
def test_a_cpu_limit_is_shown_with_the_rank_that_it_slows(job):
    def script(rank, cgroup):
        if rank == 1:
            cgroups.join(cgroup)
        safedist.init("gloo", timeout=30)
        while not safedist.on_any_rank(cues.was_given("stop")):
            end = time.thread_time() + 0.02
            while time.thread_time() < end:
                pass

    limits = {"cpu.cfs_quota_us": 5000, "cpu.max": "5000 100000"}
    with cgroups.limited(job, "cpu", limits) as cgroup:
        job.start(script, nodes=[0, 1], cgroup=cgroup).wait_for_log("rank 1 (node-1) costs the job")
        job.wait_for_log("Machine: On node-1, the CPU limit has held the job back")


@pytest.mark.slow
def test_checkpoints_and_evaluation_on_rank_0_accuse_nobody(job):
    def script(rank):
        class Slow:
            def __reduce__(self):
                time.sleep(0.5)
                return int, ()

        def evaluate():
            time.sleep(0.5)

        safedist.init("gloo", timeout=12)
        model = safedist.wrap_ddp(nn.Linear(2, 2))
        for step in range(60):
            model(torch.ones(2)).sum().backward()
            if rank == 0 and step % 2:
                torch.save(Slow(), "model.pt") if step % 4 == 1 else evaluate()
        numbers = safedist.stats()
        mostly = "safedist_waiting_seconds" if rank else "safedist_pause_seconds"
        assert numbers[mostly] > numbers["safedist_step_seconds"] / 2, numbers

    job.run(script).assert_healthy()


@pytest.mark.slow
def test_a_job_that_has_become_slower_says_so_once(job):
    def script():
        safedist.init("gloo", timeout=12)
        model, began = safedist.wrap_ddp(nn.Linear(2, 2)), time.monotonic()
        while not safedist.on_any_rank(cues.was_given("stop")):
            model(torch.ones(2)).sum().backward()
            if safedist.stats()["safedist_step"] > 100 and time.monotonic() > began + 10:
                time.sleep(0.2)

    job.start(script, nodes=[0, 1]).wait_for_log("the job has become")
    time.sleep(4)
    job.give("stop")
    job.wait().assert_healthy(quiet=False)
    assert [node.log.count("times as slow: a step takes") for node in job.nodes.values()] == [1, 1]


def test_stats_are_flat_numbers_and_the_page_draws_them(job):
    def script(rank):
        assert safedist.stats() == {}
        safedist.init("gloo", timeout=20)
        names, model = set(safedist.stats()), safedist.wrap_ddp(nn.Linear(2, 2))
        for _ in range(30):
            time.sleep(0.1 * rank)
            model(torch.ones(2)).sum().backward()
        assert set(safedist.stats()) == names
        print(json.dumps(safedist.stats()), flush=True)
        dist.barrier()
        raise RuntimeError("the end")

    quick, slow = map(json.loads, job.run(script).output.splitlines())
    assert all(re.fullmatch("[a-z_]+", name) for name in slow)
    assert slow["safedist_step"] == 30
    assert slow["safedist_step_seconds"] > 0.09
    assert quick["safedist_waiting_seconds"] > 0.05 < slow["safedist_other_seconds"]
    page = render_page(Report.from_dict(job.report), "job")
    assert re.search(r'<th>rank 1</th>.*<span class="other" title="other: \d+ ms, \d+%"', page)
