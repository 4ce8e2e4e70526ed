"""Errors of GPUs, disks and the host. Most come from the table that live reports use too."""

from __future__ import annotations

from typing import Any, Mapping

from ...._findings.causes import CODE
from ...._findings.machine.known_errors import EITHER, KNOWN_ERRORS, known_error
from ..rule import CAUSE, CERTAIN, MORE_MEMORY, POSSIBLE, Rule

_HARDWARE = (
    f"Run the job without that host, whose hardware is faulty. {known_error('gpu-ecc').advice}"
)
#: What a log needs beside that table.
_IN_LOGS: dict[str, dict[str, Any]] = {
    "duplicate-gpu": {"confidence": CERTAIN},
    "nccl-shared-memory": {
        "pattern": r"Error while \w+ (?:to )?shared memory segment|posix_fallocate failed"
        r"|failed to extend"
    },
    # NCCL's and torch's messages on shared memory end in the same words.
    "disk-full": {
        "pattern": r"(?P<shm>(?:/dev/shm/nccl|posix_fallocate|</torch_|shared memory).{0,150}?)?"
        r"No space left on device",
        "holds": lambda fields: "shm" not in fields,
    },
    "infiniband": {"confidence": POSSIBLE, "pattern": r"Got completion|ibv_\w+ failed"},
    "no-such-gpu": {"confidence": CERTAIN},
    "gpu-memory": {"confidence": CERTAIN},
    "too-many-files": {"confidence": CERTAIN},
    "gpu-ecc": {"confidence": CERTAIN, "advice": _HARDWARE},
    "gpu-link": {"confidence": CERTAIN, "advice": _HARDWARE},
    "gpu-lost": {"advice": _HARDWARE},
    **{
        name: {"advice": f"{known_error(name).advice} {EITHER}"}
        for name in ("peer-access", "gpu-hung", "gpu-failed")
    },
}

_UNITS = {"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30}
_SIZE = r"\d{1,9}\.\d+ [KMG]iB"


def _is_mostly_taken_by_others(fields: Mapping[str, str]) -> bool:
    sizes = {name: text.lower().split() for name, text in fields.items()}
    amounts = {name: float(number) * _UNITS[unit] for name, (number, unit) in sizes.items()}
    total = amounts.pop("total")
    return sum(amounts.values()) < total / 2


RULES = (
    Rule(
        "gpu-shared",
        CAUSE,
        known_error("gpu-memory").anchors,
        "a GPU of {total} ran out of memory while this rank's torch held only {held}",
        "Something else holds most of it. Look at `nvidia-smi` for other processes, and check that "
        "each rank has a GPU of its own and loads no checkpoint onto GPU 0.",
        rf"(?:CUDA|HIP) out of memory\. Tried to allocate (?P<wanted>{_SIZE})(?: \(GPU \d+; "
        rf"(?P<total>{_SIZE}) total capacity; .{{0,40}}?; (?P<free>{_SIZE}) free; "
        rf"(?P<held>{_SIZE}) reserved|\. GPU \d+ has a total capaci?ty of (?P<total_>{_SIZE}) of "
        rf"which (?P<free_>{_SIZE}) is free.{{0,700}}? (?P<held_>{_SIZE}) is allocated by PyTorch, "
        rf"and (?P<cached>{_SIZE}) is reserved)",
        holds=_is_mostly_taken_by_others,
    ),
    Rule(
        "gpu-occupied",
        CAUSE,
        ("cuda error: out of memory", "hip error: out of memory"),
        "a GPU was already full at a call that needs next to no memory",
        "Look at `nvidia-smi` for another process on it, and check that each rank has a GPU of its "
        "own. Late in a job, torch's cache may hold the memory: try torch.cuda.empty_cache().",
        r"in (?:barrier|set_device|init_process_group|_lazy_init|mem_get_info) "
        r"(?:(?!File ).){0,300}?error: out of memory",
    ),
    Rule(
        "kernel-assertion",
        CAUSE,
        ("] assertion `",),
        "a CUDA kernel failed its check `{check}`, which usually means an index out of range",
        "Check the indices and labels against the sizes of the model. CUDA_LAUNCH_BLOCKING=1 shows "
        "the line. CUDA and cuBLAS errors after this one follow from it.",
        r"thread: \[[\d,]+\] Assertion `(?P<check>[^`]{1,200})` failed",
        cause=CODE,
    ),
    *(
        Rule(
            known.name,
            CAUSE,
            known.anchors,
            **{"summary": known.summary, "advice": known.advice, **_IN_LOGS.get(known.name, {})},
            cause=known.cause,
        )
        for known in KNOWN_ERRORS
        if known.name
    ),
    Rule(
        "out-of-memory",
        CAUSE,
        ("oom-kill event", "oom_kill event", "out of memory: killed process"),
        "the host ran out of memory, and the kernel killed a process",
        MORE_MEMORY,
        confidence=CERTAIN,
    ),
)
