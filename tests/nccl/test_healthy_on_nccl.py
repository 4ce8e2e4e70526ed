"""Healthy jobs that look like hangs. Each outlasts its timeout."""

import contextlib
import ctypes
import os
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
from harness.releases import IS_NCCL2, classic_nccl_only, from_torch


@pytest.mark.parametrize(
    "variables", [{}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": 0}, {"TORCH_NCCL_BLOCKING_WAIT": 1}]
)
def test_every_rank_pauses_or_works_on_its_own_gpu(gpu_job, variables):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=5).device)
        dist.all_reduce(x)
        (dist.send if rank else dist.recv)(x, 1 - rank)
        dist.all_reduce(x, async_op=True)
        with contextlib.suppress(TypeError, RuntimeError):
            dist.all_reduce(x.to(torch.int16))  # NCCL has no such type
        if rank == 0:
            fakegpu.busy(7)
            torch.cuda.synchronize()
        else:
            ctypes.PyDLL(None).sleep(7)
        dist.all_reduce(x)
        x.sum().item()

    gpu_job.run(script, env=variables).assert_healthy()


@from_torch(2, 6)
def test_a_collective_that_failed_in_cpp_is_no_wait(gpu_job):
    def script():
        from torch.distributed import _functional_collectives as functional

        x = torch.ones(4, device=safedist.init(timeout=5).device)
        dist.all_reduce(x)
        with contextlib.suppress(TypeError, RuntimeError):
            functional.all_reduce(x.to(torch.int16), "sum", dist.group.WORLD)
            raise AssertionError("NCCL has taken the type")
        time.sleep(7)

    gpu_job.run(script).assert_healthy()


@classic_nccl_only
def test_a_pause_after_receives_that_completed_out_of_order(gpu_job):
    def script(rank):
        x = torch.ones(4, device=safedist.init(timeout=5).device)
        y, side = x.clone(), dist.new_group()
        for _ in range(5):
            dist.all_reduce(x)
        dist.all_reduce(x, group=side)
        dist.destroy_process_group(side)
        (dist.send if rank else dist.recv)(y, 1 - rank)
        work = None if rank else dist.irecv(y, 1)
        dist.all_reduce(x)
        time.sleep(rank)
        dist.send(y, 0) if rank else work.wait()
        torch.cuda.synchronize()
        time.sleep(7)
        dist.barrier()

    gpu_job.run(script).assert_healthy()


@from_torch(2, 1)
def test_the_two_backends_of_one_group_may_be_used_in_any_order(gpu_job):
    def script(rank):
        def save():  # as torch.distributed.checkpoint.async_save does
            time.sleep(0 if rank else 3)
            dist.broadcast(torch.ones(8), 0)
            dist.barrier()

        x = torch.ones(4, device=safedist.init("cpu:gloo,cuda:nccl", timeout=600).device)
        saver = threading.Thread(target=save)
        saver.start()
        time.sleep(1)
        dist.all_reduce(x)
        saver.join()
        time.sleep(4)
        x.sum().item()

    gpu_job.run(script).assert_healthy()


@from_torch(2, 1)
def test_an_error_of_a_groups_cpu_backend_may_be_caught(gpu_job):
    def script(rank):
        safedist.init("cpu:gloo,cuda:nccl", timeout=3)
        if rank == 1:
            cues.wait_for("caught")  # shown
            os._exit(0)
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(1))
        cues.give("caught")

    gpu_job.run(script).assert_verdict("rank-stuck", [1])
    assert gpu_job.codes == [0, 0]
    assert "on the CPU part of world" in gpu_job.log


def test_a_host_that_always_runs_ahead_is_no_waiter(gpu_job):
    def script(rank):
        safedist.init(timeout=5)
        model = safedist.wrap_ddp(nn.Linear(4, 4).cuda())
        x = torch.ones(4, device="cuda")
        for step in range(22):
            fakegpu.busy(0.7 * (step > 11 and rank))
            time.sleep(0.5 * (step > 11))
            model(x).sum().backward()
        dist.destroy_process_group()

    gpu_job.run(script).assert_healthy(quiet=False)


