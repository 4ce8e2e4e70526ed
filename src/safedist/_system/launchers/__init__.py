"""From the environment to this rank's place in the job, one file for each launcher."""

from __future__ import annotations

from typing import Mapping

from . import mpi, slurm, submitit, torchrun
from .placement import Placement


def detect(environ: Mapping[str, str], schedulers: bool = True) -> Placement | None:
    """This process's place, or None. The innermost launcher wins: torchrun under srun, say."""
    launchers = [torchrun.detect, torchrun.detect_variables]
    if schedulers:
        launchers += [mpi.detect_open_mpi, mpi.detect_mpich, submitit.detect, slurm.detect]
    return next(filter(None, (launcher(environ) for launcher in launchers)), None)
