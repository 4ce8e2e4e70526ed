"""barrier."""

from __future__ import annotations

import inspect
from datetime import timedelta
from typing import Any

import torch.distributed as dist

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
    if not (dist.is_available() and dist.is_initialized()):
        return None
    target = groups.world() if group is None else group
    if target is dist.GroupMember.NON_GROUP_MEMBER or isinstance(target, int):
        return None
    options: dict[str, Any] = {}
    backends = groups.backends_of(target)
    if device_ids is None and backends == {"nccl"}:
        running = session.current()
        gpu = running.gpu_for_barrier(target) if running else cuda.chosen_gpu()
        device_ids = None if gpu is None else [gpu]
    if device_ids is not None and backends != {"gloo"}:
        options["device_ids"] = list(device_ids)
    if timeout is not None:
        if "timeout" not in inspect.signature(groups.c10d.barrier).parameters:
            raise ConfigError(
                f"timeout={timeout!r} is not accepted: this torch's barrier takes none. Make a "
                "group with dist.new_group(timeout=...) and pass that."
            )
        options["timeout"] = timedelta(seconds=parse_duration(timeout, "timeout"))
    return dist.barrier(group=target, async_op=async_op, **options)
