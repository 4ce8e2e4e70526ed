"""For how long a worker has been idle before init, and where its processes stand.

Work is measured by `Activity`, as it is in a rank that has joined. Nothing runs in a worker that
may go on: a signal could end its sleep, and a thread of ours would be there when it forks.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import Callable, Collection, Protocol, Sequence

from ..._base.background import Background, call_with_deadline
from ..._base.frames import Frame
from ..._base.timing import CLOCK
from ..._core.evidence.obstacle import PROMPT, Obstacle
from ..._system.proc import descriptors, procfs
from ..._system.proc.activity import Activity
from ..._system.proc.busy_children import is_housekeeper
from ..._system.proc.syscalls import syscall_of
from ..._system.python import sources, stacks
from ..._system.torch_text.frames import is_paused_in_debugger
from ..obstacles import probe_kernel
from .before_init import IdleProcess, WorkerState

#: Seconds between two looks.
PERIOD = 1.0
#: A worker is first inspected when it has been quiet this long, and then at least this far apart.
_INSPECT_AFTER = 8.0
_MOST_STACKS = 12
_GPUS = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg", "/dev/dri/render", "/dev/accel")
_PATIENCE = 2.0

#: A process's stacks, the main thread's first. Empty if they cannot be read.
Stacks = Sequence[Sequence[Frame]]


class _Arrival(Protocol):
    """A rank in the roll call, as `_job.sinks.agent_files.Arrival` has it."""

    rank: int
    pid: int
    world_size: int
    port: int
    only_threads: list[int]


class WorkerIdleness:
    """Follows one process that an agent has started, and all below it. One thread calls it."""

    def __init__(self, rank: int, pid: int, stall_timeout: float | None) -> None:
        self._rank, self._pid = rank, pid
        self._arrivals: list[_Arrival] = []
        self._store_ports: set[int] = set()
        self._activity = Activity(pid, self._threads_of_roll_call, self._store_ports)
        self._looked_at = CLOCK.now()
        self._was_in_debugger = self.has_ended = False
        self._first_inspection = min(_INSPECT_AFTER, (stall_timeout or _INSPECT_AFTER) / 2)
        self.quiet_for, self._next_inspection = 0.0, self._first_inspection
        #: None unless the worker has been inspected since it last worked.
        self._absent: list[IdleProcess] | None = None

    def state(self) -> WorkerState:
        waiting = sorted(arrival.rank for arrival in self._arrivals)
        size = max((arrival.world_size for arrival in self._arrivals), default=0)
        quiet_for = 0.0 if self._absent is None else self.quiet_for
        return WorkerState(self._rank, quiet_for, waiting, size, self._absent or [], self.has_ended)

    def look(self, arrivals: Sequence[_Arrival], read_stacks: Callable[[int], Stacks]) -> None:
        self.has_ended = self.has_ended or procfs.process(self._pid) is None
        own = [arrival for arrival in arrivals if procfs.is_in_tree(arrival.pid, self._pid)]
        has_changed, self._arrivals = own != self._arrivals, own
        self._store_ports.update(arrival.port for arrival in own if arrival.port)
        # Time for which the agent was suspended too does not count.
        now = CLOCK.now()
        elapsed, self._looked_at = min(now - self._looked_at, 2 * PERIOD), now
        # Now and then a rank in the roll call reads and writes a little, to say that it waits.
        has_worked = self._activity.has_worked(leeway=1 + 2 * len(own))
        if self.has_ended or has_worked or has_changed or self._was_in_debugger:
            self._note_work()
            return
        self.quiet_for += elapsed
        if self.quiet_for >= self._next_inspection:
            self._next_inspection = self.quiet_for + max(_INSPECT_AFTER, self.quiet_for / 4)
            self.inspect(read_stacks)

    def inspect(self, read_stacks: Callable[[int], Stacks], sends_signal: bool = False) -> None:
        """Find each process's lines, and any sign that it is not idle after all.

        `sends_signal` says that `read_stacks` does, so it is spared those whose lines are known.
        """
        if self.has_ended:
            return
        tree, waiting = procfs.trees([self._pid])[self._pid], {a.pid for a in self._arrivals}
        absent, found = _absent_among(tree, waiting), []
        earlier = {process.pid: process for process in self._absent or ()}
        for pid in (pid for pid in tree if pid not in waiting and not _is_helper(pid)):
            known = earlier.get(pid)
            if sends_signal and known and known.frames:
                found.append(known)
                continue
            obstacle = _obstacle_of(pid, self.quiet_for)
            sources.reader = sources.reader or Background()  # source files are read with a deadline
            threads = read_stacks(pid) if pid in absent[:_MOST_STACKS] and _is_python(pid) else []
            process = _describe(pid, threads, obstacle)
            is_held = _may_be_in_debugger(threads, obstacle)
            # A process in a debugger must not be sent the signal again and again.
            self._was_in_debugger |= is_held and sends_signal
            has_moved = known and known.frames and process.frames not in ([], known.frames)
            if is_held or has_moved or _may_wait_for_gpu(pid, obstacle):
                self._note_work()
                return
            found += [process] if pid in absent else []
        self._absent = found

    def _note_work(self) -> None:
        self.quiet_for, self._next_inspection, self._absent = 0.0, self._first_inspection, None

    def _threads_of_roll_call(self) -> list[int]:
        """The threads that a rank has only for the roll call, whose work does not count."""
        return [
            thread
            for arrival in self._arrivals
            for thread in procfs.threads_of(arrival.pid)
            if arrival.only_threads and thread not in arrival.only_threads
        ]


def _is_python(pid: int) -> bool:
    return "python" in os.path.basename(descriptors.link(pid, "exe"))


def _is_helper(pid: int) -> bool:
    """Whether the process serves a script, and runs none of it."""
    return is_housekeeper(pid, procfs.read(f"/proc/{pid}/comm"))


def _absent_among(tree: Sequence[int], waiting: Collection[int]) -> list[int]:
    """The processes of a worker that stand for ranks which are not `waiting` in the roll call."""
    parents = {p.pid: p.parent for p in map(procfs.process, tree) if p and not _is_helper(p.pid)}
    if not waiting:
        return [pid for pid in parents if _is_python(pid) or pid not in parents.values()]

    def is_rank_beside(pid: int, waiter: int) -> bool:
        if pid in waiting or parents[pid] != parents.get(waiter) or not _is_python(pid):
            return False
        ranks = {procfs.environ_of(each).get("RANK") for each in (pid, waiter)}
        return _is_python(parents[pid]) or len(ranks) > 1

    return [pid for pid in parents if any(is_rank_beside(pid, waiter) for waiter in waiting)]


def _obstacle_of(pid: int, seconds: float) -> Obstacle | None:
    """What the main thread's system call waits for. None if that is not seen in time."""

    def find() -> Obstacle | None:
        call = syscall_of(pid, pid)
        obstacle = probe_kernel.obstacle_in(call) if call else None
        return replace(obstacle, seconds=seconds) if obstacle else None

    with contextlib.suppress(TimeoutError):
        return call_with_deadline("process", find, _PATIENCE)
    return None


def _may_wait_for_gpu(pid: int, obstacle: Obstacle | None) -> bool:
    """Whether it has a GPU open, and is not seen to wait for a file, a socket or a child."""
    if not any(target.startswith(_GPUS) for target in descriptors.targets_of(pid).values()):
        return False
    call = syscall_of(pid, pid)
    return obstacle is None and not (call and call.name == "wait4")


def _may_be_in_debugger(threads: Stacks, obstacle: Obstacle | None) -> bool:
    """Whether a thread is paused in a debugger. Without stacks, any prompt may be a debugger's."""
    if not threads:
        return obstacle is not None and obstacle.kind == PROMPT
    return any(is_paused_in_debugger(f.file, f.function) for stack in threads for f in stack)


def _describe(pid: int, threads: Stacks, obstacle: Obstacle | None) -> IdleProcess:
    frames = [stacks.with_code(frame) for frame in stacks.own_frames(threads[0])] if threads else []
    name = os.path.basename(descriptors.link(pid, "exe")) or "it"
    return IdleProcess(pid, name, _is_python(pid), frames, obstacle, procfs.state(pid))
