"""Ranks that took different paths: mismatches and deadlocks."""

import importlib
import os
import sys
import time

import fakegpu
import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues
from harness.job import ABORTED
from harness.releases import from_torch


@pytest.mark.parametrize(
    "ending", ["item", "run ahead", "barrier", pytest.param("destroy", marks=from_torch(2, 6))]
)
def test_a_mismatch_is_proved_wherever_the_host_has_gone_since(gpu_job, ending):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        dist.broadcast(x, 0)
        if rank == 2:
            dist.all_reduce(torch.ones(8, device="cuda"))  # shown
        else:
            dist.all_reduce(x)  # shown
        for _ in range(100 if ending == "run ahead" else 0):
            dist.all_reduce(x)
        if ending == "barrier":
            dist.barrier()
        if ending == "destroy":
            dist.destroy_process_group()
        x.sum().item()

    gpu_job.run(script, 3).assert_verdict("collective-mismatch", [2])
    assert gpu_job.codes == [ABORTED] * 3
    assert "rank 2 issued all_reduce float32[8] where ranks 0-1 issued" in gpu_job.log


@pytest.mark.parametrize("work", ["sleeps", "writes"])
def test_a_host_that_runs_on_past_a_proven_hang_is_named_and_awaited(gpu_job, work):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        dist.all_reduce(torch.ones(8 if rank == 2 else 4, device="cuda"))
        if rank == 2:
            with open("last.pt", "wb", buffering=0) as file:
                while not cues.was_given("seen"):
                    if work == "writes":
                        file.write(bytes(4096))
                    time.sleep(0.1)
            cues.give("saved")
        x.sum().item()

    job = gpu_job.start(script, 3, work=work)
    job.wait_for_log("rank 2 may still go on at")
    assert job.codes == [None] * 3
    job.give("seen")
    job.wait_for("saved")
    assert job.wait().codes == [ABORTED] * 3


@from_torch(2, 6)
def test_a_mismatch_is_proved_in_a_group_that_also_sends(gpu_job):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        dist.all_reduce(x)
        (dist.send if rank else dist.recv)(x, 1 - rank)
        dist.all_reduce(torch.ones(4 + rank, device="cuda"))  # shown
        x.sum().item()

    gpu_job.run(script).assert_verdict("collective-mismatch", [0, 1])


def test_a_mismatch_that_completes_ends_nothing(gpu_job):
    def script(rank):
        safedist.init(timeout=600)
        x = torch.ones(4, dtype=torch.int32 if rank else torch.float32, device="cuda")
        dist.all_reduce(x)
        x.cpu()
        cues.wait_for_log("probably wrong")
        time.sleep(3)

    gpu_job.run(script).assert_healthy(quiet=False, leaves_notices=True)


def test_without_the_recorder_a_mismatch_is_reported_at_the_timeout(gpu_job):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        dist.all_reduce(torch.ones(4 + (rank == 1), device="cuda"))  # shown
        cues.wait_for_log("Full report")
        cues.give(rank)
        time.sleep(600)

    gpu_job.start(script, 3, env={"TORCH_NCCL_TRACE_BUFFER_SIZE": 0}).wait_for(0, 1, 2)
    gpu_job.wait_for_log("(node-0")
    assert "safedist: rank 1 issued all_reduce float32[5] where" in gpu_job.log


@from_torch(2, 14)
def test_a_mismatch_among_calls_from_cpp_is_shown_with_sizes_and_lines(gpu_job):
    def script(rank):
        from torch.distributed import _functional_collectives as functional

        x = torch.ones(4, device=safedist.init(timeout=600).device)
        x = functional.all_reduce(x, "sum", dist.group.WORLD) + 1
        if rank == 1:
            x = functional.all_reduce(x.repeat(2), "sum", dist.group.WORLD)  # shown
        else:
            x = functional.all_reduce(x, "sum", dist.group.WORLD)  # shown
        x.sum().item()

    gpu_job.run(script, 3).assert_verdict("collective-mismatch", [1])
    assert "rank 1 issued all_reduce float32[8] where ranks 0, 2 issued" in gpu_job.log
    assert "Pad" not in gpu_job.report["advice"]


@from_torch(2, 14)
def test_two_ddp_models_in_different_orders_are_told_apart_by_their_buckets(gpu_job):
    def script(rank):
        safedist.init(timeout=600)
        small, large = (safedist.wrap_ddp(nn.Linear(4, n).cuda()) for n in (1, 2))
        x = torch.ones(4, device="cuda")
        for model in (small, large) * 3:
            model(x).sum().backward()
        if rank == 2:
            large(x).sum().backward()  # shown
        else:
            small(x).sum().backward()  # shown
        x.sum().item()

    gpu_job.run(script, 3).assert_verdict("collective-mismatch", [2])
    assert "rank 2 issued DDP's gradient all_reduce float32[10] where" in gpu_job.log


