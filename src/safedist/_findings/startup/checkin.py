"""What a rank says of itself at the roll call, and the problems that checks find in that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from ..._base.ranks import name_ranks, unpack_ranks

#: The checks, in the order of doctor's table.
CHECKS = (
    *("shm", "interface", "address", "gpus", "files", "variables", "settings"),
    *("memory", "disk", "cpu", "infiniband"),
)

_MIB = 1 << 20
#: NCCL takes a few segments of 6 to 10 MB for each GPU: Docker's 64 MB is enough for 2, not for 3.
_SHM_PER_GPU = 30 * _MIB
_SHM_WHEN_FULL = 8 * _MIB


@dataclass
class Problem:
    """Something that a check has found, why it matters, and how to fix it."""

    #: One of `CHECKS`.
    check: str
    #: Whether the job cannot work. Otherwise it is only a suspect.
    certain: bool
    found: str
    why: str
    fix: str
    #: The ranks that have it, packed, and the host of the first.
    ranks: str = ""
    host: str = ""
    #: Whether all of those ranks are on that host.
    is_of_host: bool = False

    @property
    def headline(self) -> str:
        ranks = unpack_ranks(self.ranks)
        host = f" ({self.host})" if len(ranks) == 1 or self.is_of_host else ""
        names_them = self.check == "settings" or not ranks
        return self.found if names_them else f"on {name_ranks(ranks)}{host}, {self.found}"

    def __str__(self) -> str:
        return f"{self.headline}. {self.why} {self.fix}"


@dataclass
class Setup:
    """A rank's settings and resources, which are compared across the job."""

    backends: List[str] = field(default_factory=list)
    timeout: float = 0.0
    debug: str = "OFF"
    #: Whether that debug level adds collectives on this torch.
    debug_adds_collectives: bool = False
    versions: Dict[str, str] = field(default_factory=dict)
    #: The GPUs that it sees, as CUDA_VISIBLE_DEVICES names them; empty unless it uses NCCL.
    gpus: List[str] = field(default_factory=list)
    #: The index in `gpus` that the script has chosen, and whether it did so through device_id=.
    chosen_gpu: Optional[int] = None
    gpu_is_fixed: bool = False
    #: Whether the user has told NCCL to allow several ranks on one GPU.
    may_share_gpu: bool = False
    #: Ranks of one host with the same view mean the same GPU by a name.
    gpu_view: str = ""
    #: Bytes in /dev/shm, free and in all; None where it is unknown or NCCL is kept from it.
    shm: Optional[List[int]] = None
    #: A name that ranks share if they can reach each other over loopback.
    network: str = ""
    #: Set if it would give the other ranks a loopback address: a problem only across hosts.
    loopback: Optional[Problem] = None
    problems: List[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class CheckIn:
    """What a process says of itself at the roll call."""

    rank: int
    world_size: int
    host: str
    pid: int
    #: The line that called init, as "train.py:12 in main    safedist.init()".
    line: str = ""
    local_rank: Optional[int] = None
    #: The rank that the launcher gave it, and the variable that said so.
    launcher_rank: Optional[int] = None
    rank_variable: str = "RANK"
    #: torchrun's node number and restart count, where torchrun started it.
    agent: Optional[int] = None
    restarts: int = 0
    #: CUDA_VISIBLE_DEVICES, if the process would use the first of them unless it is moved.
    on_first_gpu_of: Optional[str] = None
    setup: Optional[Setup] = field(default=None, compare=False)


def pick_gpu(local_rank: int, gpus: int, current: int | None, crowded: bool) -> int:
    """This rank's GPU. `current` is None while the script has not touched CUDA.

    Device 0 is also what a script has that merely touched CUDA. It counts as chosen unless it is
    `crowded`: several ranks would share it, which NCCL refuses.
    """
    if current is not None and (current != 0 or not crowded):
        return current
    return local_rank % gpus


def short_of_shared_memory(shm: list[int] | None, gpus: int, least: int = 0) -> Problem | None:
    """A problem if /dev/shm is too small for the `gpus` of this host that NCCL connects."""
    needed = max(_SHM_PER_GPU * gpus * (gpus > 1), _SHM_WHEN_FULL, least)
    if shm is None or shm[0] >= needed:
        return None
    free, size = (value // _MIB for value in shm)
    users = f"NCCL on {gpus} GPUs and DataLoader workers" if gpus > 1 else "DataLoader workers"
    fix = (
        "Give the container more: `docker run --shm-size=1g`, or in Kubernetes an emptyDir with "
        "medium Memory at /dev/shm."
    )
    return Problem(
        "shm",
        False,
        f"/dev/shm has {free} MB free of {size} MB",
        f"{users} pass data through it, and fail with a system or bus error when it is full.",
        fix if shm[1] < max(needed, 1024 * _MIB) else "Remove what dead jobs have left in it.",
    )
