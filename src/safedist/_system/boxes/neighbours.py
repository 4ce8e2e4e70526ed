"""The other ranks of this host, seen through their black boxes."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from dataclasses import replace
from time import monotonic
from typing import Collection, Iterable

from ..._base.timing import LONGEST_PAUSE, QUIET_FOR, SILENT_AFTER
from ..._core.snapshot import Phase, Presence, Snapshot
from ..proc import procfs, syscalls
from ..proc.activity import Activity
from ..proc.busy_children import seconds_until_script_goes_on
from ..python import stacks
from . import blackbox
from .folder import ENDINGS, STACK_SIGNAL, NodeFolder, try_lock
from .replay import add_trail, replay, settle_step

with contextlib.suppress(ImportError):  # without it, no job is watched
    import fcntl

_FATAL = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
#: The wait for the stacks of all frozen ranks together. It is shorter than the judge's for details.
_STACK_PATIENCE = 0.8
#: The time between two looks at whether a frozen rank writes.
_WRITING_LOOK = 0.4


class Neighbour:
    """Owns an open black box of another process on this host. Any thread may call it."""

    def __init__(self, stem: str, store_ports: Collection[int] = ()) -> None:
        self._stem = stem
        self._box = open(f"{stem}.box", "rb", buffering=0)  # noqa: SIM115 - outlives its removal
        self._identity = self._contents().identity
        self._pid: int = self._identity["snapshot"]["pid"]
        self._same_pids = self._identity["pid_space"] == procfs.pid_space() != ""
        self._signal = ""
        self.was_asked_for_stack = False
        self._activity = Activity(self._pid, self.own_threads, store_ports)
        self._measured_at = self._moved_at = -math.inf
        self._measuring = threading.Lock()

    @property
    def error_file(self) -> str:
        return str(self._identity["error_file"])

    @property
    def pid(self) -> int | None:
        """Its pid, or None if it is in another pid namespace."""
        return self._pid if self._same_pids else None

    def silence(self) -> float:
        return monotonic() - blackbox.read_heartbeat(self._box.fileno())

    def presence(self) -> Presence:
        # A live process loses its lock if it ever opens and closes its own black box.
        if try_lock(self._box.fileno(), fcntl.LOCK_SH) and not (
            self._same_pids and procfs.is_running(self._pid)
        ):
            if self._same_pids and not self._signal:
                self._signal = procfs.fatal_signal(self._pid)
            return Presence.DEAD
        return (
            Presence.SILENT
            if self.silence() > SILENT_AFTER and not self._is_ending()
            else Presence.LIVE
        )

    def snapshot(self, presence: Presence | None = None, with_trail: bool = False) -> Snapshot:
        presence = presence or self.presence()
        contents = self._contents()
        snapshot = replay(contents, presence, monotonic())
        snapshot.dead_for = self.silence() if presence == Presence.DEAD else 0.0
        if snapshot.phase == Phase.LEFT and presence == Presence.DEAD and not self.left_in_order():
            self.add_dumps(snapshot)
            snapshot.died_after_leaving = snapshot.phase == Phase.LEFT
        if snapshot.phase != Phase.RUNNING:
            snapshot.presence = Presence.LIVE  # it has left its final state
            snapshot.has_ended |= presence == Presence.DEAD
        elif presence != Presence.LIVE:
            self.add_dumps(snapshot)
            snapshot.moves_data = presence == Presence.SILENT and self._has_moved_data_lately()
        if presence != Presence.LIVE or with_trail:
            add_trail(snapshot, contents)
        return snapshot

    def ask_for_stack(self, patience: float, resume: bool = False) -> Snapshot:
        """The state of a frozen rank, with its stack. `resume` is for one that may be stopped.

        The signal can crash it, or end its wait: it may run on, and even remove its files.
        """
        snapshot, dump = self.snapshot(Presence.SILENT), ""
        # A stopped rank would get the signal when it goes on, with all its threads running.
        can_answer = self._same_pids and (resume or not procfs.is_stopped(self._pid))
        if STACK_SIGNAL is None or snapshot.presence != Presence.SILENT or not can_answer:
            return snapshot
        with contextlib.suppress(OSError), open(f"{self._stem}.fault", errors="replace") as file:
            file.seek(0, os.SEEK_END)
            self.send(STACK_SIGNAL)
            self.was_asked_for_stack = True
            if resume:
                self.send(signal.SIGCONT)
            deadline = monotonic() + patience
            while monotonic() < deadline:
                time.sleep(0.025)
                # The main thread comes last, and a busy host may pause the dump before it.
                has_main_thread = self._identity["main_thread"] in stacks.parse_dump(dump)
                if not (more := file.read()) and has_main_thread:
                    break
                dump += more
        self._add_stacks(snapshot, dump)
        return snapshot

    def calls_begun(self) -> int:
        return blackbox.read_latest_index(self._box.fileno())

    def left_in_order(self) -> bool:
        """Whether it removed its black box, which is the last thing that a rank does."""
        return os.fstat(self._box.fileno()).st_nlink == 0

    def has_signed_off(self) -> bool:
        """Whether it has itself told the others that nothing of it is left to wait for."""
        return self.left_in_order() and self.snapshot(Presence.LIVE).has_ended

    def got_sigterm(self) -> bool:
        return any(map(self._dump, ENDINGS.values()))

    def may_go_on(self) -> bool:
        """Whether the main thread of a frozen rank, or a child that it awaits, may go on."""
        call = syscalls.syscall_of(self._pid, self._pid)
        awaits_child = call is not None and call.name == "wait4"
        return awaits_child or seconds_until_script_goes_on(self._pid, self._pid) <= LONGEST_PAUSE

    def own_threads(self) -> list[int]:
        """The kernel's ids of safedist's threads. In a frozen rank they keep asking for the GIL."""
        return list(self._contents().state.get("own_threads", ()))

    def send(self, number: int) -> None:
        if self._same_pids and self.presence() != Presence.DEAD:
            with contextlib.suppress(OSError):
                os.kill(self._pid, number)

    def close(self) -> None:
        self._box.close()

    def add_dumps(self, snapshot: Snapshot) -> None:
        endings = [name for name, suffix in ENDINGS.items() if self._dump(suffix)]
        fault = self._dump("fault")
        # Without a GIL, faulthandler writes only the thread that has crashed, and not its name.
        self._add_stacks(snapshot, f"Thread {self._identity['main_thread']:#x}\n{fault}")
        fatal = [name for text, name in _FATAL.items() if f"Fatal Python error: {text}" in fault]
        snapshot.signal = fatal[0] if fatal else self._signal
        if fatal:
            settle_step(snapshot, stacks.parse_dump(fault).values())
        if snapshot.presence == Presence.DEAD and self._identity["oom"]:
            file, before = self._identity["oom"]
            if (count := procfs.oom_kills(file)) is not None:
                snapshot.clues = replace(snapshot.clues, oom_kills=count - before)
        if endings:
            snapshot.phase, snapshot.signal = Phase.TERMINATED, endings[0]

    def _add_stacks(self, snapshot: Snapshot, dump: str) -> None:
        if any((threads := stacks.parse_dump(dump)).values()):
            main = threads.get(self._identity["main_thread"], [])
            snapshot.frames = stacks.own_frames_in_dump(main, snapshot)
            snapshot.threads = stacks.name_dumped(threads, self._identity["main_thread"])
            snapshot.activity, snapshot.obstacle = stacks.activity_of(main), None

    def _has_moved_data_lately(self) -> bool:
        """What a frozen rank cannot measure for itself. It takes two calls to tell."""
        with self._measuring:
            now = monotonic()
            if self._same_pids and now - self._measured_at >= _WRITING_LOOK:
                self._measured_at = now
                if self._activity.work_and_data()[1]:
                    self._moved_at = now
            return now - self._moved_at < QUIET_FOR

    def _is_ending(self) -> bool:
        """Whether its watchdog is waiting for the hooks, under a timer that needs no help."""
        return bool(self._contents().state.get("is_ending"))

    def _dump(self, suffix: str) -> str:
        return procfs.read(f"{self._stem}.{suffix}")

    def _contents(self) -> blackbox.Contents:
        return blackbox.parse(os.pread(self._box.fileno(), blackbox.SIZE, 0))


class Neighbours:
    """Owns the black boxes of the job's other ranks on this host. Any thread may call it."""

    def __init__(
        self,
        folder: NodeFolder,
        ranks: Iterable[int],
        store_ports: Collection[int],
        launcher_stops_all: bool,
    ) -> None:
        """`launcher_stops_all` is true if the first rank to fail brings SIGTERM on the others."""
        self._folder, self._store_ports = folder, store_ports
        self._launcher_stops_all = launcher_stops_all
        self._unseen = set(ranks)
        self._known: dict[int, Neighbour] = {}
        self._lock = threading.Lock()

    def all(self) -> dict[int, Neighbour]:
        with self._lock:
            for rank in list(self._unseen):
                with contextlib.suppress(OSError, ValueError, KeyError):
                    self._known[rank] = Neighbour(self._folder.stem(rank), self._store_ports)
                    self._unseen.remove(rank)
            return dict(self._known)

    def pids(self) -> list[int]:
        return [neighbour.pid for neighbour in self.all().values() if neighbour.pid]

    def with_presence(self, *wanted: Presence) -> dict[int, Neighbour]:
        return {rank: n for rank, n in self.all().items() if n.presence() in wanted}

    def unresponsive(self) -> list[Snapshot]:
        """The states of those that cannot post their own."""
        deadline = monotonic() + _STACK_PATIENCE
        for neighbour in self.with_presence(Presence.SILENT).values():
            # One that has been sent SIGTERM has nothing to lose by being asked for its line.
            if neighbour.got_sigterm() and not neighbour.was_asked_for_stack:
                neighbour.ask_for_stack(max(deadline - monotonic(), 0.05))
        return [
            neighbour.snapshot()
            for neighbour in self.with_presence(Presence.DEAD, Presence.SILENT).values()
        ]

    def running(self) -> list[Snapshot]:
        snapshots = (neighbour.snapshot() for _, neighbour in sorted(self.all().items()))
        return [snapshot for snapshot in snapshots if not snapshot.gone]

    def is_host_reporter(self, rank: int) -> bool:
        """Whether `rank` is the lowest that still runs, which posts for the unresponsive ones."""
        live = self.with_presence(Presence.LIVE).items()
        return not any(other < rank and not n.snapshot().gone for other, n in live)

    def ask_for_stacks(self) -> dict[int, Snapshot]:
        """The frozen ones' states, with their stacks. It can crash them: only for a failed job."""
        deadline = monotonic() + _STACK_PATIENCE
        return {
            rank: neighbour.ask_for_stack(max(deadline - monotonic(), 0.05))
            for rank, neighbour in self.with_presence(Presence.SILENT).items()
        }

    def kill_frozen(self, ranks: Collection[int]) -> None:
        """End those of `ranks` that cannot end themselves and have nothing to lose.

        A rank is silent too during Python's own exit, and during a save that holds the GIL.
        """
        frozen = {
            neighbour: Activity(neighbour.pid, neighbour.own_threads, self._store_ports)
            for rank, neighbour in self.with_presence(Presence.SILENT).items()
            if neighbour.pid and rank in ranks and not neighbour.left_in_order()
        }
        for activity in frozen.values():
            activity.work_and_data()
        time.sleep(_WRITING_LOOK if frozen else 0)
        for neighbour, activity in frozen.items():
            has_worked, has_moved_data = activity.work_and_data()
            is_doomed = neighbour.got_sigterm() or (
                self._launcher_stops_all and neighbour.snapshot().notes_sigterm
            )
            may_save = has_moved_data or (not is_doomed and (has_worked or neighbour.may_go_on()))
            if not may_save and neighbour.presence() == Presence.SILENT:
                neighbour.send(signal.SIGKILL)

    def close(self) -> None:
        with self._lock:
            for neighbour in self._known.values():
                neighbour.close()
            self._known, self._unseen = {}, set()
