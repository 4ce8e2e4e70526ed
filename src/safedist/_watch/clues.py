"""What a rank of a failed job can find out about why, for the advice."""

from __future__ import annotations

import ast
import linecache
import os
import sys
import threading
from typing import Any

from .._diagnose.snapshot import BLOCKED, BROKEN, DDP_STEP, LOADING, Frame, Snapshot
from .._log import log
from .._settings import STARTED_IN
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
        if steps.number and snapshot.threads:
            clues["in_step_loop"] = _is_in_step_loop(snapshot)
        wrapper, error = steps.wrapper, snapshot.error
        if wrapper is not None and error and _UNFINISHED_STEP in error.headline:
            clues["unused_parameters"] = ddp.unused_parameters(wrapper, error.headline)
        elif wrapper is not None and steps.thread == main and _is_past_backward(snapshot):
            clues["unused_parameters"] = ddp.unused_parameters(wrapper)
    return clues


def _main_stack(snapshot: Snapshot) -> list[Frame]:
    return next((s for name, s in snapshot.threads.items() if name.startswith("MainThread")), [])


def _is_in_step_loop(snapshot: Snapshot) -> bool:
    """Whether the script is inside the innermost loop around its latest DDP forward."""
    site = next((c.site for c in reversed(snapshot.calls) if c.op == DDP_STEP), None)
    if site is None:
        return False
    try:
        tree = ast.parse("".join(linecache.getlines(os.path.join(STARTED_IN, site.file))))
    except (SyntaxError, ValueError):
        return False  # the file has been edited since
    loops = (node for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While)))
    spans = [range(loop.lineno, (loop.body[-1].end_lineno or 0) + 1) for loop in loops]
    body = min((span for span in spans if site.line in span), key=len, default=range(0))
    return any(frame.file == site.file and frame.line in body for frame in _main_stack(snapshot))


def _is_past_backward(snapshot: Snapshot) -> bool:
    """DDP holds a lock in backward, and has not seen every gradient until that is over."""
    main = _main_stack(snapshot)
    in_torch_step = any("/autograd/" in f.file or "/nn/parallel/" in f.file for f in main)
    waits = any(w.number and w.evidence in (BLOCKED, BROKEN) for w in snapshot.waits)
    return waits and not in_torch_step