def test_a_long_wait_on_a_patient_group_is_not_charged_to_the_world(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=5).device)
        patient = dist.new_group(timeout=timedelta(hours=2))
        dist.all_reduce(x, group=patient)
        dist.all_reduce(x)
        time.sleep(7 * rank)
        dist.all_reduce(x, group=patient)
        x.item()

    gpu_job.run(script).assert_healthy()


@pytest.mark.skipif(
    not hasattr(dist.distributed_c10d, "_add_ephemeral_timeout_for_all_pgs"),
    reason="this torch cannot extend a timeout",
)
def test_the_time_that_torchs_compiler_adds_to_a_timeout_counts(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=5).device)
        dist.all_reduce(x)
        dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=60))
        time.sleep(7 * rank)
        dist.all_reduce(x)
        x.item()

    gpu_job.run(script).assert_healthy()


def test_one_rank_evaluates_alone_while_the_other_is_in_destroy(gpu_job):
    def script(rank):
        safedist.init(timeout=5)
        model = safedist.wrap_ddp(nn.Linear(4, 4).cuda())
        model(torch.ones(4, device="cuda")).sum().backward()
        for _ in range(0 if rank else 7):
            fakegpu.busy(1)
            model.module(torch.ones(4, device="cuda")).sum().item()
        dist.destroy_process_group()

    gpu_job.run(script).assert_healthy(quiet=False)
    if gpu_job.gpus.is_rig and IS_NCCL2:
        assert "destroy_process_group has not returned" in gpu_job.log
        assert "rank 0 has not called it" in gpu_job.log and "CUDA graph" in gpu_job.log


@pytest.mark.parametrize("call", ["send", "broadcast", "irecv"])
def test_a_call_that_needs_no_answer_from_a_rank_that_has_left(gpu_job, call):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        dist.broadcast(x, 0)
        for op in (dist.send, dist.recv) if rank else (dist.recv, dist.send):
            op(x, 1 - rank)
        x.item()
        if rank == 0:
            fakegpu.busy(3)
            getattr(dist, call)(x, 0 if call == "broadcast" else 1)
            time.sleep(6)
            cues.give("finished")
            os._exit(0)

    gpu_job.run(script).assert_healthy()
    assert gpu_job.gave("finished")


def test_a_job_that_just_ends_exits_with_0(gpu_job):
    def script():
        safedist.init(timeout=600)
        model = safedist.wrap_ddp(nn.Linear(4, 4).cuda(), process_group=dist.new_group())
        for _ in range(3):
            model(torch.ones(4, device="cuda")).sum().backward()
        torch.cuda.synchronize()

    gpu_job.run(script, fresh=True).assert_healthy()


def test_a_rank_may_finish_while_another_holds_the_gil_after_the_last_step(gpu_job):
    def script(rank):
        device = safedist.init(timeout=600).device
        pair = dist.new_group([0, 2])
        model = safedist.wrap_ddp(nn.Linear(2, 2).to(device))
        model(torch.ones(2, device=device)).sum().backward()
        torch.cuda.synchronize()
        if rank == 0:
            ctypes.PyDLL(None).sleep(6)  # as torch.save holds it
        if rank == 2:
            time.sleep(3)
        if rank != 1:
            dist.barrier(pair)  # this wait has the job judged

    gpu_job.run(script, ranks=3).assert_healthy()


def test_a_rank_that_holds_the_gil_between_steps_waits_for_nobody(gpu_job):
    def script(rank):
        device = safedist.init(timeout=5).device
        model = safedist.wrap_ddp(nn.Linear(2, 2).to(device))
        for pause in (0, 0, 7):
            model(torch.ones(2, device=device)).sum().backward()
            torch.cuda.synchronize()
            (time.sleep if rank else ctypes.PyDLL(None).sleep)(pause)

    gpu_job.run(script).assert_healthy()