@from_torch(2, 14)
@pytest.mark.parametrize("other_call", ["", "eager", "functional"])
def test_buckets_that_no_hook_sees_are_logged_with_torchs_numbers(gpu_job, other_call):
    def script():
        import torch.distributed._functional_collectives as functional

        from safedist._job import sessions
        from safedist._record.calls import native
        from safedist._system.torch import groups

        def note(call):
            shape = list(call.input_tensors[0].shape)
            seen.append((group.next_position(), call.op_id, f"float32{shape}"))

        def between_buckets(_):
            if other_call == "eager" and step >= 5:
                dist.all_reduce(torch.ones(1, device=device))
            if other_call == "functional" and step >= 5:
                functional.all_reduce(torch.ones(1, device=device), "sum", dist.group.WORLD).wait()

        device = safedist.init(timeout=600).device
        layers = nn.Sequential(*(nn.Linear(n, n + 100) for n in range(500, 1000, 100))).to(device)
        layers[1].weight.register_hook(between_buckets)
        model = safedist.wrap_ddp(layers, bucket_cap_mb=1)
        group, seen, hooked = sessions.current().recorder.groups.all()[0], [], []
        groups.world().register_pre_hook(1, note)
        describe = native._note
        native._note = lambda *call: hooked.append(step) or describe(*call)
        for step in range(8):  # noqa: B007
            model(torch.ones(1, 500, device=device)).sum().backward()
        groups.world().unregister_pre_hook(1)
        assert sorted(set(hooked)) == [0, 1, 2, *[5, 6, 7] * bool(other_call)], hooked
        logged = [(call.position, call.op_id, call.site.detail) for call in group.logged()]
        assert logged[-25:] == seen[-25:]
        dist.destroy_process_group()

    gpu_job.run(script).assert_healthy()


@from_torch(2, 14)
def test_a_bucket_of_a_late_step_is_named_in_a_mismatch(gpu_job):
    def script(rank):
        safedist.init(timeout=600)
        model, x = safedist.wrap_ddp(nn.Linear(4, 4).cuda()), torch.ones(4, device="cuda")
        for _ in range(20 + (rank == 0)):
            model(x).sum().backward()
        dist.all_reduce(x)
        torch.cuda.synchronize()

    assert "DDP's gradient all_reduce float32[20]" in gpu_job.run(script).log
    assert gpu_job.report["kind"] == "collective-mismatch"


@from_torch(2, 14)
def test_a_late_call_from_one_ranks_backward_pass_is_not_taken_for_an_empty_pass(gpu_job):
    def script(rank):
        import torch.distributed._functional_collectives as functional

        def log_gradient(gradient):
            functional.all_reduce(gradient.norm(), "sum", dist.group.WORLD).wait()  # shown

        safedist.init(timeout=600)
        model = safedist.wrap_ddp(nn.Linear(4, 4).cuda())
        for step in range(20):
            output = model(torch.ones(4, device="cuda"))
            if (rank, step) == (2, 15):
                output.register_hook(log_gradient)
            output.sum().backward()
            torch.cuda.synchronize()

    gpu_job.run(script, 3).assert_verdict("collective-mismatch", [2])
    assert "no gradients" not in gpu_job.report["advice"]


def test_an_extra_batch_meets_the_others_metric(gpu_job):
    def script(rank):
        safedist.init(timeout=600)
        model, x = safedist.wrap_ddp(nn.Linear(4, 4).cuda()), torch.ones(4, device="cuda")
        for _ in range(4 + (rank == 0)):
            model(x).sum().backward()
        dist.all_reduce(x)  # shown
        x.sum().item()

    gpu_job.run(script, 3).assert_verdict("collective-mismatch", [0])
    assert "The steps are uneven" in gpu_job.report["advice"]


@pytest.mark.parametrize("has_connected", [False, True])
def test_two_groups_in_opposite_order_are_a_deadlock(gpu_job, has_connected):
    """It is proved at once only while the hosts themselves block."""

    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=8).device)
        groups = dist.new_group([0, 1]), dist.new_group([0, 1])
        for group in groups if has_connected else ():
            dist.all_reduce(x, group=group)
        dist.all_reduce(x, group=groups[rank])  # shown
        dist.all_reduce(x, group=groups[1 - rank])
        x.item()

    gpu_job.run(script).assert_verdict("deadlock", [0, 1])
    assert gpu_job.codes == [ABORTED] * 2
    assert ("likely deadlock" in gpu_job.log) == has_connected
    # Once all calls are issued, a kernel that hangs before them would look the same.
    assert gpu_job.report["cause"] == ("unknown" if has_connected else "code")
    assert ("never reaches" in gpu_job.report["advice"]) != has_connected


@from_torch(2, 6)
def test_two_receives_that_come_first_are_a_deadlock_at_their_line(gpu_job):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=6).device)
        for op in (dist.send, dist.recv) if rank else (dist.recv, dist.send):
            op(x, 1 - rank)
        dist.recv(x, 1 - rank)  # shown
        dist.send(x, 1 - rank)
        x.sum().item()

    gpu_job.run(script).assert_verdict("deadlock", [0, 1])
    assert gpu_job.codes == [ABORTED] * 2
    assert "rank 0 waits for rank 1 in recv from rank 1" in gpu_job.log


