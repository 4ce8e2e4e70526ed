"""Reading process groups, setting their timeouts, and closing one of gloo.

Any thread may call these functions, since none of them touches a GPU.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from datetime import timedelta
from types import FrameType
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .patching import missing

c10d: Any = distributed_c10d
bindings: Any = torch._C._distributed_c10d

#: gloo has a set of connections for each network device, and picks one by the tag.
_UNUSED_TAGS = range(2**31 - 9, 2**31 - 1)


def release() -> tuple[int, ...]:
    """torch's major and minor version. Use it only where no attribute tells the difference."""
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def world() -> Any:
    return dist.group.WORLD


def default_store() -> Any:
    return c10d._get_default_store()


def store_of(group: Any) -> Any:
    """The store of a group that torch lists."""
    return _table("pg_map")[group][1]


def is_c10d(frame: FrameType) -> bool:
    return frame.f_globals is vars(c10d)


def group_in(frame: FrameType) -> Any:
    """The group that one of torch's functions was given, if it takes one."""
    code = frame.f_code
    takes_one = is_c10d(frame) and "group" in code.co_varnames[: code.co_argcount]
    return frame.f_locals["group"] if takes_one else None


def registered() -> list[Any]:
    return list(_table("pg_map"))


def first_device(group: Any) -> Any:
    """A device on which a backend other than gloo and NCCL can communicate."""
    devices = getattr(group, "_device_types", None) or [torch.device("cpu")]
    return next((device for device in devices if device.type == "cpu"), devices[0])


def is_registered(group: Any) -> bool:
    return group in _table("pg_map")


def name_of(group: Any) -> str:
    return str(_table("pg_names").get(group, ""))


def members_of(group: Any) -> list[int]:
    """The members' global ranks in the group's order; empty if torch does not list the group."""
    return list(_table("pg_group_ranks").get(group, ()))


def backends_of(group: Any) -> set[str]:
    config = str(dist.get_backend(group))
    if config == "undefined":
        config = c10d.get_backend_config(group)
    return backend_names(config)


def backend_names(config: str) -> set[str]:
    """The backends in "nccl" or "cpu:gloo,cuda:nccl"."""
    names = {part.rpartition(":")[2].strip().lower() for part in config.split(",")}
    return {"nccl" if name.startswith("nccl") else name for name in names}


def sequence_number(group: Any) -> int | None:
    """torch's count of issued collectives, which includes those that DDP issues in C++."""
    try:
        return int(group._get_sequence_number_for_group())
    except AttributeError:
        missing("seeing DDP's own collectives", "_get_sequence_number_for_group")
    except RuntimeError:
        pass  # this backend keeps no count
    return None


def sequence_number_of(work: Any) -> int | None:
    """Where that count stood once this work was issued. From torch 2.14."""
    try:
        return int(work._get_sequence_number())
    except (AttributeError, RuntimeError):  # not every kind of work has one
        return None


def counter_reader(group: Any) -> Callable[[Any], int]:
    """As `sequence_number` with nothing around it, for a group that is known to have a count."""
    reader: Callable[[Any], int] = type(group)._get_sequence_number_for_group
    return reader


def sequence_number_on_cpu(group: Any) -> int | None:
    return sequence_number(group._get_backend(torch.device("cpu")))


def timeout_in_force(group: Any) -> float | None:
    """The timeout that the backend has now; scripts can change it on a live group."""
    try:
        return max(float(b.options._timeout.total_seconds()) for b in _backend_objects(group))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None


def set_timeout(group: Any, seconds: float) -> bool:
    """Change a live group's timeout. Returns False where this torch cannot."""
    try:
        for backend in _backend_objects(group):
            # gloo's older method changes what it reports, and not what it does.
            is_old_nccl = "NCCL" in type(backend).__name__ and not hasattr(backend, "set_timeout")
            setter = backend._set_default_timeout if is_old_nccl else backend.set_timeout
            setter(timedelta(seconds=seconds))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


def default_timeouts() -> set[float]:
    defaults = (getattr(c10d, n, None) for n in ("default_pg_timeout", "default_pg_nccl_timeout"))
    return {default.total_seconds() for default in defaults if default is not None}


def timeout_of_call(options: Any) -> float | None:
    timeout = getattr(options, "timeout", None)
    # Releases that cannot change a group's timeout ignore a call's own, too.
    if isinstance(timeout, timedelta) and hasattr(c10d, "_set_pg_timeout"):
        return timeout.total_seconds() if timeout > timedelta(0) else None
    return None


def checks_before_issuing() -> bool:
    """Whether a call first blocks in a check of torch's before it is counted, as in DETAIL mode."""
    return debug_level() == "DETAIL" and hasattr(bindings, "_ProcessGroupWrapper")


def debug_level() -> str:
    level = getattr(dist, "get_debug_level", lambda: os.environ.get("TORCH_DISTRIBUTED_DEBUG"))()
    return str(level or "OFF").rpartition(".")[2].upper()


def init_parameters() -> frozenset[str]:
    return frozenset(inspect.signature(c10d.init_process_group).parameters)


def known_backends() -> list[str]:
    backend: Any = dist.Backend
    names = [*getattr(backend, "backend_list", ()), *getattr(backend, "_plugins", ())]
    return sorted({"gloo", "nccl", "mpi", *(name.lower() for name in names)} - {"undefined"})


def device_type_of(backend: str) -> str:
    """The kind of device that one backend, or each in "cpu:gloo,xpu:xccl", is for."""
    if ":" in backend:
        kinds = [part.partition(":")[0].strip() for part in backend.split(",")]
        return next((kind for kind in kinds if kind != "cpu"), "cpu")
    kinds = getattr(dist.Backend, "backend_capability", {}).get(backend) or ["cpu"]
    return "cpu" if "cpu" in kinds else str(kinds[0])


def default_backend(device_type: str) -> str:
    table = getattr(dist.Backend, "default_device_backend_map", {"cuda": "nccl"})
    return str(table.get(device_type, "gloo"))


def close(process_group: Any) -> None:
    """Make every call that waits on a gloo group raise, on this rank and on its peers.

    gloo closes all of a group's connections when one recv times out. It makes no CUDA call.
    """
    has_backends = hasattr(process_group, "_get_backend")
    backend = process_group._get_backend(torch.device("cpu")) if has_backends else process_group
    recv, buffer = inspect.unwrap(type(backend).recv), [torch.empty(1, device="cpu")]
    peers = [peer for peer in range(backend.size()) if peer != backend.rank()]
    for tag in _UNUSED_TAGS:
        for peer in peers:
            try:
                work = recv(backend, buffer, peer, tag)
            except RuntimeError:
                continue  # that peer has closed its end, which leaves the others open
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(milliseconds=1))


def _table(name: str) -> Any:
    """One of torch's tables of groups, which moved into `_world` in 1.13."""
    world = getattr(c10d, "_world", None)
    return getattr(world, name, None) or getattr(c10d, f"_{name}", {})


def _backend_objects(group: Any) -> list[Any]:
    """The group's backends. Before torch 2.0 a group is its own."""
    devices = getattr(group, "_device_types", None)
    return [group] if devices is None else [group._get_backend(device) for device in devices]
