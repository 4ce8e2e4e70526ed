"""One rank of one trial, in a process that may hang or crash."""

from __future__ import annotations

import os
import statistics
import time
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from ..._job.start.plan import StoreAddress
from ..._system.torch import stand_ins, stores
from .isolate import SERIES

_MIB = 1 << 20


@dataclass
class TrialSpec:
    """All that one process needs to know to take its part in a trial."""

    backend: str
    gpu: int | None
    rank: int
    size: int
    store_address: StoreAddress
    key: str
    variables: dict[str, str]
    measures: bool
    seconds: float
    log: str


def main(spec: TrialSpec, parent: Connection) -> None:
    """Sends {"stage": ...} before each step, and then the result or {"error": ...}."""
    descriptor = os.open(spec.log, os.O_WRONLY | os.O_CREAT, 0o600)
    for standard in (1, 2):
        os.dup2(descriptor, standard)
    os.environ.update(spec.variables)
    os.environ.pop("NCCL_DEBUG_FILE", None)
    os.environ["NCCL_DEBUG"] = "WARN"
    try:
        parent.send({"result": _communicate(spec, parent)})
    except Exception as error:
        parent.send({"error": f"{type(error).__name__}: {error}"})
    # Its parent ends it, since leaving early would break the others' connections.
    parent.poll(spec.seconds + 10)
    os._exit(0)


def _communicate(spec: TrialSpec, parent: Connection) -> dict[str, float]:
    parent.send({"stage": "connecting"})
    device, rank, size = torch.device("cpu"), spec.rank, spec.size
    if spec.gpu is not None:
        device = torch.device("cuda", spec.gpu)
        torch.cuda.set_device(device)
    master, timeout = spec.store_address, timedelta(seconds=spec.seconds + 5)
    if master.kind == "tcp":
        store = stores.tcp_store(master.address, master.port, False, timeout)
    else:
        store = stores.file_store(master.address, None)
    os.environ["LOCAL_RANK"] = str(spec.gpu or 0)  # from which torch 2.16 takes the GPU
    with stand_ins.bypassed():
        prefixed = stores.prefixed(spec.key, store)
        dist.init_process_group(spec.backend, None, timeout, size, rank, prefixed)

    parent.send({"stage": "all_reduce"})
    _all_reduce(1, device)
    _all_reduce(_MIB // 4, device)  # large messages take other paths, and meet other faults
    parent.send({"stage": "broadcast"})
    sent = torch.full((1024,), float(rank), device=device)
    dist.broadcast(sent, size - 1)
    _expect(sent, torch.full_like(sent, size - 1))
    parent.send({"stage": "all_gather"})
    gathered = [torch.zeros(1, device=device) for _ in range(size)]
    dist.all_gather(gathered, torch.full((1,), float(rank), device=device))
    _expect(torch.cat(gathered), torch.arange(size, device=device).float())
    if not spec.measures or size == 1:
        return {}

    parent.send({"stage": SERIES})
    latency = statistics.median(_all_reduce(1, device) for _ in range(21))
    # All ranks must agree whether the link is fast enough for a large message.
    slowest = torch.tensor([_all_reduce(_MIB // 4, device)], device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    large = 16 * _MIB if spec.gpu is None else 64 * _MIB
    count = (_MIB if slowest.item() > 0.05 else large) // 4
    seconds = min(_all_reduce(count, device) for _ in range(3))
    return {"latency": latency, "bandwidth": 4 * count / seconds * 2 * (size - 1) / size}


def _all_reduce(count: int, device: torch.device) -> float:
    """Returns the seconds that it took. The numbers are small, so that their sums are exact."""
    rank, size = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(count, device=device) % 13 + 1).float()
    values = pattern * (rank % 7 + 1)
    values[0].item()  # waits for the GPU
    began = time.perf_counter()
    dist.all_reduce(values)
    values[0].item()
    seconds = time.perf_counter() - began
    _expect(values, pattern * sum(other % 7 + 1 for other in range(size)))
    return seconds


def _expect(got: torch.Tensor, wanted: torch.Tensor) -> None:
    wrong = int((got != wanted).sum())
    if wrong:
        raise ArithmeticError(f"{wrong} of {got.numel()} values arrived wrong")
