"""RANK and WORLD_SIZE, as Kubeflow and hand-written launch scripts set them."""

from __future__ import annotations

from typing import Mapping

from ..._base.settings import variable
from .placement import Placement, number


def detect(environ: Mapping[str, str]) -> Placement | None:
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
