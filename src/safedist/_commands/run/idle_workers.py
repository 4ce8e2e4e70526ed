"""Following this node's workers until they have joined the job, from outside.

Nothing runs in a worker that may go on: a signal could end its sleep, and a thread of ours would
be there when it forks. So its line comes from py-spy, which only reads its memory.
"""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import replace
from typing import Collection, Mapping, Sequence

from ..._base.background import Background, call_with_deadline, start_thread
from ..._base.errors import ConfigError
from ..._base.frames import Frame
from ..._base.log import log
from ..._base.timing import CLOCK
from ..._core.evidence.obstacle import PROMPT, Obstacle
from ..._findings.obstacles import probe_kernel
from ..._job.sinks.agent_files import EARLY_STACK_SIGNAL, AgentFiles, Arrival
from ..._system.proc import descriptors, procfs
from ..._system.proc.activity import Activity
from ..._system.proc.syscalls import syscall_of
from ..._system.python import sources, stacks
from ..._system.torch_text.frames import is_logging_service, is_paused_in_debugger
from ..readers import processes
from .idle_rules import IdleProcess, NodeState, WorkerState

_GPUS = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg", "/dev/dri/render", "/dev/accel")
_PATIENCE = 2.0

Stacks = Sequence[Sequence[Frame]]

_PERIOD = 1.0
#: A worker is first inspected when it has been quiet this long, and then at least this far apart.
_INSPECT_AFTER = 8.0
#: For how many periods a last look stands, since its signal may have woken a worker.
_ANSWER_STANDS = 15
_MOST_STACKS = 12


def is_python(pid: int) -> bool:
    return "python" in os.path.basename(descriptors.link(pid, "exe"))


def is_helper(pid: int) -> bool:
    """Whether it serves a script, and runs none of it."""
    name = procfs.read(f"/proc/{pid}/comm")
    return is_logging_service(name) or procfs.is_cleaner(pid)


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
    def find() -> Obstacle | None:
        call = syscall_of(pid, pid)
        obstacle = probe_kernel.obstacle_in(call) if call else None
        return replace(obstacle, seconds=seconds) if obstacle else None

    with contextlib.suppress(TimeoutError):
        return call_with_deadline("process", find, _PATIENCE)
    return None


def may_wait_for_gpu(pid: int, obstacle: Obstacle | None) -> bool:
    """It has one open, and is not seen to wait for a file, a socket or a child."""
    if not any(target.startswith(_GPUS) for target in descriptors.targets_of(pid).values()):
        return False
    call = syscall_of(pid, pid)
    return obstacle is None and not (call and call.name == "wait4")


def may_be_in_debugger(threads: Stacks, obstacle: Obstacle | None) -> bool:
    """Without stacks, a debugger's prompt looks like any other."""
    if not threads:
        return obstacle is not None and obstacle.kind == PROMPT
    return any(is_paused_in_debugger(f.file, f.function) for stack in threads for f in stack)


def describe(pid: int, threads: Stacks, obstacle: Obstacle | None) -> IdleProcess:
    _read_sources_with_deadline()
    frames = [stacks.with_code(frame) for frame in stacks.own_frames(threads[0])] if threads else []
    name = os.path.basename(descriptors.link(pid, "exe")) or "it"
    return IdleProcess(pid, name, is_python(pid), frames, obstacle, procfs.state(pid))


def read_stacks(pid: int) -> Stacks:
    """The main thread's comes first. Empty if py-spy is missing, or may not read the process."""
    with contextlib.suppress(ConfigError, processes.UnreadableError, OSError, ValueError):
        # TimeoutError is an OSError.
        threads = call_with_deadline("stacks", lambda: processes.threads_of(pid), 2 * _PATIENCE)
        threads.sort(key=lambda thread: thread.task != pid)
        return [thread.stack for thread in threads if thread.stack]
    return []


def demand_stacks(pid: int, path: str) -> Stacks:
    """From the faulthandler that sitecustomize has set up. Only for a job that is to end."""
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


