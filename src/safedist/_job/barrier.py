"""barrier."""

from __future__ import annotations

import inspect
from datetime import timedelta
from typing import Any, Callable

import torch.distributed as dist

from .._auto import standins
from .._durations import parse_duration
from .._errors import ConfigError
from .._torch import cuda, groups
from . import session


def barrier(
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    device_ids: list[int] | None = None,
    timeout: float | timedelta | str | None = None,
) -> Any:
    """Use in place of `torch.distributed.barrier`, with which it pairs on other ranks.

    On NCCL it runs on this rank's GPU. On gloo `device_ids` is dropped, which old torch would
    refuse. It does nothing without a process group, or on a rank outside `group`.
    """
    options: dict[str, Any] = {}
    if timeout is not None:
        if "timeout" not in inspect.signature(groups.c10d.barrier).parameters:
            raise ConfigError(f"timeout={timeout!r} is not accepted")
        options["timeout"] = timedelta(seconds=parse_duration(timeout, "timeout"))
    with standins.bypassed():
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
    backends = groups.backends_of(target)
    if device_ids is None and backends == {"nccl"}:
        running = session.current()
        gpu = running.gpu_for_barrier(target) if running else cuda.chosen_gpu()
        device_ids = None if gpu is None else [gpu]
    devices = None if device_ids is None or backends == {"gloo"} else list(device_ids)
    return original(target, async_op, devices, *args, **kwargs)


def own_group(group: Any) -> Any:
    """`group` or the world; None if there is no process group, or this rank is outside it."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    target = groups.world() if group is None else group
    is_outside = target is dist.GroupMember.NON_GROUP_MEMBER or isinstance(target, int)
    return None if is_outside else target
