"""barrier and on_any_rank, and small values that are passed through a group."""

from __future__ import annotations

import inspect
import json
from datetime import timedelta
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist

from ..._base.durations import parse_duration
from ..._base.errors import ConfigError
from ..._base.log import log
from ..._base.store import StoreLostError
from ..._core.snapshot import TIMED_BARRIER
from ..._system.torch import cuda, groups, stand_ins
from .. import sessions
from .store_wait import own_group, store_of


def barrier(
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    device_ids: list[int] | None = None,
    timeout: float | timedelta | str | None = None,
) -> Any:
    """Use in place of `torch.distributed.barrier`, with which it pairs on other ranks.

    On NCCL it runs on this rank's GPU. On gloo `device_ids` is dropped, which old torch would
    refuse. It does nothing without a process group, or on a rank outside `group`.

    `timeout` is for this wait alone, and may be longer or shorter than the job's. Every member
    must then call this function with a timeout.
    """
    options: dict[str, Any] = {}
    seconds = None if timeout is None else parse_duration(timeout, "timeout")
    target = own_group(group)
    if seconds is not None and async_op:
        if "timeout" not in inspect.signature(groups.c10d.barrier).parameters:
            raise ConfigError(
                f"timeout={timeout!r} is not accepted with async_op=True on this torch. Leave one "
                "of them out."
            )
        options["timeout"] = timedelta(seconds=seconds)
    elif seconds is not None and target is not None:
        try:
            store_of(target).meet(TIMED_BARRIER, seconds)
        except StoreLostError as error:
            log.trouble("give a barrier its own timeout", error)
    with stand_ins.bypassed():
        return barrier_as_torch(dist.barrier, group, async_op, device_ids, **options)


def barrier_as_torch(
    original: Callable[..., Any],
    group: Any = None,
    async_op: bool = False,
    device_ids: list[int] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call torch's barrier with the right devices."""
    target = own_group(group)
    if target is None:
        return None
    # Of a group that the script has built itself, torch knows no backend.
    backends = groups.backends_of(target) if groups.is_registered(target) else set()
    if device_ids is None and backends == {"nccl"}:
        gpu = gpu_of(target)
        device_ids = None if gpu is None else [gpu]
    devices = None if device_ids is None or backends == {"gloo"} else list(device_ids)
    return original(target, async_op, devices, *args, **kwargs)


def gpu_of(nccl_group: Any) -> int | None:
    running = sessions.current()
    return running.gpu_for_barrier(nccl_group) if running else cuda.chosen_gpu()


def on_any_rank(flag: object, group: dist.ProcessGroup | None = None) -> bool:
    """Whether `flag` is true on any member of the group. It is a collective: all must call it.

    Without a process group, or on a rank outside `group`, it returns `bool(flag)`.
    """
    target = own_group(group)
    if target is None:
        return bool(flag)
    vote = torch.tensor([bool(flag)], dtype=torch.int32, device=_device_of(target))
    dist.all_reduce(vote, dist.ReduceOp.MAX, target)
    return bool(vote.item())


def gather_numbers(numbers: Sequence[int], group: Any) -> list[list[int]]:
    """Each member's `numbers`, in the group's order."""
    own = torch.tensor(numbers, dtype=torch.int64, device=_device_of(group))
    everyones = own.new_empty(dist.get_world_size(group), len(numbers))
    dist.all_gather(list(everyones), own, group)
    return everyones.tolist()


def broadcast_json(value: object, source: int, group: Any) -> Any:
    """The `value` of the global rank `source`."""
    device = _device_of(group)
    data = json.dumps(value).encode() if dist.get_rank() == source else b""
    size = torch.tensor([len(data)], dtype=torch.int64, device=device)
    dist.broadcast(size, source, group)
    text = torch.tensor(list(data.ljust(int(size))), dtype=torch.uint8, device=device)
    dist.broadcast(text, source, group)
    return json.loads(bytes(text.tolist()))


def _device_of(group: Any) -> Any:
    backends = groups.backends_of(group)
    if backends == {"nccl"}:
        return torch.device("cuda", gpu_of(group))  # type: ignore[arg-type]
    return torch.device("cpu") if backends & {"gloo", "mpi"} else groups.first_device(group)
