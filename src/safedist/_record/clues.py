"""Clues to why a job has failed: where the loader's workers are, and DDP's unused parameters."""

from __future__ import annotations

import threading
import time
from typing import Any

from .._base.frames import name_place
from .._base.log import log
from .._core.snapshot import LOADING, Evidence, Snapshot
from .._system.proc import procfs
from .._system.python import dumps, stacks
from .._system.torch import ddp
from .._system.torch_text import frames as torch_frames
from .._system.torch_text.errors import UNFINISHED_DDP_STEP
from .calls.steps import Steps
from .signals.handlers import Signals

#: Seconds allowed for the stacks of all loader workers. The judge does not wait much longer.
_WORKERS_PATIENCE = 0.5


def find_clues(snapshot: Snapshot, steps: Steps, signals: Signals, trainer: int) -> dict[str, Any]:
    clues: dict[str, Any] = {}
    with log.guard("look for the cause"):
        if snapshot.activity == LOADING:
            workers = torch_frames.loader_workers(stacks.frame_of(trainer))
            clues.update(_clues_on_workers(workers, signals))
        wrapper, error = steps.wrapper, snapshot.error
        if wrapper is not None and error and UNFINISHED_DDP_STEP in error.headline:
            clues["unused_parameters"] = ddp.unused_parameters(wrapper, error.headline)
        elif (
            wrapper is not None
            and steps.thread == threading.main_thread().ident
            and _waits_after_backward(snapshot)
        ):
            clues["unused_parameters"] = ddp.unused_parameters(wrapper)
    return clues


def _clues_on_workers(pids: list[int], signals: Signals) -> dict[str, Any]:
    """Where each of the loader's workers is. Those in the script's code come first."""
    deadline, fetching, others = time.monotonic() + _WORKERS_PATIENCE, [], []
    for pid in pids:
        state = procfs.state(pid)
        dump = signals.stack_of_worker(pid) if time.monotonic() < deadline else ""
        dumped = stacks.parse_dump(f"Thread 0x0\n{dump}")[0]
        stack = torch_frames.fetching_part(dumped) or (dumped if dumps.may_be_cut(dumped) else ())
        if own := stacks.own_frames(stack):
            fetching.append(f"pid {pid} asleep at {name_place(own[0])} in {own[0].function}")
        else:
            others.append(f"pid {pid} {'idle' if stack else state}")
    return {"loader_workers": fetching + others, "loader_line": bool(fetching)}


def _waits_after_backward(snapshot: Snapshot) -> bool:
    """Whether the rank waits in a collective outside DDP's step.

    Only then may DDP be asked: it holds a lock in backward, and has not seen every gradient until
    that is over.
    """
    waits = any(
        w.number and w.evidence in (Evidence.BLOCKED, Evidence.BROKEN) for w in snapshot.waits
    )
    return waits and not torch_frames.is_in_ddp_step(snapshot.main_stack)
