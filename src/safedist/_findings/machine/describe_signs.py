"""The words for what is amiss on a host: in reports, in notices and in `safedist doctor`."""

from __future__ import annotations

from ..._base.durations import format_duration
from ..._base.text import plural
from ..._core.evidence import signs
from ..._core.evidence.signs import Sign

_XIDS = {
    13: "an exception in a kernel",
    31: "a bad memory access",
    43: "a kernel was stopped",
    48: "a double-bit memory error",
    62: "its controller has halted",
    63: "a row of its memory is to be replaced",
    64: "a row of its memory could not be replaced",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    109: "a switch of contexts has timed out",
    110: "a security fault",
    119: "its firmware does not answer",
    120: "an error of its firmware",
    136: "an NVLink could not be trained",
    137: "a forbidden access over NVLink",
    140: "a memory error that it cannot recover from",
    143: "it could not be initialised",
    **dict.fromkeys(signs.LINK_XIDS, "an NVLink error"),
    154: "its driver's call for a recovery has changed",
    158: "a fatal timeout",
}
#: By NVML's number for them. The others are kinds of reset.
_RECOVERIES = {2: "its host restarted", 5: "its NVLink domain recovered", 7: "its host restarted"}
_GROWERS = {
    signs.RANK_ITSELF: "rank {} grows",
    signs.LOADER_WORKERS: "rank {}'s loader workers grow",
    signs.CHILDREN: "rank {}'s child processes grow",
}
#: What to do about each resource that runs out.
RELIEF = {
    signs.MEMORY: "Look for what is kept from step to step, or ask for more memory.",
    signs.DISK: "Free some space, or keep fewer checkpoints.",
    signs.SHARED_MEMORY: "Look for batches that are kept, or give /dev/shm more room.",
    signs.FILES: "Look for files or loader batches that are never closed, or raise `ulimit -n`.",
}


def describe_sign(sign: Sign) -> str:
    """What the sign shows, as a clause that does not name the host."""
    if sign.kind in signs.RESOURCES:
        trend = f", and {_growth(sign)}" if sign.per_second else ""
        return describe_use(sign) + trend
    gpu = f"GPU {sign.subject}" + (f" [{sign.detail}]" if sign.detail else "")
    port, count = f"InfiniBand port {sign.subject}", sign.value
    meaning = f" ({_XIDS[count]})" if count in _XIDS else ""
    ago = f" {format_duration(sign.seconds_ago)} ago" if sign.seconds_ago else ""
    by_nccl = f"NCCL's own monitor gets no answer from rank {sign.subject} at {sign.detail}"
    return {
        signs.XID: f"{gpu} reported Xid {count}{meaning}{ago}",
        signs.ECC: f"{gpu} has had {plural(count, 'uncorrectable ECC error')}",
        signs.GPU_LOST: f"{gpu} no longer answers its driver",
        signs.NEEDS_RECOVERY: f"{gpu} needs {_RECOVERIES.get(count, 'a reset')}, says its driver",
        signs.FAILED_PATH: f"{sign.subject} is on the {sign.detail or 'disk of that host'}",
        signs.REMAP_FAILED: f"{gpu} has bad memory that it cannot replace",
        signs.GPU_THROTTLED: f"{gpu} is slowed down by heat or by its power supply",
        signs.CPU_THROTTLED: f"the CPU limit has held the job back {count}% of the time",
        signs.LINK_DOWN: f"{port} is down",
        signs.LINK_FLAPPED: f"{port} went down {plural(count, 'time')}",
        signs.LINK_ERRORS: f"{port} has counted {count} of {sign.detail}",
        signs.NCCL_SILENT: by_nccl,
        signs.NCCL_DEAD: by_nccl,
    }.get(sign.kind, sign.kind)


def describe_use(sign: Sign) -> str:
    what = {
        signs.MEMORY: f"the {sign.subject}'s memory",
        signs.DISK: f"the {sign.detail or f'disk of {sign.subject}'}",
        signs.SHARED_MEMORY: sign.subject,
        signs.FILES: f"rank {sign.subject}'s count of open files",
    }[sign.kind]
    return f"{what} is at {_amount(sign, sign.value)} of {_amount(sign, sign.limit)}"


def shortage(host: str, sign: Sign) -> str:
    """The summary of the notice that a resource is running out."""
    what = {
        signs.MEMORY: "memory",
        signs.DISK: f"disk space in {sign.subject}",
        signs.SHARED_MEMORY: f"space in {sign.subject}",
        signs.FILES: f"file descriptors in rank {sign.subject}",
    }[sign.kind]
    left = _roughly((sign.limit - sign.value) / sign.per_second)
    return f"{host} will run out of {what} in about {left}; {_growth(sign)}"


def _growth(sign: Sign) -> str:
    grower = sign.grower
    who = _GROWERS.get(grower.part, "rank {} grows").format(grower.rank) if grower else "use grows"
    per_minute = 60 * (grower or sign).per_second
    if sign.kind == signs.FILES and per_minute < 1:
        return f"{who} by {_amount(sign, 60 * per_minute)} an hour"
    return f"{who} by {_amount(sign, per_minute)} a minute"


def _amount(sign: Sign, amount: float) -> str:
    if sign.kind == signs.FILES:
        return f"{amount:.0f}"
    for unit, size in (("TB", 1 << 40), ("GB", 1 << 30)):
        if amount >= size:
            return f"{round(amount / size, 1):g} {unit}"
    return f"{round(amount / (1 << 20), 1 if amount < 10 << 20 else 0):g} MB"


def _roughly(seconds: float) -> str:
    for unit, size in (("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return plural(round(seconds / size), unit)
    return plural(max(round(seconds), 1), "second")
