"""Where a rank's time goes, as far as samples of its stack show."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from ..._base.frames import Frame

DATA, FORWARD, BACKWARD, OPTIMIZER = "data", "forward", "backward", "optimizer"
GC, OTHER = "gc", "other"
#: A checkpoint, an evaluation, compilation or warm-up. It is held against nobody.
PAUSE = "pause"
#: The host is blocked by other ranks.
WAITING = "waiting"
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, GC, OTHER, PAUSE, WAITING)

# What a rank knows of its waits.
ON_HOST = "host"  # they block the host
GPU_TIMED = "timed"  # when a collective runs on its GPU
GPU_COUNTED = "counted"  # when one has been issued, and has yet to be seen complete
GPU_UNSEEN = "unseen"  # nothing

#: A window has this many slices, and a span of any length this many blocks.
BLOCKS = 6


@dataclass
class StepTime:
    """A rank's average step of late, in seconds, and the same by phase."""

    seconds: float
    split: Dict[str, float]
    #: False in a job with no backward pass, where each call counts as a step.
    is_training: bool = True


@dataclass
class Share:
    """A part of a span's time."""

    value: float
    #: The square of its standard error, from how much it differs between steps.
    variance: float
    #: The same part of each block. None for one in which no step has ended.
    blocks: List[Optional[float]]


@dataclass
class Span:
    """A rank's latest steps."""

    seconds: float
    steps: int
    waiting: float
    #: The time that is neither waiting nor a pause.
    own: Share
    #: Beside a GPU: what the host surely did itself, whether or not the GPU was busy meanwhile.
    host: Optional[Share] = None
    #: The share of the time in which it waits for another process of its host.
    on_process: float = 0.0

    @property
    def paused(self) -> float:
        return 1 - self.own.value - self.waiting if self.steps else 0.0


@dataclass
class Spent:
    """The share of the time that the host spends in one phase, at one line or at any."""

    phase: str
    frame: Optional[Frame]
    total: float
    #: The parts of `total` that count towards `Span.own` and `Span.host`.
    own: float
    host: float


@dataclass
class RankPace:
    """What one rank posts, to be compared with the others."""

    rank: int
    host: str
    #: How many slices of time have passed on this rank.
    slices: int
    #: What it knows of its waits, such as `ON_HOST`.
    sight: str
    is_training: bool
    #: Spans of growing length, which all end now.
    spans: List[Span]
    phases: List[Spent]
    lines: List[Spent]
    #: The groups on which it makes collectives, and the ranks that it sends to or receives from.
    groups: List[str] = field(default_factory=list)
    peers: List[int] = field(default_factory=list)
