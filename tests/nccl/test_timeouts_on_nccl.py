"""Hangs that only the timeout can tell from slowness. The report must come before torch's own."""

import ctypes
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import fakegpu
import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues
from harness.job import ABORTED
from harness.plain import own_gpu
from harness.processes import wait_until
from harness.releases import classic_nccl_only, from_torch


def assert_ended_first(job):
    assert job.codes == [ABORTED] * len(job.codes)
    assert not re.search("Watchdog caught|[Oo]peration timed out", job.log)


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_a_rank_that_is_stuck_in_ddp_is_named_on_every_node(gpu_job, backend):
    def script(rank):
        safedist.init(backend, timeout=7)
        safedist.on_abort(lambda report: cues.give(rank))
        model = safedist.wrap_ddp(nn.Linear(4, 4).cuda())
        for step in range(5):
            if step == 3 and rank == 1:
                time.sleep(600)  # shown
            loss = model(torch.ones(2, 4, device="cuda")).sum()
            loss.backward()
            dist.barrier() if backend == "nccl" else dist.all_reduce(torch.ones(1), async_op=True)
            print(loss)

    job = gpu_job.run(script, nodes=[0, 0, 1])
    job.assert_verdict("rank-stuck", [1])
    assert_ended_first(job)
    assert "in DDP's gradient all_reduce" in job.log
    assert all(map(job.gave, range(3)))
    (trace,) = job.nodes[1].report_root.glob("*/*/torch-trace-2")
    names = [entry["profiling_name"] for entry in pickle.loads(trace.read_bytes())["entries"]]
    assert any(re.fullmatch("nccl2?:all_reduce", name) for name in names)
    assert "device_memory" in trace.with_name("rank-2.json").read_text()


@from_torch(2, 14)
@pytest.mark.parametrize("saver", ["thread", "stuck rank"])
def test_a_save_has_the_time_that_torch_lets_pass_before_it_aborts(gpu_job, saver):
    def script(rank):
        def save():
            with open("last.pt", "wb", buffering=0) as file:
                for _ in range(150):
                    file.write(bytes(4096))
                    time.sleep(0.1)
            cues.give("saved")

        x = torch.ones(1, device=safedist.init(timeout=8).device)
        safedist.on_abort(lambda report: cues.give(f"hook {rank}"))
        dist.all_reduce(x)
        x.item()
        if rank == 1:
            save() if saver == "stuck rank" else threading.Thread(target=save).start()
            time.sleep(600)
        dist.all_reduce(x)
        x.item()

    gpu_job.start(script, saver=saver).wait_for("saved")
    assert gpu_job.processes[0].poll() is None and "is not ended yet" in gpu_job.log
    gpu_job.wait_for("hook 0")
    assert (gpu_job.report["kind"], gpu_job.report["culprits"]) == ("rank-stuck", [1])


