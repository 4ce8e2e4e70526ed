"""What a host shows of its own health."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

XID, ECC, GPU_LOST, REMAP_FAILED = "xid", "ecc", "gpu-lost", "remap-failed"
#: The driver says that the GPU must be reset, or its host restarted.
NEEDS_RECOVERY = "needs-recovery"
GPU_THROTTLED, CPU_THROTTLED = "gpu-throttled", "cpu-throttled"
LINK_DOWN, LINK_FLAPPED, LINK_ERRORS = "link-down", "link-flapped", "link-errors"
MEMORY, DISK, SHARED_MEMORY, FILES = "memory", "disk", "shm", "files"
#: The path of a read or write that has failed.
FAILED_PATH = "failed-path"
#: What NCCL's own monitor says of a rank.
NCCL_SILENT, NCCL_DEAD = "nccl-silent", "nccl-dead"

#: The signs that make a rank slow.
SLOWING = (GPU_THROTTLED, CPU_THROTTLED)
#: Things that run out.
RESOURCES = (MEMORY, DISK, SHARED_MEMORY, FILES)
#: The Xids that NVIDIA's catalog answers with a reset or a repair, and 154, by which the driver
#: asks for one. 13, 31, 43, 94 and 137 can all come from a kernel that goes wrong.
HARDWARE_XIDS = (48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 154, 158)
#: The Xids of Blackwell's NVLink. NVML does not say whether one was fatal.
LINK_XIDS = range(144, 151)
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
    #: The GPU's UUID, the counter's name, the rank's address or a mount that may be shared.
    detail: str = ""
    #: How much of a resource there is, and how fast it is being used up.
    limit: int = 0
    per_second: float = 0.0
    grower: Optional[Grower] = None
    #: For a link's counter or a GPU's fault: the time since it was last seen to happen.
    seconds_ago: float = 0.0
    #: For a GPU's fault: that moment, on its host's monotonic clock. 0 for a lasting state.
    at: float = 0.0

    @property
    def is_about_gpu(self) -> bool:
        return self.kind in (XID, ECC, GPU_LOST, NEEDS_RECOVERY, REMAP_FAILED, GPU_THROTTLED)

    @property
    def is_gpu_fault(self) -> bool:
        """Whether a GPU has failed. A failed remap does not count: it may predate the job."""
        is_hardware = self.kind == XID and self.value in HARDWARE_XIDS
        return is_hardware or self.kind in (ECC, GPU_LOST, NEEDS_RECOVERY)

    @property
    def is_gpu_link_error(self) -> bool:
        return self.kind == XID and self.value in LINK_XIDS

    @property
    def is_full(self) -> bool:
        return self.kind == DISK and self.limit > 0 and self.limit - self.value < _FULL

    @property
    def is_disk_fault(self) -> bool:
        """Whether a disk is full or has failed. It is the host's own unless `detail` names it."""
        return self.is_full or self.kind == FAILED_PATH

    def is_about(self, gpu: str, uuid: str = "") -> bool:
        """Whether it is about that GPU. `gpu` is its number or the start of its UUID.

        Numbers decide only without UUIDs, since each container numbers the GPUs anew.
        """
        if uuid and self.detail:
            return uuid == self.detail
        return gpu == self.subject or (gpu.startswith("GPU-") and self.detail.startswith(gpu))
