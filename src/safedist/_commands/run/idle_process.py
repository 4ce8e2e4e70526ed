"""One process of an idle worker, seen from outside: where it stands, and whether it may work.

Nothing runs in a worker that may go on: a signal could end its sleep, and a thread of ours would
be there when it forks. So its line comes from py-spy, which only reads its memory.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import Collection, Sequence

from ..._base.background import Background, call_with_deadline
from ..._base.errors import ConfigError
from ..._base.frames import Frame
from ..._base.timing import CLOCK
from ..._core.evidence.obstacle import PROMPT, Obstacle
from ..._findings.obstacles import probe_kernel
from ..._job.sinks.agent_files import EARLY_STACK_SIGNAL
from ..._system.proc import descriptors, procfs
from ..._system.proc.busy_children import is_housekeeper
from ..._system.proc.syscalls import syscall_of
from ..._system.python import sources, stacks
from ..._system.torch_text.frames import is_paused_in_debugger
from ..readers import py_spy
from .idle_rules import IdleProcess

_GPUS = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg", "/dev/dri/render", "/dev/accel")
_PATIENCE = 2.0

Stacks = Sequence[Sequence[Frame]]


def is_python(pid: int) -> bool:
    return "python" in os.path.basename(descriptors.link(pid, "exe"))


def is_helper(pid: int) -> bool:
    """Whether the process serves a script, and runs none of it."""
    name = procfs.read(f"/proc/{pid}/comm")
    return is_housekeeper(pid, name)


def absent_among(tree: Sequence[int], waiting: Collection[int]) -> list[int]:
    """The processes of a worker that stand for ranks which are not `waiting` in the roll call."""
    parents = {p.pid: p.parent for p in map(procfs.process, tree) if p and not is_helper(p.pid)}
    if not waiting:
        return [pid for pid in parents if is_python(pid) or pid not in parents.values()]

    def is_rank_beside(pid: int, waiter: int) -> bool:
        if pid in waiting or parents[pid] != parents.get(waiter) or not is_python(pid):
            return False
        ranks = {procfs.environ_of(each).get("RANK") for each in (pid, waiter)}
        return is_python(parents[pid]) or len(ranks) > 1

    return [pid for pid in parents if any(is_rank_beside(pid, waiter) for waiter in waiting)]


def obstacle_of(pid: int, seconds: float) -> Obstacle | None:
    """What the main thread's system call waits for. None if that is not seen in time."""

    def find() -> Obstacle | None:
        call = syscall_of(pid, pid)
        obstacle = probe_kernel.obstacle_in(call) if call else None
        return replace(obstacle, seconds=seconds) if obstacle else None

    with contextlib.suppress(TimeoutError):
        return call_with_deadline("process", find, _PATIENCE)
    return None


def may_wait_for_gpu(pid: int, obstacle: Obstacle | None) -> bool:
    """Whether it has a GPU open, and is not seen to wait for a file, a socket or a child."""
    if not any(target.startswith(_GPUS) for target in descriptors.targets_of(pid).values()):
        return False
    call = syscall_of(pid, pid)
    return obstacle is None and not (call and call.name == "wait4")


def may_be_in_debugger(threads: Stacks, obstacle: Obstacle | None) -> bool:
    """Whether a thread is paused in a debugger. Without stacks, any prompt may be a debugger's."""
    if not threads:
        return obstacle is not None and obstacle.kind == PROMPT
    return any(is_paused_in_debugger(f.file, f.function) for stack in threads for f in stack)


def describe(pid: int, threads: Stacks, obstacle: Obstacle | None) -> IdleProcess:
    _read_sources_with_deadline()
    frames = [stacks.with_code(frame) for frame in stacks.own_frames(threads[0])] if threads else []
    name = os.path.basename(descriptors.link(pid, "exe")) or "it"
    return IdleProcess(pid, name, is_python(pid), frames, obstacle, procfs.state(pid))


def read_stacks(pid: int) -> Stacks:
    """The stacks by py-spy, the main thread's first. Empty if py-spy is missing or not allowed."""
    with contextlib.suppress(ConfigError, py_spy.UnreadableError, OSError, ValueError):
        # TimeoutError is an OSError.
        threads = call_with_deadline("stacks", lambda: py_spy.threads_of(pid), 2 * _PATIENCE)
        threads.sort(key=lambda thread: thread.task != pid)
        return [thread.stack for thread in threads if thread.stack]
    return []


def demand_stacks(pid: int, path: str) -> Stacks:
    """The stacks by a signal to sitecustomize's faulthandler. Only for a job that is to end."""
    is_set_up = os.path.realpath(path) in descriptors.targets_of(pid).values()
    if not is_set_up or not procfs.catches(pid, EARLY_STACK_SIGNAL):
        return []
    dump = ""
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        file.seek(0, os.SEEK_END)
        # The kernel prefers the thread that is named, and one on a dead mount takes no signal.
        os.kill(max(procfs.threads_of(pid), default=pid), EARLY_STACK_SIGNAL)
        for _ in range(20):
            CLOCK.sleep(0.05)
            if not (more := file.read()) and dump:
                break
            dump += more
    _read_sources_with_deadline()
    # faulthandler writes the newest thread first.
    return [stack for stack in stacks.parse_dump(dump).values() if stack][::-1]


def _read_sources_with_deadline() -> None:
    sources.reader = sources.reader or Background()