class IdleWorkers:
    """Owns the thread, which writes `state`. The agent's main thread calls the methods."""

    def __init__(
        self, pids: Mapping[int, int], files: AgentFiles, host: str, stall_timeout: float | None
    ) -> None:
        """`pids` are by rank."""
        self._files, self._host, self._stall_timeout = files, host, stall_timeout
        first = min(_INSPECT_AFTER, (stall_timeout or _INSPECT_AFTER) / 2)
        self._workers = [_Worker(rank, pid, first) for rank, pid in pids.items()]
        self._stopped, self._request = threading.Event(), 0
        self.state: NodeState | None = None
        start_thread("idle-workers", self._run)

    def take_last_look(self, request: int) -> None:
        """The job is about to end. `state.answers` becomes `request` when that has been done."""
        self._request = request

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        with log.guard("follow the workers before they join the job"):
            serial = answered = standing = 0
            states: list[WorkerState] = []
            while not self._stopped.wait(_PERIOD):
                request, standing = self._request, max(standing - 1, 0)
                if request != answered or not standing:
                    states = self._look(is_last=request != answered)
                    if request != answered and self._is_overdue():
                        standing = _ANSWER_STANDS
                serial, answered = serial + 1, request
                self.state = NodeState(self._host, states, self._stall_timeout, serial, answered)

    def _look(self, is_last: bool) -> list[WorkerState]:
        arrivals = self._files.arrivals()
        for worker in self._workers:
            worker.look(arrivals)
        # The signal comes last, when nothing else on this node speaks against the end.
        for path in ("", self._files.stacks_path) if is_last else ():
            for worker in self._workers:
                if self._is_overdue():
                    worker.inspect(path)
        return [worker.state() for worker in self._workers]

    def _is_overdue(self) -> bool:
        limit = self._stall_timeout
        return limit is not None and all(w.has_ended or w.quiet_for >= limit for w in self._workers)


class _Worker:
    """One process that the agent has started, and all below it."""

    def __init__(self, rank: int, pid: int, first_inspection: float) -> None:
        self._rank, self._pid, self._first_inspection = rank, pid, first_inspection
        self._arrivals: list[Arrival] = []
        self._store_ports: set[int] = set()
        self._activity = Activity(pid, self._threads_of_roll_call, self._store_ports)
        self._looked_at = CLOCK.now()
        self._was_in_debugger = self.has_ended = False
        self.quiet_for, self._next_inspection = 0.0, first_inspection
        self._absent: list[IdleProcess] = []
        self._is_inspected = False

    def state(self) -> WorkerState:
        waiting = sorted(arrival.rank for arrival in self._arrivals)
        size = max((arrival.world_size for arrival in self._arrivals), default=0)
        quiet_for = self.quiet_for if self._is_inspected else 0.0
        return WorkerState(self._rank, quiet_for, waiting, size, self._absent, self.has_ended)

    def look(self, arrivals: Sequence[Arrival]) -> None:
        self.has_ended = self.has_ended or procfs.process(self._pid) is None
        own = [arrival for arrival in arrivals if procfs.is_in_tree(arrival.pid, self._pid)]
        has_changed, self._arrivals = own != self._arrivals, own
        self._store_ports.update(arrival.port for arrival in own if arrival.port)
        # Time for which the agent was suspended too does not count.
        now = CLOCK.now()
        elapsed, self._looked_at = min(now - self._looked_at, 2 * _PERIOD), now
        # Now and then a rank in the roll call reads and writes a little, to say that it waits.
        has_worked = self._activity.has_worked(leeway=1 + 2 * len(own))
        if self.has_ended or has_worked or has_changed or self._was_in_debugger:
            self._note_work()
            return
        self.quiet_for += elapsed
        if self.quiet_for >= self._next_inspection:
            self._next_inspection = self.quiet_for + max(_INSPECT_AFTER, self.quiet_for / 4)
            self.inspect()

    def inspect(self, stacks_path: str = "") -> None:
        """Find its lines, and what speaks against idleness. With `stacks_path`, by a signal."""
        if self.has_ended:
            return
        tree, waiting = procfs.trees([self._pid])[self._pid], {a.pid for a in self._arrivals}
        absent, found = absent_among(tree, waiting), []
        earlier = {process.pid: process for process in self._absent}
        for pid in (pid for pid in tree if pid not in waiting and not is_helper(pid)):
            known = earlier.get(pid)
            if stacks_path and known and known.frames:
                found.append(known)
                continue
            obstacle = obstacle_of(pid, self.quiet_for)
            threads: Stacks = []
            if pid in absent[:_MOST_STACKS] and is_python(pid):
                threads = demand_stacks(pid, stacks_path) if stacks_path else read_stacks(pid)
            process = describe(pid, threads, obstacle)
            is_held = may_be_in_debugger(threads, obstacle)
            # It must not be sent the signal again and again.
            self._was_in_debugger |= is_held and bool(stacks_path)
            has_moved = known and known.frames and process.frames not in ([], known.frames)
            if is_held or has_moved or may_wait_for_gpu(pid, obstacle):
                self._note_work()
                return
            found += [process] if pid in absent else []
        self._absent, self._is_inspected = found, True

    def _note_work(self) -> None:
        self.quiet_for, self._next_inspection = 0.0, self._first_inspection
        self._absent, self._is_inspected = [], False

    def _threads_of_roll_call(self) -> list[int]:
        return [
            thread
            for arrival in self._arrivals
            for thread in procfs.threads_of(arrival.pid)
            if arrival.only_threads and thread not in arrival.only_threads
        ]