@from_torch(2, 6)
def test_a_receive_and_a_collective_in_opposite_order_are_a_deadlock(gpu_job):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=6).device)
        (dist.send if rank else dist.recv)(x, 1 - rank)
        dist.all_reduce(x)
        dist.all_reduce(x)
        x.sum().item()
        if rank == 0:
            dist.recv(x, 1)  # shown
            dist.all_reduce(x)
        else:
            dist.all_reduce(x)  # shown
            dist.send(x, 0)
        x.sum().item()

    gpu_job.run(script).assert_verdict("deadlock", [0, 1])


@pytest.mark.rig_only
@pytest.mark.parametrize("reader", ["the script", "torch"])
def test_a_read_on_a_side_stream_puts_off_the_end(gpu_job, reader):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        side, labels = torch.cuda.Stream(), x.clone()
        dist.all_reduce(x)
        x.item()
        dist.all_reduce(x) if rank else dist.broadcast(x, 1)
        torch.cuda.set_stream(side)
        fakegpu.busy(14 * rank)
        labels.cpu() if reader == "the script" else repr(labels)
        cues.give(f"saved {rank}")
        torch.cuda.synchronize()

    gpu_job.start(script, reader=reader).wait_for("saved 1")


@pytest.mark.rig_only
@pytest.mark.parametrize("module", ["torch", "torch.cuda"])
def test_a_wait_for_an_earlier_event_puts_off_the_end(gpu_job, module):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        x.item()
        fakegpu.busy(14 * rank)
        done = torch.Event() if module == "torch" else torch.cuda.Event()
        done.record()
        dist.all_reduce(x) if rank else dist.broadcast(x, 1)
        done.synchronize()
        cues.give(f"saved {rank}")
        x.item()

    assert gpu_job.run(script).codes == [ABORTED] * 2 and gpu_job.gave("saved 1")


@pytest.mark.rig_only
def test_a_read_puts_off_the_end_if_only_a_side_stream_awaits_the_collective(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        labels = x.clone()
        dist.all_reduce(x)
        x.item()
        work = dist.all_reduce(x, async_op=True) if rank else dist.broadcast(x, 1, async_op=True)
        with torch.cuda.Stream():
            work.wait()
        fakegpu.busy(14 * rank)
        labels.cpu()
        cues.give(f"saved {rank}")
        work.wait()
        x.item()

    gpu_job.start(script).wait_for("saved 1")


@pytest.mark.rig_only
@pytest.mark.parametrize("how", ["future", pytest.param("functional", marks=from_torch(2, 14))])
def test_a_read_puts_off_the_end_while_the_collective_is_awaited_only_later(gpu_job, how):
    def script(rank):
        from torch.distributed import _functional_collectives as functional

        x = torch.ones(1, device=safedist.init(timeout=600).device)
        labels, y = x.clone(), torch.ones(4 + rank, device="cuda")
        dist.all_reduce(x)
        x.item()
        if how == "future":
            result = dist.all_reduce(y, async_op=True).get_future()
        else:
            result = functional.all_reduce(y, "sum", dist.group.WORLD)
        fakegpu.busy(14 * rank)
        labels.cpu()
        cues.give(f"saved {rank}")
        result.wait()
        x.item()

    gpu_job.start(script, how=how).wait_for("saved 1")


@pytest.mark.rig_only
def test_a_read_from_a_second_gpu_puts_off_the_end(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        scores = torch.ones(1, device=f"cuda:{2 + rank}")
        dist.all_reduce(x)
        x.item()
        with torch.cuda.device(scores.device):
            fakegpu.busy(14 * rank)
        dist.all_reduce(x) if rank else dist.broadcast(x, 1)
        scores.cpu()
        del scores
        cues.give(f"saved {rank}")
        x.item()

    assert gpu_job.run(script).codes == [ABORTED] * 2 and gpu_job.gave("saved 1")


@pytest.mark.rig_only
def test_a_generic_stream_from_another_module_puts_off_the_end(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        sys.path.insert(0, os.getcwd())
        side, labels = importlib.import_module("devices").make(), x.clone()
        dist.all_reduce(x)
        x.item()
        with side:
            dist.all_reduce(x) if rank else dist.broadcast(x, 1)
        fakegpu.busy(14 * rank)
        labels.cpu()
        cues.give(f"saved {rank}")
        torch.cuda.synchronize()

    (gpu_job.folder / "devices.py").write_text("from torch import Stream as make\n")
    gpu_job.start(script).wait_for("saved 1")


def test_a_stage_whose_counters_say_nothing_is_still_seen_to_wait(gpu_job):
    def script(rank):
        safedist.init("nccl", timeout=8)
        ends, x = dist.new_group([0, 2]), torch.ones(8, device="cuda")
        for step in range(6):  # as many transfers as collectives, which share torch's counters
            if rank > 0:
                dist.recv(x, rank - 1)
            if rank < 2:
                dist.send(x, rank + 1)
            if rank != 1:
                dist.all_reduce(x, group=ends)
            if (rank, step) == (0, 3):  # shown
                dist.all_reduce(x, group=ends)
            dist.all_reduce(x)
            x.sum().item()

    gpu_job.run(script, 3).assert_verdict("deadlock", [0])
