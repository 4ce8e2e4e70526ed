"""Whether this rank does anything but wait, once its job seems to hang. A doubt counts as work."""

from __future__ import annotations

import math
import multiprocessing.process
import os
import threading
import time
from collections import deque
from time import monotonic
from typing import Any, Callable, Collection, NamedTuple

from .._base.background import native_id_of, own_native_ids, start_thread, threads_of_script
from .._base.log import log
from .._base.timing import QUIET_FOR
from .._core.snapshot import Snapshot
from .._system.proc import busy_children, procfs
from .._system.proc.activity import Activity
from .._system.proc.busy_children import Child
from .script_at_rest import ScriptAtRest

_PERIOD = 0.4
#: A reading that is older than this says nothing, as when the process was suspended.
_STALE = 3.0


class Rest(NamedTuple):
    """For how long a rank has done nothing. The default is one that has not been measured."""

    seconds: float = 0.0
    #: The same without the need to be blocked: a rank that sleeps does no work.
    seconds_without_work: float = 0.0
    #: What was seen at work at the latest look, such as "thread saver".
    at_work: str = ""
    #: How soon a thread, a timer or a child may go on by itself. Infinite if none can.
    seconds_until_going_on: float = 0.0
    #: Whether it has lately moved data to or from a file or a connection, as a save does.
    moves_data: bool = False
    #: As in `Snapshot`.
    runs_on: bool = False
    sleep_left: float = 0.0


