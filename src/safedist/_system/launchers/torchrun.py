"""torchrun, and torch.distributed.launch, which runs on the same agent."""

from __future__ import annotations

import dataclasses
from typing import Mapping

from ..._base.settings import variable
from . import variables
from .placement import Placement, number


def detect(environ: Mapping[str, str]) -> Placement | None:
    placement = variables.detect(environ) if "TORCHELASTIC_RESTART_COUNT" in environ else None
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
