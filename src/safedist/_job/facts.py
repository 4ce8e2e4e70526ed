"""What a rank says about itself: at the roll call, and in a dump."""

from __future__ import annotations

import os
import platform
from typing import Any, Mapping

from .._durations import format_duration
from .._frames import frame_line
from .._host import stacks
from .._secrets.names import hints_at_secret
from .._state.checkin import CheckIn, Setup
from .._text import REDACTED, excerpt
from .._torch import cuda
from .._version import __version__
from .job import Job
from .plan import Plan

_PREFIXES = ("NCCL_", "RCCL_", "GLOO_", "TORCH_", "TORCHELASTIC_", "PYTORCH_", "SAFEDIST_")
_NAMES = (
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "LOCAL_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "OMP_NUM_THREADS",
    "RANK",
    "ROCR_VISIBLE_DEVICES",
    "SLURM_JOB_ID",
    "WORLD_SIZE",
)


def check_in(plan: Plan, host: str, on_first_gpu: bool, setup: Setup | None) -> CheckIn:
    frames = stacks.here()
    placement, masks = plan.placement, "/".join(cuda.visible_gpus(os.environ).values())
    return CheckIn(
        plan.rank,
        plan.world_size,
        host,
        os.getpid(),
        line=frame_line(frames[0]) if frames else "",
        local_rank=placement.local_rank,
        launcher_rank=placement.rank,
        rank_variable=placement.rank_variable,
        agent=placement.agent,
        restarts=placement.restarts,
        on_first_gpu_of=(masks or "all") if on_first_gpu else None,
        setup=setup,
    )


def facts_of(job: Job, launcher: str) -> dict[str, Any]:
    timeouts = {name: value for name, value in vars(job.timeouts).items() if value is not None}
    return {
        "local_rank": job.local_rank,
        "device": str(job.device),
        "backend": job.backend,
        "launcher": launcher or "none",
        "versions": {
            "safedist": __version__,
            "python": platform.python_version(),
            **cuda.versions(),
        },
        "timeouts": {name: format_duration(t.total_seconds()) for name, t in timeouts.items()},
        "variables": relevant_variables(os.environ),
    }


def relevant_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: REDACTED if hints_at_secret(name) else excerpt(value, 200)
        for name, value in sorted(environ.items())
        if name.startswith(_PREFIXES) or name in _NAMES
    }
