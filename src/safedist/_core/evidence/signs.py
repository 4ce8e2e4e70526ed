"""What a host shows of its own health."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

XID, ECC, GPU_LOST, REMAP_FAILED = "xid", "ecc", "gpu-lost", "remap-failed"
GPU_THROTTLED, CPU_THROTTLED = "gpu-throttled", "cpu-throttled"
LINK_DOWN, LINK_FLAPPED, LINK_ERRORS = "link-down", "link-flapped", "link-errors"
MEMORY, DISK, SHARED_MEMORY, FILES = "memory", "disk", "shm", "files"
#: What NCCL's own monitor says of a rank.
NCCL_SILENT, NCCL_DEAD = "nccl-silent", "nccl-dead"

#: The signs that make a rank slow.
SLOWING = (GPU_THROTTLED, CPU_THROTTLED)
#: Things that run out.
RESOURCES = (MEMORY, DISK, SHARED_MEMORY, FILES)
#: The Xids that no program can cause. 13, 31 and 43 come with any kernel that goes wrong.
HARDWARE_XIDS = (48, 64, 74, 79, 94, 95, 119, 120)
#: A disk with fewer bytes left is full.
_FULL = 16 << 20

# Who uses more and more memory.
RANK_ITSELF, LOADER_WORKERS, CHILDREN = "rank", "loader", "children"


@dataclass
class Grower:
    """The part of a job that accounts for most of a growth."""

    rank: int
    part: str
    per_second: float


@dataclass
class Sign:
    """One thing that is amiss on a host."""

    kind: str
    #: The GPU's number, the port, the folder or the rank that it is about.
    subject: str = ""
    #: The Xid, a count of errors, a percentage, or how much is in use.
    value: int = 0
    #: The GPU's UUID, the counter's name or the rank's address.
    detail: str = ""
    #: How much of a resource there is, and how fast it is being used up.
    limit: int = 0
    per_second: float = 0.0
    grower: Optional[Grower] = None
    #: For a link's counter: the time since it last rose.
    seconds_ago: float = 0.0

    @property
    def is_about_gpu(self) -> bool:
        return self.kind in (XID, ECC, GPU_LOST, REMAP_FAILED, GPU_THROTTLED)

    @property
    def is_gpu_fault(self) -> bool:
        """Whether a GPU has failed. A failed remap does not count: it may predate the job."""
        is_hardware = self.kind == XID and self.value in HARDWARE_XIDS
        return is_hardware or self.kind in (ECC, GPU_LOST)

    @property
    def is_full(self) -> bool:
        return self.kind == DISK and self.limit > 0 and self.limit - self.value < _FULL

    def is_about(self, gpu: str) -> bool:
        """Whether it is about `gpu`, which is a number or the start of a UUID."""
        return gpu == self.subject or (gpu.startswith("GPU-") and self.detail.startswith(gpu))
