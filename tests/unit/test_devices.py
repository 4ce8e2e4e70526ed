"""Which device a rank takes, and which of torch's settings for NCCL it changes."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from safedist._findings.startup.checkin import pick_gpu
from safedist._job.job import Job, timeouts_for
from safedist._job.start.backend import Backend, barrier_gpu, plan_nccl
from safedist._system.torch import cuda, flight_recorder
from safedist._system.torch_text.errors import echo_of


@pytest.mark.parametrize(
    ("local_rank", "gpus", "current", "crowded", "expected"),
    [
        (3, 8, None, True, 3),
        (3, 1, None, True, 0),  # one visible GPU per process
        (3, 8, 5, True, 5),
        (3, 8, 0, True, 3),  # the script only touched CUDA
        (3, 8, 0, False, 0),
    ],
)
def test_pick_gpu(local_rank, gpus, current, crowded, expected):
    assert pick_gpu(local_rank, gpus, current, crowded) == expected


def test_a_barrier_runs_where_the_script_works():
    assert barrier_gpu(current=1, after_init=1, used=None) == 1
    assert barrier_gpu(current=1, after_init=1, used=3) == 3
    assert barrier_gpu(current=2, after_init=1, used=1) == 2


@pytest.mark.parametrize(
    ("variables", "new_torch", "added", "enforced"),
    [
        ({}, False, {"NCCL_ASYNC_ERROR_HANDLING": "1"}, True),
        ({}, True, {}, True),
        ({"NCCL_BLOCKING_WAIT": "1"}, False, {}, True),
        ({"NCCL_ASYNC_ERROR_HANDLING": "0"}, False, {}, False),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, True, {}, False),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, False, {"NCCL_ASYNC_ERROR_HANDLING": "1"}, True),
    ],
)
def test_nccl_is_made_to_enforce_the_timeout_unless_the_user_objects(
    variables, new_torch, added, enforced
):
    plan = plan_nccl(variables, new_torch)
    assert (plan.variables, plan.enforced) == (added, enforced)


@pytest.mark.parametrize(
    ("error", "echo"),
    [
        (RuntimeError("NCCL communicator was aborted on rank 3."), "other"),
        (RuntimeError("ncclRemoteError: ... remote process exited or network error"), "closed"),
        (RuntimeError("Watchdog caught collective operation timeout: WorkNCCL(...)"), "timeout"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), ""),
        (ConnectionError("Connection closed by peer"), ""),
    ],
)
def test_backend_errors_are_echoes(error, echo):
    assert echo_of(error) == echo


@pytest.mark.parametrize(
    ("release", "variables", "added"),
    [
        ("2.5.1", {}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}),
        ("2.10.0+cu128", {}, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.10.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, {}),
        ("2.11.0", {}, {}),
    ],
)
def test_the_flight_recorder_is_turned_on_unless_the_user_has_chosen(
    monkeypatch, release, variables, added
):
    monkeypatch.setattr(torch, "__version__", release)
    monkeypatch.setattr(flight_recorder, "exists", lambda recorder: True)
    assert flight_recorder.variables_to_turn_on(variables) == added


@pytest.mark.parametrize(
    ("hip", "variables", "name"),
    [
        (None, {}, "1"),
        (None, {"CUDA_VISIBLE_DEVICES": "4,6", "HIP_VISIBLE_DEVICES": "2,3"}, "6"),
        ("6.4", {"CUDA_VISIBLE_DEVICES": "4,6", "HIP_VISIBLE_DEVICES": "2,3"}, "3"),
        ("6.4", {"ROCR_VISIBLE_DEVICES": "4,5,6,7", "HIP_VISIBLE_DEVICES": "2,3"}, "7"),
        ("6.4", {"ROCR_VISIBLE_DEVICES": "GPU-a,GPU-b"}, "GPU-b"),
    ],
)
def test_a_gpu_is_named_as_its_host_knows_it(monkeypatch, hip, variables, name):
    monkeypatch.setattr(torch.version, "hip", hip, raising=False)
    assert cuda.host_name_of_gpu(1, variables) == name
    assert cuda.nccl_library() == ("librccl.so.1" if hip else "libnccl.so.2")


@pytest.mark.skipif(not hasattr(dist.Backend, "XCCL"), reason="needs a torch that knows xccl")
@pytest.mark.parametrize("backend", ["xccl", "cpu:gloo,xpu:xccl"])
def test_another_backend_gets_a_device_of_its_own_kind(monkeypatch, backend):
    chosen = []
    xpu = SimpleNamespace(
        device_count=lambda: 4,
        is_initialized=lambda: bool(chosen),
        current_device=lambda: chosen[-1],
        set_device=chosen.append,
    )
    monkeypatch.setattr(torch, "xpu", xpu)
    kind, gpu = Backend(backend, False, None).take_device(local_rank=2, crowded=False)
    job = Job(2, 4, 2, backend, timeouts_for(60, 5, False), kind)
    assert (job.device, gpu) == (torch.device("xpu", 2), None)
