"""submitit's local executor. Its SLURM executor starts the tasks with srun."""

from __future__ import annotations

from typing import Mapping

from ..._base.settings import variable
from .placement import Placement, number, port_for


def detect(environ: Mapping[str, str]) -> Placement | None:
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