class RestMeter:
    """Owns the thread `rest`, which reads /proc only between `start` and `stop`."""

    def __init__(
        self,
        script: Callable[[], ScriptAtRest],
        stage: Callable[[], object],
        other_ranks: Callable[[], Collection[int]],
        loader_workers: Callable[[], Collection[int]],
        store_ports: Collection[int],
    ) -> None:
        """`stage` changes when the script gets an error or ends. No rest carries over that.

        `other_ranks` gives pids to leave out: under Lightning, the ranks are children of rank 0.
        """
        self._other_ranks, self._loader_workers = other_ranks, loader_workers
        self._script, self._stage, self._store_ports = script, stage, store_ports
        #: The time of the latest reading, the script's stage then, and the reading.
        self._latest: tuple[float, object, Rest] = 0.0, None, Rest()
        self._is_wanted, self._is_closed = threading.Event(), False
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        """Start the thread. This is done early, as Python 3.12 starts none after the script."""
        self._thread = start_thread("rest", self._run)

    def start(self) -> None:
        self._is_wanted.set()

    def stop(self) -> None:
        if not self._is_closed:
            self._is_wanted.clear()

    def close(self) -> None:
        self._is_closed = True
        self._is_wanted.set()
        if self._thread is not None:
            self._thread.join(0.05)  # it ends at once, unless it is measuring

    def read(self) -> Rest:
        return self._rest_in(self._stage()) or Rest()

    def add_to(self, snapshot: Snapshot) -> None:
        measured = self._rest_in(self._stage())
        rest, snapshot.is_unmeasured = measured or Rest(), measured is None
        snapshot.seconds_at_rest, snapshot.at_work = rest.seconds, rest.at_work or snapshot.at_work
        snapshot.moves_data, snapshot.runs_on = rest.moves_data, rest.runs_on
        snapshot.sleep_left = rest.sleep_left

    def _rest_in(self, stage: object) -> Rest | None:
        """The latest reading, if it is fresh and was taken in this stage of the script."""
        taken_at, taken_in, rest = self._latest
        return rest if monotonic() - taken_at < _STALE and stage == taken_in else None

    def idle_servers(self) -> Collection[int]:
        """The loader's workers, pools and managers, if they are known to have nothing to do."""
        is_quiet = self.read().seconds >= QUIET_FOR
        return [child.pid for child in _own_children() if is_quiet and _only_serves(child)]

    def _run(self) -> None:
        with log.guard("tell whether this rank is at work"):
            while self._is_wanted.wait() and not self._is_closed:
                self._measure()

    def _measure(self) -> None:
        """Take a reading each period, for as long as readings are wanted."""
        pid, script = os.getpid(), self._script()
        ranks, ports = self._other_ranks(), self._store_ports
        activity = Activity(pid, own_native_ids, ports, lambda: _may_spin(script.waiting), ranks)
        children: dict[int, Activity] = {}
        activity.has_worked()  # the first reading, with which the next is compared
        unblocked_at = worked_at = monotonic()
        moved_at = wakes_at = -math.inf
        # One reading can find every thread waiting for another, as work is handed over.
        wakeups = deque([0.0], maxlen=round(QUIET_FOR / _PERIOD))
        while self._is_wanted.is_set() and not self._is_closed:
            time.sleep(_PERIOD)
            stage, script = self._stage(), self._script()
            has_worked, has_moved_data = activity.work_and_data()
            child, childs_wakeup = self._busy_child(children, _starter())
            at_work = script.at_work or child
            at_work = at_work or ("its process" if has_worked and script.is_trainer_blocked else "")
            now = monotonic()
            if at_work or not script.is_trainer_blocked or self._rest_in(stage) is None:
                unblocked_at = now
            if has_worked or has_moved_data:
                worked_at = now
            if has_moved_data:
                moved_at = now
            wakeups.append(min(childs_wakeup, _seconds_until_going_on(script)))
            is_long_sleep, due = QUIET_FOR < wakeups[-1] < math.inf, now + wakeups[-1]
            wakes_at = due if is_long_sleep else now if at_work else min(wakes_at, due)
            rest = Rest(
                seconds=now - unblocked_at,
                seconds_without_work=now - worked_at,
                at_work=at_work,
                seconds_until_going_on=min(wakeups),
                moves_data=now - moved_at < QUIET_FOR,
                runs_on=not script.is_trainer_blocked and wakeups[-1] < math.inf,
                sleep_left=max(wakes_at + QUIET_FOR - now, 0.0),
            )
            self._latest = now, stage, rest
        self._latest = 0.0, None, Rest()

    def busy_child(self) -> str:
        """The name of a child that is at work now, if any.

        It looks twice, since one look can miss a shell's next command.
        """
        followed: dict[int, Activity] = {}
        return self._busy_child(followed)[0] or self._busy_child(followed)[0]

    def _busy_child(self, followed: dict[int, Activity], starter: int = 0) -> tuple[str, float]:
        """The name of a child that is at work, and how soon any child may go on by itself.

        `followed` keeps the readings between calls. The process `starter` counts too, with its
        other children.
        """
        busy: dict[str, float] = {}
        ranks, ports = {os.getpid(), *self._other_ranks()}, self._store_ports
        beside = busy_children.beside_ranks(starter, ranks) if starter else {}
        for pid, name in {**beside, **busy_children.started_by_rank(ranks)}.items():
            is_new = pid not in followed
            if is_new:
                followed[pid] = Activity(pid, ignored_ports=ports, ignored_processes=ranks)
            child = busy_children.of_starter(pid, starter) if pid in beside else self._child(pid)
            has_worked = followed[pid].has_worked() and not is_new
            seconds = 0.0 if has_worked else busy_children.seconds_until_child_goes_on(child, ports)
            if seconds < math.inf:
                whose = "the launching script's" if pid in beside else "child"
                busy[f"{whose} process {pid} ({name})"] = seconds
        return next(iter(busy), ""), min(busy.values(), default=math.inf)

    def _child(self, pid: int) -> Child:
        is_idle_worker = pid in self._loader_workers() and busy_children.awaits_next_batch(pid)
        own = next((child for child in _own_children() if child.pid == pid), None)
        return Child(pid, own is not None, is_idle_worker or bool(own and _is_manager(own)))


def _starter() -> int:
    """The pid of the script that has started this rank with multiprocessing, as mp.spawn does.

    The first rank to fail ends that script, with its daemon threads and children. 0 if it has none.
    """
    parent = multiprocessing.parent_process()
    return (parent.pid or 0) if parent else 0


def _seconds_until_going_on(script: ScriptAtRest) -> float:
    threads = map(native_id_of, script.active)
    seconds = (busy_children.seconds_until_script_goes_on(os.getpid(), t) for t in threads)
    return min([script.seconds_until_woken, *seconds])


def _own_children() -> list[Any]:
    """The children that multiprocessing has started.

    active_children() would collect their exit codes, on a thread that is not the script's.
    """
    return list(vars(multiprocessing.process)["_children"])


def _is_manager(child: Any) -> bool:
    """multiprocessing names a manager's process after it. A script's own class may end so too."""
    return "Manager-" in child.name and type(child).__module__.startswith("multiprocessing.")


def _only_serves(child: Any) -> bool:
    return bool(child.daemon) or _is_manager(child)


def _may_spin(waiting: Collection[int]) -> set[int]:
    """The kernel's ids of the backend's threads, and of the script's that wait for it."""
    free = (t.ident or 0 for t in threads_of_script() if not t.name.startswith("Dummy-"))
    return set(procfs.threads_of(os.getpid())) - {native_id_of(t) for t in free if t not in waiting}
