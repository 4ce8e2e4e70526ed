"""From the environment to this rank's place in the job, under each launcher."""

from __future__ import annotations

import dataclasses
import os
import socket
from typing import Mapping

from ..._base.settings import variable
from . import slurm
from .placement import Placement, number, port_for


def detect(environ: Mapping[str, str], schedulers: bool = True) -> Placement | None:
    """This process's place, or None. The innermost launcher wins: torchrun under srun, say."""
    launchers = [_torchrun, _variables]
    if schedulers:
        launchers += [_open_mpi, _mpich, _submitit, slurm.detect]
    return next(filter(None, (launcher(environ) for launcher in launchers)), None)


def _torchrun(environ: Mapping[str, str]) -> Placement | None:
    """torchrun and torch.distributed.launch."""
    placement = _variables(environ) if "TORCHELASTIC_RESTART_COUNT" in environ else None
    if placement is None:
        return None
    run_id = variable(environ, "TORCHELASTIC_RUN_ID")
    return dataclasses.replace(
        placement,
        launcher="torchrun",
        job_id=placement.job_id or ("" if run_id == "none" else run_id),
        agent=number(environ, "GROUP_RANK") or 0,
        agents=number(environ, "GROUP_WORLD_SIZE") or 1,
        restarts=number(environ, "TORCHELASTIC_RESTART_COUNT") or 0,
    )


def _variables(environ: Mapping[str, str]) -> Placement | None:
    """RANK and WORLD_SIZE alone, as Kubeflow and hand-written launch scripts set them."""
    rank = number(environ, "RANK")
    if rank is None:
        return None  # sbatch scripts often export WORLD_SIZE and leave the rank to srun
    return Placement(
        "RANK and WORLD_SIZE",
        rank,
        number(environ, "WORLD_SIZE"),
        local_rank=number(environ, "LOCAL_RANK"),
        job_id=variable(environ, "SLURM_JOB_ID"),
    )


def _open_mpi(environ: Mapping[str, str]) -> Placement | None:
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    job = variable(environ, "PMIX_NAMESPACE") or variable(environ, "OMPI_MCA_ess_base_jobid")
    return _mpi(environ, "Open MPI", names, job, "mpirun -x MASTER_ADDR=... -x MASTER_PORT=...")


def _mpich(environ: Mapping[str, str]) -> Placement | None:
    """mpiexec of MPICH and its relatives."""
    if "SLURM_PROCID" in environ and "MPI_LOCALRANKID" not in environ:
        return None  # srun sets PMI variables of its own
    if "PMI_RANK" not in environ:
        return None
    names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    # MPICH names no job, but one proxy process starts all of a host's ranks.
    hint = "mpiexec -genv MASTER_ADDR ... -genv MASTER_PORT ..."
    return _mpi(environ, "MPICH", names, f"proxy {_proxy(environ)}", hint)


def _mpi(
    environ: Mapping[str, str], launcher: str, names: list[str], job: str, hint: str
) -> Placement | None:
    rank, size, local_rank, local_size = (number(environ, name) for name in names)
    if rank is None or size is None:
        return None
    # MPI does not say where rank 0 runs, so a job on several hosts needs MASTER_ADDR.
    one_host = local_size == size
    return Placement(
        launcher,
        rank,
        size,
        rank_variable=names[0],
        size_variable=names[1],
        local_rank=local_rank,
        master_addr="127.0.0.1" if one_host else None,
        master_port=port_for(job) if one_host else 29500,
        hint=hint,
        job_id=variable(environ, "SLURM_JOB_ID"),
    )


def _proxy(environ: Mapping[str, str]) -> int:
    """The proxy's pid. It made the PMI socket, also where a shell script stands between us."""
    try:
        with socket.fromfd(int(environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
            return int(pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED))
    except (AttributeError, KeyError, OSError, ValueError):
        return os.getppid()


def _submitit(environ: Mapping[str, str]) -> Placement | None:
    """submitit's local executor. Its SLURM executor starts the tasks with srun."""
    # A SLURM job that a local task submits inherits the other variables, but not this value.
    if variable(environ, "SUBMITIT_EXECUTOR") != "local":
        return None
    rank = number(environ, "SUBMITIT_LOCAL_GLOBALID")
    size = number(environ, "SUBMITIT_LOCAL_NTASKS")
    if rank is None or size in (None, 1):
        return None
    return Placement(
        "submitit",
        rank,
        size,
        rank_variable="SUBMITIT_LOCAL_GLOBALID",
        size_variable="SUBMITIT_LOCAL_NTASKS",
        local_rank=number(environ, "SUBMITIT_LOCAL_LOCALID"),
        master_addr="127.0.0.1",
        master_port=port_for(variable(environ, "SUBMITIT_LOCAL_JOB_ID")),
        job_id=variable(environ, "SUBMITIT_LOCAL_JOB_ID"),
    )
