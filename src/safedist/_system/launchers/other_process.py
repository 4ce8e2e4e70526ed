"""Another process's place in its job, from the variables with which it was started."""

from __future__ import annotations

from typing import Mapping, NamedTuple

_MASTER = ("MASTER_ADDR", "MASTER_PORT")
#: The variables of the rank, of the world size and of the job's name. The innermost is first.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", _MASTER),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("PMI_RANK", "PMI_SIZE", _MASTER),
)


class Seat(NamedTuple):
    """One rank of one job."""

    job: str
    rank: int
    world_size: int
    #: Under torchrun, the ranks that it has started on this host.
    local_ranks: range = range(0)


def seat_in(environ: Mapping[str, str]) -> Seat | None:
    for rank_name, size_name, job_names in _LAUNCHERS:
        rank, size = _number(environ, rank_name), _number(environ, size_name)
        if rank is not None and size is not None and rank < size:
            job = ":".join(filter(None, map(environ.get, job_names)))
            return Seat(job, rank, size, _started_by_torchrun(environ, rank))
    return None


def local_rank_in(environ: Mapping[str, str]) -> tuple[Seat, int] | None:
    """The seat by local rank, and the node's number. Lightning gives its children no more."""
    local, size = _number(environ, "LOCAL_RANK"), _number(environ, "WORLD_SIZE")
    if not local or not size or "RANK" in environ:
        return None
    job = ":".join(filter(None, map(environ.get, _MASTER)))
    return Seat(job, local, size), _number(environ, "NODE_RANK") or 0


def _started_by_torchrun(environ: Mapping[str, str], rank: int) -> range:
    local, count = _number(environ, "LOCAL_RANK"), _number(environ, "LOCAL_WORLD_SIZE")
    if local is None or count is None or "TORCHELASTIC_RESTART_COUNT" not in environ:
        return range(0)
    return range(rank - local, rank - local + count)


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
