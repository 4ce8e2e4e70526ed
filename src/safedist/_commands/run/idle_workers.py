"""Following this node's workers from outside, until they have joined the job.

Work is measured by `Activity`, as it is in a rank that has joined.
"""

from __future__ import annotations

import threading
from typing import Mapping, Sequence

from ..._base.background import start_thread
from ..._base.log import log
from ..._base.timing import CLOCK
from ..._job.sinks.agent_files import AgentFiles, Arrival
from ..._system.proc import procfs
from ..._system.proc.activity import Activity
from . import idle_process
from .idle_process import Stacks
from .idle_rules import IdleProcess, NodeState, WorkerState

_PERIOD = 1.0
#: A worker is first inspected when it has been quiet this long, and then at least this far apart.
_INSPECT_AFTER = 8.0
#: For how many periods a last look stands, since its signal may have woken a worker.
_ANSWER_STANDS = 15
_MOST_STACKS = 12


class IdleWorkers:
    """Owns the thread that looks at the workers and writes `state`.

    The agent's main thread calls the methods.
    """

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
        """Ask for a last look before the job ends. `state.answers` becomes `request` after it."""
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
        """Find each process's lines, and any sign that it is not idle after all.

        With `stacks_path`, the stacks are demanded by a signal and read from that file.
        """
        if self.has_ended:
            return
        tree, waiting = procfs.trees([self._pid])[self._pid], {a.pid for a in self._arrivals}
        absent, found = idle_process.absent_among(tree, waiting), []
        earlier = {process.pid: process for process in self._absent}
        for pid in (pid for pid in tree if pid not in waiting and not idle_process.is_helper(pid)):
            known = earlier.get(pid)
            if stacks_path and known and known.frames:
                found.append(known)
                continue
            obstacle = idle_process.obstacle_of(pid, self.quiet_for)
            threads: Stacks = []
            if pid in absent[:_MOST_STACKS] and idle_process.is_python(pid):
                if stacks_path:
                    threads = idle_process.demand_stacks(pid, stacks_path)
                else:
                    threads = idle_process.read_stacks(pid)
            process = idle_process.describe(pid, threads, obstacle)
            is_held = idle_process.may_be_in_debugger(threads, obstacle)
            # A process in a debugger must not be sent the signal again and again.
            self._was_in_debugger |= is_held and bool(stacks_path)
            has_moved = known and known.frames and process.frames not in ([], known.frames)
            if is_held or has_moved or idle_process.may_wait_for_gpu(pid, obstacle):
                self._note_work()
                return
            found += [process] if pid in absent else []
        self._absent, self._is_inspected = found, True

    def _note_work(self) -> None:
        self.quiet_for, self._next_inspection = 0.0, self._first_inspection
        self._absent, self._is_inspected = [], False

    def _threads_of_roll_call(self) -> list[int]:
        """The threads that a rank has only for the roll call, whose work does not count."""
        return [
            thread
            for arrival in self._arrivals
            for thread in procfs.threads_of(arrival.pid)
            if arrival.only_threads and thread not in arrival.only_threads
        ]