@classic_nccl_only
@from_torch(2, 14)
def test_a_child_is_still_awaited_once_torch_has_noted_the_timeout(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        x.item()
        if rank == 0:
            subprocess.Popen("sleep 17; touch cue-saved", shell=True)
            dist.all_reduce(torch.ones(4, device="cuda"))
            x.item()
        dist.barrier()

    gpu_job.start(script).wait_for("saved")
    assert gpu_job.codes == [None, None] and "Watchdog caught" in gpu_job.log


@classic_nccl_only
@from_torch(2, 14)
def test_a_rank_that_comes_after_the_timeout_may_still_save(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        x.item()
        if rank == 0:
            subprocess.run(["sleep", "14"], check=True)
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:
            with open("last.pt", "wb", buffering=0) as file:
                for _ in range(50):
                    file.write(bytes(4096))
                    time.sleep(0.1)
            cues.give("saved")

    gpu_job.start(script).wait_for("saved")
    assert gpu_job.codes[1] is None and gpu_job.report["kind"] == "rank-stuck"


@from_torch(2, 14)
@pytest.mark.parametrize("sleeper", ["waiter", "late rank"])
def test_a_sleep_that_ends_before_torchs_abort_is_awaited(gpu_job, sleeper):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        x.item()
        if rank == 0:
            dist.all_reduce(x)
        if rank == ["waiter", "late rank"].index(sleeper):
            time.sleep(15)
            cues.give("saved")
        time.sleep(600 * rank)
        x.item()

    gpu_job.start(script, sleeper=sleeper).wait_for("saved")
    assert gpu_job.codes == [None, None] and "is not ended yet" in gpu_job.log
    assert (gpu_job.report["kind"], gpu_job.report["culprits"]) == ("rank-stuck", [1])


def test_a_save_that_holds_the_gil_past_the_timeout_is_awaited(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        x.item()
        if rank == 1:
            libc, file = ctypes.PyDLL(None), os.open("last.pt", os.O_WRONLY | os.O_CREAT)
            sys.setswitchinterval(600)
            time.sleep(1)  # in which the other threads take up that interval
            for _ in range(140):
                libc.write(file, bytes(4096), 4096), libc.usleep(100_000)  # shown
            cues.give("saved")
        dist.all_reduce(x)
        x.item()

    gpu_job.start(script).wait_for("saved")
    assert gpu_job.codes[0] is None
    gpu_job.assert_verdict("rank-frozen", [1])


def test_an_endless_loop_gets_little_more_than_a_short_timeout(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        x.item()
        while rank == 1:
            pass
        dist.all_reduce(x)
        x.item()

    job = gpu_job.start(script)
    wait_until(lambda: job.codes[0] is not None, "the waiter to end")
    # torch may log its timeout first: a rank that spins is slow to measure itself.
    assert job.codes[0] == ABORTED
    assert (job.report["kind"], job.report["culprits"]) == ("rank-stuck", [1])


def test_a_host_that_runs_ahead_does_not_restart_the_clock(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        if rank == 1:
            time.sleep(600)  # shown
        dist.all_reduce(x)  # shown
        while True:
            time.sleep(0.1)
            dist.all_reduce(x)

    gpu_job.run(script).assert_verdict("rank-stuck", [1])
    assert_ended_first(gpu_job)
    assert "in all_reduce #2 " in gpu_job.log


def test_a_rank_that_works_on_its_own_gpu_is_no_waiter(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        while rank == 0:
            fakegpu.busy(3)
            torch.cuda.synchronize()  # shown
        dist.all_reduce(x)  # shown
        x.item()

    gpu_job.start(script).wait_except(0).assert_verdict("rank-stuck", [0])
    assert gpu_job.codes == [None, ABORTED]


@from_torch(2, 6)
def test_a_stage_of_a_pipeline_that_only_waits_is_not_blamed(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=7).device)
        dist.all_reduce(x)
        for step in range(2):
            if rank == 2 and step:
                time.sleep(600)  # shown
            if rank < 2:
                dist.recv(x, rank + 1)  # shown
            if rank > 0:
                dist.send(x, rank - 1)
        x.item()

    gpu_job.run(script, 3).assert_verdict("rank-stuck", [2])
    assert_ended_first(gpu_job)


@pytest.mark.parametrize("rounds", [0, pytest.param(2, marks=from_torch(2, 6))])
def test_a_batch_of_sends_and_receives_waits_for_the_rank_that_is_missing(gpu_job, rounds):
    """In the first round the hosts block to connect, and in later ones they run ahead."""

    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=7).device)
        dist.all_reduce(x)
        for step in range(3):
            if rank == 2 and step == rounds:
                time.sleep(600)  # shown
            send = dist.P2POp(dist.isend, x, (rank + 1) % 3)
            receive = dist.P2POp(dist.irecv, x.clone(), (rank - 1) % 3)
            for work in dist.batch_isend_irecv([send, receive]):  # shown
                work.wait()
        x.item()
        dist.barrier()

    gpu_job.run(script, 3).assert_verdict("rank-stuck", [2])
    assert_ended_first(gpu_job)


@pytest.mark.rig_only
def test_a_collective_that_all_have_entered_blames_nobody(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        x.item()
        if rank == 1:
            fakegpu.cut_links()
        dist.all_reduce(x)  # shown
        x.item()

    gpu_job.run(script).assert_verdict("transport-stall", [])
    assert_ended_first(gpu_job)
    assert "or one GPU hangs in a kernel" in gpu_job.report["advice"]
    assert "runs far ahead of its GPU" in gpu_job.report["advice"]


@classic_nccl_only
@pytest.mark.parametrize(
    ("wedged", "kind", "culprits", "says"),
    [([1], "rank-stuck", [1], "(cuda:1) on node-0"), ([0, 1, 2], "unknown", [], "earlier work")],
)
@pytest.mark.rig_only
def test_with_timing_a_gpu_that_never_began_the_call_is_named(
    gpu_job, wedged, kind, culprits, says
):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=7).device)
        dist.all_reduce(x)
        x.item()
        if rank in wedged:
            fakegpu.wedge()
        dist.all_reduce(x)
        x.item()  # shown

    gpu_job.run(script, 3, env={"TORCH_NCCL_ENABLE_TIMING": 1}).assert_verdict(kind, culprits)
    assert says in gpu_job.report["advice"]


@from_torch(2, 6)
@pytest.mark.parametrize("own_timeout", [None, 7])
def test_a_group_that_was_split_off_has_the_timeout_and_is_watched(gpu_job, own_timeout):
    def script(rank):
        from torch.distributed import _functional_collectives as functional
        from torch.distributed import split_group

        safedist.init(timeout=600 if own_timeout else 7, device_id=own_gpu())
        limit = own_timeout and timedelta(seconds=own_timeout)
        pair = split_group(split_ranks=[[0], [1, 2]], timeout=limit, group_desc="pair")
        x = torch.ones(4, device="cuda")
        for step in range(3):
            if rank == 2 and step == 2:
                time.sleep(600)  # shown
            x = functional.all_reduce(x, "sum", pair) + 1
        x.sum().item()
        time.sleep(600)

    gpu_job.start(script, 3).wait(*gpu_job.processes[1:]).assert_verdict("rank-stuck", [2])
    assert (
        gpu_job.codes[1:] == [ABORTED] * 2
        and "(timeout 7s)" in gpu_job.log
        and "on group pair (ranks 1-2)" in gpu_job.log
    )


def test_a_rank_outside_a_new_group_can_hold_up_its_making(gpu_job):
    def script(rank):
        safedist.init(timeout=7, device_id=own_gpu())
        dist.barrier()
        if rank == 2:
            time.sleep(600)  # shown
        dist.barrier(dist.new_group([0, 1]))  # shown

    gpu_job.run(script, 3).assert_verdict("rank-stuck", [2])


def test_without_the_recorder_the_report_comes_and_the_job_is_left_to_torch(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=5).device)
        dist.all_reduce(x)
        if rank == 1:
            cues.wait_for_log("is stuck")  # shown
        dist.all_reduce(x)  # shown
        x.item()

    off = {"TORCH_NCCL_TRACE_BUFFER_SIZE": 0}
    gpu_job.run(script, env=off).assert_verdict("rank-stuck", [1])
    assert gpu_job.codes == [0, 0]


def test_silent_ranks_that_are_ahead_are_waiters(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        dist.all_reduce(x)
        if rank == 1:
            time.sleep(600)  # shown
        dist.all_reduce(x)  # shown
        # Locked twice, with the GIL held. Unlike a sleep, this outlasts the signal for the stack.
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    gpu_job.run(script, 3).assert_verdict("rank-stuck", [1])
    assert gpu_job.codes[1] == ABORTED and set(gpu_job.codes) <= {ABORTED, -signal.SIGKILL}


def test_a_waiter_that_torch_aborts_at_its_timeout_is_not_blamed(gpu_job):
    """With no record of completions, a host that runs ahead hides the wait until torch ends it."""

    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=4).device)
        dist.all_reduce(x)
        time.sleep(600 * rank)
        while True:
            dist.all_reduce(x)
            time.sleep(0.2)

    env = {"TORCH_NCCL_TRACE_BUFFER_SIZE": 0, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 10}
    gpu_job.start(script, env=env)
    wait_until(lambda: gpu_job.nodes[0].report_folders, "a report")
    assert (gpu_job.report["kind"], gpu_job.report["culprits"]) == ("rank-stuck", [1])


