"""What a report needs to know of how a rank has trained."""

from __future__ import annotations

from dataclasses import dataclass
from typing import List, Optional

from ..._base.frames import Frame


@dataclass(frozen=True)
class BadLoss:
    """The latest unbroken run of steps in which a rank's loss was NaN or infinite."""

    first_step: int
    last_step: int
    #: The line of the first such backward pass.
    line: Optional[Frame]


@dataclass(frozen=True)
class Saved:
    """The latest file that a rank has begun to save."""

    path: str
    step: int
    #: By the wall clock, since it is read on other hosts and in later attempts.
    time: float
    is_finished: bool = False
    #: Whether the script has loaded something, so that its own count of steps may be higher.
    is_after_load: bool = False


@dataclass(frozen=True)
class GpuUse:
    """How much a rank has asked of its GPU."""

    #: The most bytes that its tensors were seen to take.
    peak: int
    #: The shape of its latest input to a DDP model, and of the largest. Empty if there was none.
    latest_input: List[int]
    largest_input: List[int]


@dataclass(frozen=True)
class LightningLoop:
    """Where Lightning's Trainer is."""

    #: None if it cannot be read.
    should_stop: Optional[bool]
    epoch: int
    #: The training batches that it has begun in that epoch, and whether the loader has no more.
    batches: int
    is_last_batch: bool
