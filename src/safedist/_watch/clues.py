"""What a rank of a failed job can find out about why, for the advice."""

from __future__ import annotations

import sys
import threading
from typing import Any

from .._diagnose.snapshot import BLOCKED, BROKEN, LOADING, Snapshot
from .._log import log
from .._torch import ddp, threads
from . import processes
from .steps import Steps

_UNFINISHED_STEP = "Expected to have finished reduction"


def find_clues(snapshot: Snapshot, steps: Steps) -> dict[str, Any]:
    clues: dict[str, Any] = {}
    main = threading.main_thread().ident or 0
    with log.guard("look for the cause"):
        if snapshot.activity == LOADING:
            workers = threads.loader_workers(sys._current_frames().get(main))
            clues["loader_workers"] = [f"pid {pid} {processes.state(pid)}" for pid in workers]
        wrapper, error = steps.wrapper, snapshot.error
        if wrapper is not None and error and _UNFINISHED_STEP in error.headline:
            clues["unused_parameters"] = ddp.unused_parameters(wrapper, error.headline)
        elif wrapper is not None and steps.thread == main and _is_past_backward(snapshot):
            clues["unused_parameters"] = ddp.unused_parameters(wrapper)
    return clues


def _is_past_backward(snapshot: Snapshot) -> bool:
    """DDP holds a lock in backward, and has not seen every gradient until that is over."""
    main = next((s for name, s in snapshot.threads.items() if name.startswith("MainThread")), [])
    in_torch_step = any("/autograd/" in f.file or "/nn/parallel/" in f.file for f in main)
    waits = any(w.number and w.evidence in (BLOCKED, BROKEN) for w in snapshot.waits)
    return waits and not in_torch_step
