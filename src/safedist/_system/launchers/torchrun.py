"""torchrun and torch.distributed.launch, and whatever else sets RANK and WORLD_SIZE."""

from __future__ import annotations

import dataclasses
from typing import Mapping

from ..._base.settings import variable
from .placement import Placement, number


def detect(environ: Mapping[str, str]) -> Placement | None:
    placement = detect_variables(environ) if "TORCHELASTIC_RESTART_COUNT" in environ else None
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


def detect_variables(environ: Mapping[str, str]) -> Placement | None:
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
