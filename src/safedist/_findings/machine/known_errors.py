"""The errors of CUDA, ROCm, NCCL, InfiniBand and the operating system, and what each means.

Reports and `safedist explain` both read this table.
"""

from __future__ import annotations

from typing import NamedTuple

from ..causes import CODE, MACHINE, UNKNOWN

# The part of a host that an error is about.
GPU, NETWORK, DISK, HOST = "gpu", "network", "disk", "host"

DOCTOR = "Run `safedist doctor` under the same launcher."
MORE_SHM = (
    "Give the container more: `docker run --shm-size=1g`, or an emptyDir in memory at /dev/shm."
)
EITHER = (
    "A bug or a faulty machine can cause this error. If it comes back on other hosts, it is the "
    "script's."
)
_TELL_ADMINS = "No change to the script will help. Show the admins `nvidia-smi -q` and `dmesg`."


class KnownError(NamedTuple):
    """One row of the table."""

    #: Empty for a whole family of errors, of which it is only known that they can be either.
    name: str
    cause: str
    part: str
    #: Pieces of the message, in lower case. One of them must be in it.
    anchors: tuple[str, ...]


def _row(name: str, cause: str, part: str, *anchors: str) -> KnownError:
    return KnownError(name, cause, part, anchors)


#: The first row that matches counts, so the more exact ones come first.
KNOWN_ERRORS = (
    _row(
        "gpu-ecc",
        MACHINE,
        GPU,
        "uncorrectable ecc error",
        "hiperroreccnotcorrectable",
        ") reason :ecc",
    ),
    _row("gpu-link", MACHINE, GPU, "uncorrectable nvlink error"),
    _row("gpu-lost", MACHINE, GPU, "fallen off the bus", "gpu is lost", "gpu requires reset"),
    _row(
        "gpu-driver",
        MACHINE,
        GPU,
        "driver/library version mismatch",
        "system not yet initialized",
    ),
    _row("duplicate-gpu", CODE, GPU, "duplicate gpu detected", "ranks are using the same gpu"),
    _row("no-such-gpu", CODE, GPU, "invalid device ordinal"),
    _row(
        "gpu-memory",
        CODE,
        GPU,
        "cuda out of memory",
        "cuda error: out of memory",
        "hip out of memory",
        "hip error: out of memory",
    ),
    _row("kernel-failed", CODE, GPU, "device-side assert triggered"),
    _row(
        "kernel-failed",
        UNKNOWN,
        GPU,
        "an illegal memory access was",
        "an illegal instruction was",
        "unspecified launch failure",
        "error: misaligned address",
        "invalid access of peer gpu memory",
        "memory access fault by gpu",
    ),
    _row("gpu-hung", UNKNOWN, GPU, "reason :gpu hang", "launch timed out and was terminated"),
    _row("gpu-failed", UNKNOWN, GPU, "cuda error: unknown error", "cuda unknown error"),
    _row(
        "nccl-shared-memory",
        UNKNOWN,
        HOST,
        "shared memory segment",
        "posix_fallocate failed",
        "failed to extend /dev/shm",
    ),
    _row(
        "loader-shared-memory",
        UNKNOWN,
        HOST,
        "killed by signal: bus error",
        "insufficient shared memory",
        "unable to write to file </torch_",
        "unable to allocate shared memory",
    ),
    _row("loader-killed", UNKNOWN, HOST, "killed by signal: killed"),
    _row("too-many-files", CODE, HOST, "too many open files"),
    _row("infiniband-port", MACHINE, NETWORK, "async fatal event: local catastrophic error"),
    # A peer that has died causes these too.
    _row(
        "infiniband",
        UNKNOWN,
        NETWORK,
        "got completion from peer",
        "got completion with error",
        "ibv_reg_mr",
        "call to ibv_create_",
    ),
    _row("disk-full", MACHINE, DISK, "no space left on device"),
    _row(
        "disk-failed",
        MACHINE,
        DISK,
        "] input/output error",
        "input/output error (os error",
        "] transport endpoint is not connected: ",
        "cannot send after transport endpoint shutdown: ",
    ),
    # torch.save does not pass on why.
    _row(
        "write-failed",
        UNKNOWN,
        DISK,
        "pytorchstreamwriter failed writing",
        "] . unexpected pos ",
        "disk quota exceeded",
    ),
    _row(
        "",
        UNKNOWN,
        GPU,
        *("cuda error", "cuda failure", "cuda driver", "cuda gpus are"),
        *("hip error", "hip failure", "hip gpus are", "hsa_status_error", "miopenstatus"),
        *("cublas_status_", "cudnn_status_", "rocblas_status_"),
    ),
    _row(
        "",
        UNKNOWN,
        NETWORK,
        *("nccl error", "connectionerror", "connection refused", "connection reset"),
        *("timed out", "network is unreachable", "no route to host", "name resolution"),
    ),
    _row("", UNKNOWN, DISK, "stale file handle", "read-only file system"),
    _row("", UNKNOWN, HOST, "cannot allocate memory", "can't allocate memory", "memoryerror"),
)


