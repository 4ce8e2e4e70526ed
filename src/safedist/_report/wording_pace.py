"""The words for a job that is slower than it could be."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from .._diagnose.cause import slowing_signs
from .._diagnose.excess import Excess
from .._diagnose.slowdown import Slowdown
from .._diagnose.stragglers import GPU, HOST, HOST_OR_GPU, Stragglers
from .._durations import format_duration
from .._frames import frame_line, name_place
from .._ranks import name_ranks, pack_ranks, unpack_ranks
from .._state import pace
from .._state.announcement import Announcement
from .._state.snapshot import Snapshot
from .text import paragraph
from .wording_signs import describe_sign

PHASE_NAMES = {
    pace.DATA: "data",
    pace.FORWARD: "forward",
    pace.BACKWARD: "backward",
    pace.OPTIMIZER: "optimizer",
    pace.GC: "garbage collection",
    pace.OTHER: "other",
    pace.PAUSE: "pauses",
    pace.WAITING: "waiting",
}
_WHERE = {
    pace.DATA: "in {its} DataLoader",
    pace.FORWARD: "in {its} forward pass",
    pace.BACKWARD: "in {its} backward pass",
    pace.OPTIMIZER: "in {its} optimizer",
    pace.GC: "in garbage collection",
    pace.OTHER: "in other code of {its} loop",
    pace.WAITING: "in waits for collectives",
}
_MOST_HOSTS = _MOST_SIGNS = 3
_TO_TELL = (
    "With TORCH_NCCL_ENABLE_TIMING=1, torch's classic NCCL backend records when a GPU comes to "
    "each collective, and a slow GPU is named."
)
BLIND_TO_GPUS = f"A slow GPU cannot be told from the ones that wait for it. {_TO_TELL}"


def stragglers(found: Stragglers, topic: str) -> Announcement:
    lines = [straggler_summary(found)]
    for alike, excess in found.apart:
        where = _where(excess, "its" if len(alike) == 1 else "their")
        lines += [f"  {name_ranks(alike)}, {where}", *_lines_of(excess)]
    if not found.apart and found.part != GPU:
        lines += _lines_of(found.excess)
    lines += paragraph("Also", _on_gpus(found))
    ranks = pack_ranks(rank.rank for rank in found.ranks)
    return Announcement(topic, "straggler", "\n".join(lines), straggler_fields(found), ranks)


def straggler_fields(found: Stragglers) -> dict[str, object]:
    is_gpu = found.part == GPU
    return {
        "ranks": [rank.rank for rank in found.ranks],
        "hosts": list(found.hosts),
        "cost": round(found.cost, 2),
        "is_upper_bound": found.is_upper_bound,
        "part": found.part,
        "phase": "" if is_gpu else found.excess.phase,
        "lines": [] if is_gpu else [name_place(frame) for frame in found.excess.lines],
    }


def straggler_summary(found: Stragglers) -> str:
    is_one = len(found.ranks) == 1
    its, share = "its" if is_one else "their", f"{found.cost:.0%} of its time"
    verb = "costs" if is_one else "cost"
    loss = f"may cost the job up to {share}" if found.is_upper_bound else f"{verb} the job {share}"
    if found.part == GPU:
        where = "on its GPU" if is_one else "on their GPUs"
    else:
        where = "in different phases" if found.apart else _where(found.excess, its)
    return f"{name_ranks([rank.rank for rank in found.ranks])} ({_hosts(found)}) {loss}, {where}"


def slowdown(found: Slowdown, rank: int, world_size: int, sight: str) -> Announcement:
    what = "a step takes" if found.is_training else "from one collective to the next it takes"
    lines = [
        f"the job has become {found.now / found.before:.1f} times as slow: {what} "
        f"{short_time(found.now)}, and took {short_time(found.before)}",
        f"  rank {rank} spends the extra time {_where(found.excess, 'its')}",
        *_lines_of(found.excess),
    ]
    if sight != pace.ON_HOST and found.excess.of_host < found.loss / 2:
        blind = "" if sight == pace.GPU_TIMED else BLIND_TO_GPUS
        lines += paragraph("Also", f"Its host may only be waiting for the GPU there. {blind}")
    fields = {"before": round(found.before, 6), "now": round(found.now, 6)}
    return Announcement("slowdown", "slowdown", "\n".join(lines), fields, f"0-{world_size - 1}")


def with_machines(said: Announcement, ranks: Mapping[int, Snapshot]) -> Announcement:
    signs = slowing_signs(unpack_ranks(said.slow_ranks), ranks)[:_MOST_SIGNS]
    clauses = " ".join(f"On {host}, {describe_sign(sign)}." for host, sign in signs)
    return replace(said, text="\n".join([said.text, *paragraph("Machine", clauses)]))


def short_time(seconds: float) -> str:
    if seconds >= 10:
        return format_duration(seconds)
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"


def _lines_of(excess: Excess) -> list[str]:
    return [f"      {frame_line(frame)}" for frame in excess.lines]


def _where(excess: Excess, its: str) -> str:
    return _WHERE.get(excess.phase, "all through the step").format(its=its)


def _hosts(found: Stragglers) -> str:
    hosts = sorted({rank.host for rank in found.ranks})
    names = [f"all of {host}" if host in found.hosts else host for host in hosts[:_MOST_HOSTS]]
    more = len(hosts) - len(names)
    return ", ".join(names) + (f" and {more} more" if more else "")


def _on_gpus(found: Stragglers) -> str:
    if found.is_upper_bound:
        return (
            "The host is slow. torch does not say soon enough when a GPU has finished, so some or "
            "all of that time may be hidden behind the GPU's work."
        )
    if found.part == HOST and found.ranks[0].sight != pace.ON_HOST:
        return "The host is slow, and not the GPU."
    if found.part == GPU:
        return "The hosts keep the same pace: the GPU is slow, or has more work than the others."
    if found.part == HOST_OR_GPU:
        return "It cannot be told whether the host is slow there, or waits for a slow GPU."
    return ""
