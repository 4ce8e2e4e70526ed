"""What the trainer is doing at one moment."""

from __future__ import annotations

from typing import NamedTuple, Tuple

#: File, line and function.
Line = Tuple[str, int, str]


class Sample(NamedTuple):
    phase: str
    #: The script's innermost.
    line: Line | None = None
    #: Whether the rank waits for others: its host, or as far as is known its GPU.
    is_waiting: bool = False
    #: Beside a GPU: whether the host cannot be waiting for that.
    is_hosts_own: bool = False
    #: A forward pass that is no part of DDP's step, or a loader whose batches are not trained on.
    may_be_evaluation: bool = False
    #: Whether it waits for another process of the host, which may be a rank.
    is_on_process: bool = False