def find_known_error(message: str) -> KnownError | None:
    lowered = message.lower()
    return next((row for row in KNOWN_ERRORS if any(a in lowered for a in row.anchors)), None)


class Meaning(NamedTuple):
    """The words for one known error."""

    summary: str
    advice: str


MEANINGS = {
    "gpu-ecc": Meaning("a GPU's memory has failed", _TELL_ADMINS),
    "gpu-link": Meaning("a link between GPUs has failed", _TELL_ADMINS),
    "gpu-lost": Meaning("a GPU no longer answers", _TELL_ADMINS),
    "gpu-driver": Meaning("the GPU driver is not ready, or was replaced", _TELL_ADMINS),
    "duplicate-gpu": Meaning(
        "two ranks use the same GPU",
        "Call torch.cuda.set_device(local_rank) first, and start at most one rank for each GPU.",
    ),
    "no-such-gpu": Meaning(
        "a rank asked for a GPU that it does not see",
        "There are more local ranks than GPUs, the global rank is used as the device, or "
        "--gpus-per-task=1 shows each task only device 0.",
    ),
    "gpu-memory": Meaning(
        "a GPU ran out of memory",
        "Use a smaller batch. If the script catches this on one rank and skips the step, the "
        "others hang.",
    ),
    "kernel-failed": Meaning(
        "a CUDA kernel failed, which NCCL often is only the first to notice",
        "Rerun with CUDA_LAUNCH_BLOCKING=1 for the line. An index or label out of range is common.",
    ),
    "gpu-hung": Meaning("a GPU hung, and its driver reset it", "Look at `dmesg` on that host."),
    "gpu-failed": Meaning(
        "a GPU or its driver failed without saying why",
        "Look for Xid in `dmesg` on that host, and see whether `nvidia-smi` works there.",
    ),
    "nccl-shared-memory": Meaning(
        "NCCL could not get shared memory: /dev/shm is too small or full", MORE_SHM
    ),
    "loader-shared-memory": Meaning(
        "a DataLoader worker could not get shared memory: /dev/shm is too small or full", MORE_SHM
    ),
    "loader-killed": Meaning(
        "a DataLoader worker was killed, usually for lack of host memory",
        "Use fewer workers, or ask for more memory.",
    ),
    "too-many-files": Meaning(
        "a process ran out of file descriptors", "Run `ulimit -n 65536` before the launcher."
    ),
    "infiniband-port": Meaning(
        "an InfiniBand port or adapter has failed", "Show the admins `ibstat` and `dmesg`."
    ),
    "infiniband": Meaning(
        "InfiniBand or RoCE failed",
        f"Unless a rank died first, try `ulimit -l unlimited`, then NCCL_IB_DISABLE=1. {DOCTOR}",
    ),
    "disk-full": Meaning("a disk is full", "Free some space on it, or write elsewhere."),
    "disk-failed": Meaning(
        "a disk or a file server has failed", "Show the admins the file's path and `dmesg`."
    ),
    "write-failed": Meaning(
        "a file could not be written", "Look at the free space and at your quota on that disk."
    ),
}