@pytest.mark.parametrize("then", ["barrier", "other group", "from C++", "forward"])
def test_a_rank_that_freezes_after_a_step_is_shown_wherever_the_others_wait(gpu_job, then):
    def script(rank):
        from torch.distributed import _functional_collectives as functional

        device = safedist.init(timeout=7).device
        other, x = dist.new_group(), torch.ones(2, device=device)
        model = safedist.wrap_ddp(nn.Linear(2, 2).to(device))
        for _ in range(2):
            model(x).sum().backward()
        loss = model(x).sum() if then == "forward" else None
        torch.cuda.synchronize()
        if rank == 0:
            sum(iter(int, 1))  # shown
        if then == "forward":
            loss.backward()
        elif then == "from C++":
            functional.all_reduce(x, "sum", dist.group.WORLD).wait()
        else:
            dist.barrier(other if then == "other group" else None)
        torch.cuda.synchronize()

    # A black box does not have all of DDP's collectives, so it cannot rule out one from C++.
    verdict = ("unknown", []) if then == "from C++" else ("rank-frozen", [0])
    gpu_job.start(script).wait_except(0).assert_verdict(*verdict)


def test_a_silent_rank_waits_for_one_that_is_stuck_between_two_buckets(gpu_job):
    def script(rank):
        device = safedist.init(timeout=7).device
        layers = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3))).to(device)
        model, x = safedist.wrap_ddp(layers, bucket_cap_mb=1), torch.ones(1, 600, device=device)
        for _ in range(2):  # after which DDP has a bucket for each layer
            model(x).sum().backward()
        if rank == 1:
            layers[0].weight.register_hook(lambda _: time.sleep(600))
        model(x).sum().backward()
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    gpu_job.start(script).wait_except(1).assert_verdict("rank-stuck", [1])


