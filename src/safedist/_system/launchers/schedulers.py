"""What chooses a job's hosts, which may be several launchers further out."""

from __future__ import annotations

from typing import Mapping

from ..._base.settings import variable

SLURM, MPI, KUBERNETES = "slurm", "mpi", "kubernetes"
#: Kubernetes, where the host names are those of the pods and not of their nodes.
KUBERNETES_POD = "kubernetes-pod"


def detect_scheduler(environ: Mapping[str, str]) -> str:
    """One of the names above, or empty if no scheduler is known."""
    if variable(environ, "SLURM_JOB_ID") or variable(environ, "SLURM_JOBID"):
        return SLURM
    if variable(environ, "KUBERNETES_SERVICE_HOST"):
        return KUBERNETES if variable(environ, "SAFEDIST_HOST") else KUBERNETES_POD
    is_mpi = variable(environ, "OMPI_COMM_WORLD_RANK") or variable(environ, "PMI_RANK")
    return MPI if is_mpi else ""
