"""barrier(timeout=), main_first, on_any_rank and check_in_sync."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues
from harness.job import ABORTED


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_one_wait_outlasts_the_jobs_timeout(job, disabled):
    def script(rank):
        cues.give(f"up-{rank}")
        cues.wait_for("up-0", "up-1", "up-2")
        safedist.init("gloo", timeout=6)
        with safedist.main_first(timeout=120) as is_first:
            assert is_first == (rank == 0)
            if is_first:
                time.sleep(12)
                with safedist.main_first():
                    cues.give("cache")
            assert cues.was_given("cache")
            cues.give(f"loaded-{rank}")
        assert all(cues.was_given(f"loaded-{other}") for other in range(3))
        time.sleep(12 * (rank == 2))
        safedist.barrier(timeout="2m")
        assert safedist.on_any_rank(torch.tensor(rank == 2)) is True
        assert safedist.on_any_rank(0) is False

    job.run(script, 3, env={"SAFEDIST_DISABLE": disabled}).assert_healthy(quiet=False)


def test_a_waiter_that_is_suspended_keeps_its_longer_timeout(job):
    def script(rank):
        safedist.init("gloo", timeout=8)
        cues.give(f"up-{rank}")
        if rank == 0:
            cues.wait_for("go")
        safedist.barrier(timeout=120)

    job.start(script, 3).wait_for("up-0", "up-1", "up-2")
    time.sleep(2)
    job.processes[2].send_signal(signal.SIGSTOP)
    time.sleep(14)
    job.processes[2].send_signal(signal.SIGCONT)
    job.give("go")
    job.wait().assert_healthy(quiet=False)


def test_a_shorter_barrier_names_the_rank_that_is_late(job):
    def script(rank):
        safedist.init("gloo", timeout=600)
        safedist.barrier(timeout=60)
        time.sleep(600 * (rank == 1))  # shown
        safedist.barrier(timeout=3)  # shown

    job.run(script, 3).assert_verdict("rank-stuck", [1])
    assert "(timeout 3s)" in job.report["summary"]
    assert job.codes == [ABORTED] * 3


def test_those_in_main_first_wait_for_the_first_rank_alone(job):
    def script(rank):
        safedist.init("gloo", timeout=600)
        time.sleep(600 * (rank == 2))
        with safedist.main_first(timeout=3):  # shown
            time.sleep(600)  # shown

    job.start(script, 3).wait(*job.processes[:2]).assert_verdict("rank-stuck", [0])
    assert "main_first(timeout=...)" in job.report["advice"]


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_each_node_has_its_first_rank(job, disabled):
    def script(rank):
        safedist.init("gloo", timeout=60)
        for block in range(3):
            with safedist.main_first(per_node=True) as is_first:
                assert is_first == (rank % 2 == 0)
                if rank == 0:
                    cues.wait_for(f"{block}-3")  # the other node does not wait for this one
                assert is_first or cues.was_given(f"{block}-{rank - 1}")
                cues.give(f"{block}-{rank}")

    job.write(script)
    with job.together():
        for rank in range(4):
            job.start_rank(
                rank, 4, rank // 2, {"LOCAL_RANK": rank % 2, "SAFEDIST_DISABLE": disabled}
            )
    job.wait().assert_healthy()


def test_a_failure_of_the_first_rank_can_be_caught_on_every_rank(job):
    def script(rank):
        safedist.init("gloo", timeout=600)
        for per_node in (False, True):
            try:
                with safedist.main_first(per_node=per_node):
                    assert rank == 2 or (rank == 0 and {}["labels"])
            except (KeyError, safedist.SafedistError) as error:
                print(rank, error, flush=True)
        with safedist.main_first():
            pass
        dist.barrier()

    job.run(script, nodes=[0, 0, 1]).assert_healthy()
    echo = "rank 0 failed inside main_first with KeyError: 'labels'"
    assert sorted(job.output.splitlines()) == sorted(["0 'labels'", f"1 {echo}", f"2 {echo}"] * 2)


def test_a_failure_of_the_first_rank_is_blamed_on_it_alone(job):
    def script(rank):
        safedist.init("gloo", timeout=600)
        try:
            with safedist.main_first():
                raise OSError("the disk is full")  # shown
        finally:
            time.sleep(4 * (rank == 0))
            dist.destroy_process_group()

    job.run(script, nodes=[0, 0, 1]).assert_verdict("rank-crashed", [0])
    assert job.codes == [1, 1, 1]


@pytest.mark.parametrize(
    ("mistake", "advice"), [("collective", "must issue no collective"), ("plain", "on every rank")]
)
def test_a_wait_that_cannot_pair_is_a_deadlock(job, mistake, advice):
    def script(rank):
        safedist.init("gloo", timeout=600)
        if mistake == "collective":
            with safedist.main_first():
                dist.all_reduce(torch.ones(1))
        safedist.barrier(timeout=300 if rank else None)

    job.run(script, 3).assert_verdict("deadlock", [0])
    assert advice in job.report["advice"]


def test_without_a_process_group_they_do_the_obvious():
    with safedist.main_first(timeout="1h", per_node=True) as is_first:
        assert is_first
    assert safedist.on_any_rank("yes") is True
    assert safedist.barrier(timeout=1) is safedist.check_in_sync(nn.Linear(1, 1)) is None
    with pytest.raises(safedist.ConfigError, match="timeout=-1"), safedist.main_first(-1):
        pass
    with pytest.raises(safedist.ConfigError, match="not a dict"):
        safedist.check_in_sync({})


def test_weights_that_agree_pass_whatever_the_buffers_hold(job):
    def script(rank):
        safedist.init("gloo", timeout=60)
        torch.manual_seed(rank)
        network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        network.own = nn.Parameter(torch.randn(2), requires_grad=False)
        network.empty = nn.Parameter(torch.empty(0), requires_grad=False)
        network._ddp_params_and_buffers_to_ignore = ["own"]
        model = safedist.wrap_ddp(network)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            model(torch.randn(8, 4)).square().sum().backward()
            optimizer.step()
            state = torch.get_rng_state()
            safedist.check_in_sync(model)
            assert torch.equal(state, torch.get_rng_state())
        safedist.check_in_sync(network.bfloat16())
        pair = dist.new_group([0, 1])
        safedist.check_in_sync(network, pair)
        assert safedist.on_any_rank(rank == 0, pair) == (rank < 2)
        safedist.barrier(pair, timeout=60)

    job.run(script, 3).assert_healthy()


def test_a_weight_that_one_rank_changed_is_named(job):
    def script(rank):
        safedist.init("gloo", timeout=60)
        model = safedist.wrap_ddp(nn.Linear(4, 4))
        model(torch.ones(4)).sum().backward()
        model.module.bias.data[3] += 1e-6 * (rank == 2)
        safedist.check_in_sync(model)  # shown

    job.run(script, nodes=[0, 1, 1]).assert_verdict("model-mismatch", [2])
    assert job.report["evidence"][2:] == ["bias   differs on rank 2"]
    assert "model.module" not in job.log
    assert job.codes == [1, 1, 1]


def test_a_loss_from_the_bare_module_is_pointed_out(job):
    def script(rank):
        safedist.init("gloo", timeout=60)
        model = safedist.wrap_ddp(nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for forward in (model, model, model.module):
            safedist.check_in_sync(model)
            forward(torch.full([4], rank + 1.0)).sum().backward()
            optimizer.step()
        try:
            safedist.check_in_sync(model)
        except safedist.ModelMismatchError as error:
            os.write(1, str(error).encode())

    job.run(script).assert_healthy()
    assert job.output.count("model.module") == job.output.count("differs on ranks 0-1") == 2