def test_ranks_with_calls_queued_behind_an_unawaited_one_are_not_late(gpu_job):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=7).device)
        dist.all_reduce(x)
        torch.cuda.synchronize()
        if rank == 2:
            time.sleep(600)  # shown
        for _ in range(2):
            dist.all_reduce(x.clone(), async_op=True)
        torch.cuda.synchronize()

    gpu_job.run(script, 3).assert_verdict("rank-stuck", [2])


def test_a_rank_whose_peer_has_sent_too_little_is_not_blamed(gpu_job):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=7).device)
        dist.all_reduce(x)
        sent = [0, 2] if rank == 1 else [2, 2]
        dist.all_to_all_single(x.clone(), x[: sum(sent)], [2, 2], sent)
        torch.cuda.synchronize()
        dist.all_reduce(x)
        torch.cuda.synchronize()

    gpu_job.run(script).assert_verdict("unknown", [])
    assert "for rank 0, still in an earlier all_to_all" in gpu_job.report["summary"]


def test_a_call_on_gloo_raises_before_nccl_would_abort(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        side = dist.new_group(backend="gloo")
        dist.all_reduce(x)
        if rank == 1:
            time.sleep(600)
        dist.all_reduce(x)
        time.sleep(1)
        try:
            dist.barrier(side)
        except RuntimeError:
            cues.give("saved")
            os._exit(3)

    gpu_job.run(script).assert_verdict("rank-stuck", [1])
    assert gpu_job.gave("saved") and gpu_job.codes[0] == 3
