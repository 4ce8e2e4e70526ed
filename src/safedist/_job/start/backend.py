"""The backend, this rank's GPU if it needs one, and NCCL's settings."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Mapping

import torch

from ..._base.errors import ConfigError
from ..._findings.startup.checkin import pick_gpu
from ..._record.calls.recorder import Recorder
from ..._system.torch import cuda, groups
from ..._system.torch.groups import backend_names
from ..._system.torch_text.variables import find_nccl_variable

#: The backends whose ranks meet without a store, and so cannot be watched.
WITHOUT_STORE = ("mpi", "fake")


@dataclass(frozen=True)
class NcclPlan:
    """The variables to set, and whether NCCL then enforces the timeout."""

    variables: dict[str, str]
    enforced: bool
    #: What the start-up line says of NCCL's timeout.
    note: str


@dataclass(frozen=True)
class Backend:
    """The backend that the job is to use."""

    name: str
    uses_gpu: bool
    #: init's argument, as the caller gave it.
    device_id: Any
    #: Why NCCL cannot be used, if this backend needs it.
    lack: str = ""
    is_left_to_torch: bool = False
    #: Whether the script has called torch's function, and so may count on the GPU that torch picks.
    follows_torchs_gpu: bool = False

    @property
    def names(self) -> set[str]:
        return backend_names(self.name)

    @property
    def given_gpu(self) -> int | None:
        given = getattr(self.device_id, "index", self.device_id)
        return given if isinstance(given, int) else None

    def nccl_plan(self) -> NcclPlan:
        if not self.uses_gpu:
            return NcclPlan({}, False, "")
        return plan_nccl(os.environ, cuda.enforces_timeout_by_default())

    def place_of(self, rank: int, local_rank: int) -> int:
        """The number from which this rank's GPU follows, unless the script has chosen one."""
        if self.follows_torchs_gpu and self.uses_gpu and cuda.binds_device_itself(self.name):
            return cuda.place_in_torchs_guess(os.environ, rank)
        return local_rank

    def sits_on_first_gpu(self, local_rank: int | None) -> bool:
        """Whether this rank ends up on device 0 if device 0 counts as the script's choice."""
        return self.uses_gpu and self._gpu(local_rank or 0, crowded=False) == 0

    def take_device(self, local_rank: int, crowded: bool) -> tuple[str, int | None]:
        """Make this rank's device the current one. Never binds one for gloo.

        Returns the kind of device that the backend is for, and for NCCL this rank's GPU.
        """
        if self.uses_gpu:
            gpu = self._gpu(local_rank, crowded)
            if cuda.chosen_gpu() != gpu:
                torch.cuda.set_device(gpu)
            return "cuda", gpu
        kind = "cpu" if "nccl" in self.names else device_type_for(self.name)
        if kind != "cpu":
            devices = getattr(torch, kind)
            current = devices.current_device() if devices.is_initialized() else None
            chosen = pick_gpu(local_rank, devices.device_count(), current, crowded=False)
            devices.set_device(chosen if self.given_gpu is None else self.given_gpu)
        return kind, None

    def device_argument(self, gpu: int | None) -> dict[str, Any]:
        """`device_id=` has caused hangs, so it is added only where torch would otherwise guess."""
        if "device_id" not in groups.init_parameters():
            return {}
        if self.device_id is None and gpu is not None and cuda.binds_device_itself(self.name):
            return {"device_id": torch.device("cuda", gpu)}
        return {"device_id": self.device_id}

    def _gpu(self, local_rank: int, crowded: bool) -> int:
        if self.given_gpu is not None:
            return self.given_gpu
        return pick_gpu(local_rank, cuda.gpu_count(), cuda.chosen_gpu(), crowded)


def choose_backend(backend: object, device_id: object, as_torch: bool = False) -> Backend:
    """With `as_torch`, the script has called torch's function, and not safedist's."""
    if not isinstance(device_id, (torch.device, int, type(None))) or isinstance(device_id, bool):
        raise ConfigError(
            f"device_id={device_id!r} is not accepted. Pass a torch.device or a number."
        )
    # Without a backend, some releases give the script both gloo and NCCL.
    is_left_to_torch = as_torch and backend is None
    if backend is None:
        kind = getattr(device_id, "type", "cuda")
        backend = groups.default_backend(kind) if kind != "cuda" or _can_use_nccl() else "gloo"
    if not isinstance(backend, str) or not is_known(backend):
        known = ", ".join(groups.known_backends())
        raise ConfigError(f"backend={backend!r} is not accepted. Use one of: {known}.")
    names = backend_names(backend)
    uses_gpu, lack = "nccl" in names and _can_use_nccl(), ""
    if names == {"nccl"} and not uses_gpu:
        lack = "this process sees no GPU" if cuda.has_nccl() else "this torch was built without it"
    return Backend(backend.lower(), uses_gpu, device_id, lack, is_left_to_torch, as_torch)


def plan_nccl(environ: Mapping[str, str], enforced_by_default: bool) -> NcclPlan:
    """Make NCCL obey the timeout, without overriding what the user has set."""
    blocking = find_nccl_variable(environ, "BLOCKING_WAIT", enforced_by_default)
    handling = find_nccl_variable(environ, "ASYNC_ERROR_HANDLING", enforced_by_default)
    if blocking[1] not in ("", "0"):
        return NcclPlan({}, True, "NCCL enforces it through {}={}".format(*blocking))
    if handling[1] == "0":
        return NcclPlan({}, False, f"NCCL itself does not enforce it, because {handling[0]}=0")
    if handling[1] or enforced_by_default:
        return NcclPlan({}, True, "NCCL enforces it")
    note = "set NCCL_ASYNC_ERROR_HANDLING=1, without which this torch ignores the timeout"
    return NcclPlan({"NCCL_ASYNC_ERROR_HANDLING": "1"}, True, note)


def gpu_for_barrier(
    recorder: Recorder, local_rank: int, after_init: int | None, process_group: Any
) -> int | None:
    """The GPU for a barrier on a group of NCCL alone. A mixed group's plain barriers use gloo."""
    group = recorder.groups.group_of(process_group) if recorder.active else None
    if group is None or not group.nccl_only:
        return None
    if (bound := cuda.bound_gpu(process_group)) is not None:
        return bound
    if after_init is None and cuda.chosen_gpu() is None:
        return local_rank % max(cuda.gpu_count(), 1)
    return barrier_gpu(torch.cuda.current_device(), after_init, group.gpu)


def barrier_gpu(current: int, after_init: int | None, used: int | None) -> int:
    """The GPU for a barrier: where the script has moved since init, or else where it works."""
    if after_init is not None and current != after_init:
        return current
    return current if used is None else used


def device_type_for(backend: str) -> str:
    """The backend's kind of device. If that is missing it is "cpu", and torch will complain."""
    kind = groups.device_type_of(backend)
    devices = getattr(torch, kind, None)
    is_usable = hasattr(devices, "is_initialized") and devices.device_count() > 0  # type: ignore[union-attr]
    return kind if is_usable and backend_names(backend) != {"gloo"} else "cpu"


def is_known(backend: object) -> bool:
    return backend is None or backend_names(str(backend)) <= set(groups.known_backends())


def _can_use_nccl() -> bool:
    return cuda.has_nccl() and cuda.gpu_count() > 0
