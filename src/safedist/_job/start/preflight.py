"""Running the checks on this rank's host. They change nothing and start no backend."""

from __future__ import annotations

import contextlib
import os
import zlib

from ..._base.log import log
from ..._base.version import __version__
from ..._findings.startup import probe_network, probe_resources, probe_variables
from ..._findings.startup.checkin import Problem, Setup
from ..._system.torch import cuda, groups
from .backend import Backend
from .plan import Plan

# With these, SLURM hides from each task the GPUs of the others, and calls every task's own "0".
_GPUS_PER_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")


def examine(plan: Plan, backend: Backend, timeout: float, hosts_store: bool) -> Setup:
    environ, names = os.environ, sorted(backend.names)
    setup = Setup(names, timeout)
    if backend.lack:
        setup.problems.append(_no_gpu(backend))
    with log.guard("check this host"):
        setup.debug = groups.debug_level()
        setup.debug_adds_collectives = groups.checks_before_issuing()
        setup.versions = {"safedist": __version__, **cuda.versions()}
        if not backend.uses_gpu:
            setup.versions.pop("nccl", None)
        setup.problems += probe_variables.idle_variables(
            environ, cuda.enforces_timeout_by_default()
        )
        _examine_network(setup, plan)
        is_eager = probe_network.gloo_connects_in_init(environ)
        files = probe_resources.short_of_files(
            plan.world_size, "gloo" in names and is_eager, hosts_store
        )
        setup.problems += [files] if files else []
        if probe_variables.nccl_setting(environ, "NCCL_SHM_DISABLE")[0] != "1":
            setup.shm = probe_resources.shared_memory()
        if backend.uses_gpu:
            setup.gpus = [cuda.host_name_of_gpu(gpu, environ) for gpu in range(cuda.gpu_count())]
            setup.gpu_view = _gpu_view(plan)
            sharing = probe_variables.nccl_setting(environ, "NCCL_MULTI_RANK_GPU_ENABLE")
            setup.may_share_gpu = sharing[0] == "1"
            setup.gpu_is_fixed = backend.given_gpu is not None
            setup.chosen_gpu = backend.given_gpu if setup.gpu_is_fixed else cuda.chosen_gpu()
    return setup


def _no_gpu(backend: Backend) -> Problem:
    hint = "".join(f" {name} is {mask!r}." for name, mask in cuda.visible_gpus(os.environ).items())
    return Problem(
        "gpus",
        True,
        f"backend={backend.name!r} cannot be used: {backend.lack}",
        f"NCCL runs only on GPUs.{hint}",
        "Use 'gloo', or leave the backend out.",
    )


def _examine_network(setup: Setup, plan: Plan) -> None:
    environ, store, master = os.environ, plan.store_address, ""
    if store.kind == "tcp":
        master = "".join((probe_network.resolve(store.address, 0.02) or [])[:1])
    found = probe_network.list_interfaces()
    if found is None:
        return
    setup.problems += probe_network.missing_interfaces(environ, setup.backends, found)
    # Ranks that have met at a loopback address share a network, whatever their host names.
    if plan.world_size > 1 and not probe_network.is_loopback(master or store.address):
        # IPv6 addresses come and go.
        steady = sorted(a for addresses in found.values() for a in addresses if ":" not in a)
        setup.network = _digest(" ".join(steady))
        setup.loopback = probe_network.loopback_advertised(environ, setup.backends, found, master)


def _gpu_view(plan: Plan) -> str:
    """A digest of what decides which GPUs this rank sees.

    Asking the driver for a GPU's identity would open a context on it.
    """
    view = str(plan.rank) if any(name in os.environ for name in _GPUS_PER_TASK) else ""
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as file:
        view += file.read() + os.readlink("/proc/self/ns/mnt")
    return _digest(view)


def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
