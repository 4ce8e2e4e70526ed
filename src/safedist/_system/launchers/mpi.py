"""mpirun of Open MPI, and mpiexec of MPICH and its relatives."""

from __future__ import annotations

import os
import socket
from typing import Mapping

from ..._base.settings import variable
from .placement import Placement, number, port_for


def detect_open_mpi(environ: Mapping[str, str]) -> Placement | None:
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    job = variable(environ, "PMIX_NAMESPACE") or variable(environ, "OMPI_MCA_ess_base_jobid")
    return _detect(environ, "Open MPI", names, job, "mpirun -x MASTER_ADDR=... -x MASTER_PORT=...")


def detect_mpich(environ: Mapping[str, str]) -> Placement | None:
    if "SLURM_PROCID" in environ and "MPI_LOCALRANKID" not in environ:
        return None  # srun sets PMI variables of its own
    if "PMI_RANK" not in environ:
        return None
    names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    # MPICH names no job, but one proxy process starts all of a host's ranks.
    hint = "mpiexec -genv MASTER_ADDR ... -genv MASTER_PORT ..."
    return _detect(environ, "MPICH", names, f"proxy {_proxy(environ)}", hint)


def _detect(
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
