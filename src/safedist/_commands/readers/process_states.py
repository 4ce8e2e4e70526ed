"""Snapshots of ranks that run without safedist, from a few looks at stacks and system calls."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from dataclasses import dataclass
from time import monotonic

from ..._base.ranks import pack_ranks
from ..._core.evidence.obstacle import CHILD, FILE_LOCK, SOCKET, Obstacle
from ..._core.snapshot import (
    ASLEEP,
    IN_NATIVE_CALL,
    MAY_WAIT_FOR_GPU,
    MOVING,
    STOPPED,
    WORLD,
    Evidence,
    Phase,
    Position,
    Presence,
    Snapshot,
    Wait,
)
from ..._findings.obstacles import probe_kernel
from ..._system.proc import procfs
from ..._system.proc.syscalls import Syscall, syscall_of, wakeups
from ..._system.python import stacks
from ..._system.torch_text import frames as torch_frames
from . import py_spy
from .foreign_stacks import trail_of, with_code
from .processes import LocalJob

_LOOKS, _PAUSE = 5, 0.5
_LOCK_SEARCH = 1.0
_STANDARD_WAITS = ("/threading.py", "/subprocess.py", "/selectors.py")


@dataclass
class _Sample:
    """A rank at one moment."""

    threads: list[py_spy.Thread]
    trainer: py_spy.Thread
    call: Syscall | None
    wakeups: int
    at: float


def look_at(job: LocalJob) -> tuple[list[Snapshot], list[str]]:
    """The ranks of this host, and why any of them could not be read."""
    looks: dict[int, list[_Sample]] = {rank: [] for rank in job.pids}
    errors = {}
    for number in range(_LOOKS):
        time.sleep(_PAUSE if number else 0)
        for rank, pid in job.pids.items():
            try:
                looks[rank].append(_sample(pid))
            except py_spy.UnreadableError as error:
                errors[rank] = f"Rank {rank} (pid {pid}) cannot be read: {error}"
    host = os.environ.get("SAFEDIST_HOST") or socket.gethostname()
    states = [Snapshot(rank, host, phase=Phase.EXITED) for rank in job.ended]
    for rank, pid in job.pids.items():
        states.append(Snapshot(rank, host, pid, presence=Presence.UNSEEN))
        if len(looks[rank]) > 1:
            states[-1] = _snapshot(Snapshot(rank, host, pid), looks[rank], job.world_size)
            errors.pop(rank, None)
    return sorted(states, key=lambda state: state.rank), list(errors.values())


def _sample(pid: int) -> _Sample:
    threads = [thread for thread in py_spy.threads_of(pid) if thread.stack]
    if not threads:
        raise py_spy.UnreadableError("it runs no Python code")
    trainer = _trainer_among(threads)
    task = trainer.task
    return _Sample(threads, trainer, syscall_of(pid, task), wakeups(pid, task), monotonic())


def _trainer_among(threads: list[py_spy.Thread]) -> py_spy.Thread:
    """The main thread, unless it only waits for another."""
    main = next((thread for thread in threads if thread.name == "MainThread"), threads[-1])
    inner = main.stack[-1].file
    own = [t for t in threads if t is not main and any(stacks.is_script(f.file) for f in t.stack)]
    if torch_frames.is_backward(inner):
        hooks = (t for t in own if not t.stack[0].file.endswith("/threading.py"))
        return next(hooks, main)
    if inner.endswith(_STANDARD_WAITS) and not torch_frames.waits_for_batch(main.stack):
        return min(own, key=lambda t: not torch_frames.waiting_call(t.stack), default=main)
    return main


def _snapshot(state: Snapshot, looks: list[_Sample], world_size: int) -> Snapshot:
    """Fill in `state` with where the rank is, and whether it waits, sleeps or works."""
    first, last = looks[0], looks[-1]
    stack, started = last.trainer.stack, procfs.started_at(state.pid)
    state.frames = with_code(stacks.own_frames(stack), started)
    state.threads = {
        f"{thread.name or 'native'} ({number})": with_code(thread.stack, started)
        for number, thread in enumerate(last.threads)
    }
    state.trail = trail_of([], stack, started)
    state.positions[WORLD] = Position(pack_ranks(range(world_size)), "")
    has_gpu = _may_use_gpu(state.pid)
    # A GPU is waited for in a busy loop. Without one, a thread that runs is at work.
    is_asleep = first.call == last.call and first.wakeups == last.wakeups
    is_asleep &= procfs.is_asleep(state.pid, last.trainer.task) or not last.trainer.task
    op, seconds = torch_frames.waiting_call(stack), round(last.at - first.at, 1)
    is_still = all(look.trainer.stack == stack for look in looks)
    is_polling = not is_asleep and not has_gpu and not torch_frames.is_in_c10d(stack)
    # Old torch holds the GIL while it waits for its GPU.
    runs_python = all(look.trainer.holds_gil for look in looks) and not is_asleep
    runs_python &= not torch_frames.is_in_cuda(stack)
    is_standard_wait = stack[-1].file.endswith(_STANDARD_WAITS)
    if procfs.state(state.pid) == "stopped":
        state.activity = STOPPED
    elif torch_frames.waits_for_batch(stack) and is_still:
        state.activity = stacks.activity_of(stack)
    elif not is_still or (is_polling and op) or runs_python:
        state.activity = MOVING
    elif op == "destroy_process_group":
        state.phase = Phase.LEAVING
    elif op:
        state.waits = [Wait(op, WORLD, op, Evidence.BLOCKED, seconds, None, frames=state.frames)]
    elif is_asleep and last.call and (obstacle := _obstacle_in(last.call, seconds)):
        state.obstacle = obstacle
    elif (is_asleep and last.call and last.call.is_sleep) or is_standard_wait:
        state.activity = ASLEEP
    else:
        state.activity = MAY_WAIT_FOR_GPU if has_gpu else IN_NATIVE_CALL if is_asleep else MOVING
    return state


def _may_use_gpu(pid: int) -> bool:
    if any(procfs.has_library(pid, name) for name in ("libcuda.so", "libamdhip")):
        return True
    names = (procfs.read(f"/proc/{pid}/task/{task}/comm") for task in procfs.threads_of(pid))
    return procfs.has_library(pid, "libnccl") and not any("gloo" in name for name in names)


def _obstacle_in(call: Syscall, seconds: float) -> Obstacle | None:
    if call.name == "wait4" and (child := procfs.process(call.integer(0))):
        return Obstacle(CHILD, child=child)
    obstacle = probe_kernel.obstacle_in(call)
    if obstacle is None:
        return None
    port = procfs.environ_of(call.pid).get("MASTER_PORT")
    if obstacle.kind == SOCKET and obstacle.target.endswith(f":{port}"):
        return None  # torch's store, where it waits for other ranks
    if obstacle.kind == FILE_LOCK:
        deadline, kind = monotonic() + _LOCK_SEARCH, probe_kernel.lock_kind(call)
        with contextlib.suppress(OSError):
            obstacle.holders = probe_kernel.holders_of(obstacle.target, kind, call.pid, deadline)
    obstacle.seconds = seconds
    return obstacle
