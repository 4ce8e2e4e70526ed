"""GPUs that never begin a call which their hosts have issued."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

from ..._core.snapshot import Wait
from .. import kinds
from ..finding import Fault, Finding, Words, have_waited, more_time
from .hang import Hang, live_among


@dataclass(frozen=True)
class StuckGpu(Fault):
    """The first of the late ranks has issued `call`, and its GPU has not begun it."""

    kind = kinds.RANK_STUCK
    waits: Mapping[int, Wait]
    call: Wait

    @classmethod
    def find(cls, hang: Hang) -> Finding | None:
        live = live_among(hang.late)
        call = hang.graph.wait_of(live[0].rank) if live else None
        return cls(live, hang.waits, call) if call and call.has_begun is False else None

    def words(self) -> Words:
        culprits, first = self.culprits, self.ranks[0]
        gpu = first.clues.gpu or "its GPU"
        summary = (
            f"the GPU of rank {first.rank} never began {self.call.op}, "
            f"and {have_waited(self.waits, culprits)}"
        )
        advice = (
            f"Rank {first.rank} has issued the call, but {gpu} on {first.host} is still in earlier "
            "work: a kernel that hangs or is very slow, or a faulty GPU. Look at `nvidia-smi` and "
            "`dmesg` there. CUDA_LAUNCH_BLOCKING=1 shows the line that launched the kernel."
        )
        return Words(summary, advice)


@dataclass(frozen=True)
class NoGpuHasBegun(Finding):
    """Every member has issued the call, and all GPUs are still in earlier work."""

    waits: Mapping[int, Wait]

    @classmethod
    def find(cls, hang: Hang) -> Finding | None:
        are_busy = all(wait.has_begun is False for wait in hang.waits.values())
        return cls(hang.waits) if are_busy else None

    def words(self) -> Words:
        waits = self.waits
        op = next(iter(waits.values())).op
        summary = f"every member issued {op} and no GPU has begun it: {have_waited(waits, ())}"
        advice = (
            "The GPUs are still in earlier work, so the network is not at fault. "
            f"CUDA_LAUNCH_BLOCKING=1 shows the line that launched it. If it is only slow, "
            f"{more_time(waits)}"
        )
        return Words(summary, advice)
