"""Whether a process and its descendants work, or only wait. Every doubt counts as work."""

from __future__ import annotations

import os
from time import monotonic
from typing import Callable, Collection, NamedTuple

from . import descriptors, procfs, syscalls
from .usage import Bytes, ProcessUsage, ThreadUsage, usage_of_tree

# What a polling loop may use in a second.
_CPU = 0.04
_BYTES = 1024
_DISK_BYTES = 32 * 1024  # a short line in a log dirties a whole page
_MINOR_FAULTS = 100
#: On a crowded host a polling loop queues for a core too, but it sleeps for longer than that.
_RUNNABLE = 0.5
#: A logger's service samples the host and reports all the time, but it also fetches artifacts.
_SERVICE_CPU, _SERVICE_BYTES = 0.3, 32 * 1024
#: Pages that the host writes out in a second while a flush is getting somewhere.
_FLUSHED_PAGES = 256


class _Sample(NamedTuple):
    at: float
    processes: dict[int, ProcessUsage]
    #: For each process, the bytes of each connection. None where they cannot be counted.
    traffic: dict[int, dict[int, int] | None]
    #: Read only while a thread waits for a disk.
    flushed_pages: int | None


class Activity:
    """Follows one process tree. It reads only /proc and the kernel's socket statistics.

    `ignored_threads` gives kernel thread ids. Connections with an end on one of `ignored_ports`
    do not count. Of `spinning_threads`, which may be waiting at full speed, the CPU does not count.
    """

    def __init__(
        self,
        pid: int,
        ignored_threads: Callable[[], Collection[int]] = tuple,
        ignored_ports: Collection[int] = (),
        spinning_threads: Callable[[], Collection[int]] = tuple,
        ignored_processes: Collection[int] = (),
    ) -> None:
        self._pid, self._ignored_processes = pid, ignored_processes
        self._ignored_threads = ignored_threads
        self._ignored_ports = ignored_ports
        self._spinning_threads = spinning_threads
        self._last = _Sample(0.0, {}, {}, None)

    def has_worked(self, leeway: float = 1.0) -> bool:
        """Whether the tree has done more since the previous call than a polling loop does.

        True on the first call. `leeway` multiplies the bytes that pass for a trickle.
        """
        old, self._last = self._last, self._sample()
        new = self._last
        if not new.processes or new.processes.keys() != old.processes.keys():
            return True
        seconds, spinning = new.at - old.at, self._spinning_threads()
        # The sums for the loggers' services (True), and for all other processes (False).
        cpu = {False: 0.0, True: 0.0}
        moved = {False: 0, True: 0}
        for pid, now in new.processes.items():
            before = old.processes[pid]
            sent = _traffic_between(old.traffic[pid], new.traffic[pid])
            cpu[now.is_service] += _cpu_between(before, now, spinning)
            moved[now.is_service] += sent or 0
            if now.is_service:
                continue
            if _has_changed(before, now) or _connections(old, pid) != _connections(new, pid):
                return True
            for tid, thread in _counted(now).items():
                earlier = before.threads[tid]
                if thread.minor_faults - earlier.minor_faults > _MINOR_FAULTS * seconds:
                    return True
                if tid in spinning:
                    continue
                if _is_at_work(pid, tid, earlier, thread, seconds, sent is not None):
                    return True
                if thread.state == "D" and _is_flushing(pid, tid, old, new):
                    return True
            calls, disk = _bytes_between(before, now)
            moved[False] += calls
            if disk > _DISK_BYTES * seconds * leeway:
                return True
        return (
            cpu[False] > _CPU * seconds
            or moved[False] > _BYTES * seconds * leeway
            or cpu[True] > _SERVICE_CPU * seconds
            or moved[True] > _SERVICE_BYTES * seconds
        )

    def work_and_data(self) -> tuple[bool, bool]:
        """As `has_worked`, and then the same for files and connections alone."""
        old = self._last
        return self.has_worked(), self._has_moved_data_since(old)

    def _has_moved_data_since(self, old: _Sample) -> bool:
        new, moved = self._last, 0
        for pid in new.processes.keys() & old.processes.keys():
            if not new.processes[pid].is_service:
                moved += _bytes_between(old.processes[pid], new.processes[pid]).calls
                moved += _traffic_between(old.traffic[pid], new.traffic[pid]) or 0
                threads = _counted(new.processes[pid])
                if any(
                    t.state == "D" and _is_flushing(pid, i, old, new) for i, t in threads.items()
                ):
                    return True
        return moved > _BYTES * (new.at - old.at)

    def _sample(self) -> _Sample:
        ignored = set(self._ignored_threads())
        processes = usage_of_tree(self._pid, ignored, self._last.processes, self._ignored_processes)
        sockets = {pid: descriptors.sockets_of(pid) for pid in processes}
        inodes = {inode for own in sockets.values() for inode in own or ()}
        moved = descriptors.bytes_moved(inodes, self._ignored_ports)
        traffic = {
            pid: None if own is None or moved is None else {i: moved[i] for i in own & moved.keys()}
            for pid, own in sockets.items()
        }
        is_blocked = any(t.state == "D" for p in processes.values() for t in _counted(p).values())
        flushed = procfs.read_table("/proc/vmstat").get("nr_written") if is_blocked else None
        return _Sample(monotonic(), processes, traffic, flushed)


def can_measure() -> bool:
    """Whether the kernel counts CPU time, which is all that a sandbox such as gVisor shows."""
    own = procfs.stat_of(os.getpid())
    return own is not None and own.cpu > 0


def _counted(process: ProcessUsage) -> dict[int, ThreadUsage]:
    return {tid: thread for tid, thread in process.threads.items() if not thread.is_ignored}


def _connections(sample: _Sample, pid: int) -> set[int]:
    return set(sample.traffic[pid] or ())


def _has_changed(before: ProcessUsage, now: ProcessUsage) -> bool:
    """Whether a thread or a child came or went, or a page had to be fetched."""
    return (
        not now.threads
        or _counted(before).keys() != _counted(now).keys()
        or (before.collected, before.major_faults) != (now.collected, now.major_faults)
    )


def _is_at_work(
    pid: int, tid: int, before: ThreadUsage, now: ThreadUsage, seconds: float, sees_tcp: bool
) -> bool:
    """Whether one thread works, by the signs that need no sum over the threads."""
    if now.state == "t" or not (now.runs or can_measure()):  # "t": a debugger holds it
        return True
    if (before.cpu, before.runs) == (now.cpu, now.runs):
        return now.state == "R"  # it is starved
    return (
        not (sees_tcp and now.is_exact and before.moved and now.moved)
        or now.state == "D"
        or before.state == now.state == "R"  # time in the queue is counted only when it ends
        or now.cpu + now.queued - before.cpu - before.queued > _RUNNABLE * seconds
        or syscalls.may_be_transferring(pid, tid)
    )


def _is_flushing(pid: int, tid: int, old: _Sample, new: _Sample) -> bool:
    """Whether the thread may be in an fsync that is getting somewhere.

    The kernel's own threads do the writing, and the caller may sleep through all of it.
    """
    if old.flushed_pages is None or new.flushed_pages is None:
        return False
    if new.flushed_pages - old.flushed_pages <= _FLUSHED_PAGES * (new.at - old.at):
        return False
    call = syscalls.syscall_of(pid, tid)
    return call is None or call.name in ("write", "transfer")


def _traffic_between(before: dict[int, int] | None, now: dict[int, int] | None) -> int | None:
    if before is None or now is None:
        return None
    return sum(abs(count - before.get(inode, 0)) for inode, count in now.items())


def _cpu_between(before: ProcessUsage, now: ProcessUsage, spinning: Collection[int]) -> float:
    used = {
        tid: thread.cpu - (before.threads[tid].cpu if tid in before.threads else 0)
        for tid, thread in now.threads.items()
    }
    # Threads that came and went show only in the total, whose two parts are rounded to ticks.
    unseen = now.cpu - before.cpu - sum(used.values()) - 2 * procfs.CPU_TICK
    return sum(used[tid] for tid in _counted(now) if tid not in spinning) + max(unseen, 0)


def _bytes_between(before: ProcessUsage, now: ProcessUsage) -> Bytes:
    def growth(old: Bytes | None, new: Bytes | None, column: int) -> int:
        return new[column] - (old[column] if old else 0) if new else 0

    def total(column: int) -> int:
        earlier = {tid: thread.moved for tid, thread in before.threads.items()}
        moved = {tid: growth(earlier.get(tid), t.moved, column) for tid, t in now.threads.items()}
        unseen = growth(before.most_moved, now.least_moved, column) - sum(moved.values())
        return sum(moved[tid] for tid in _counted(now)) + max(unseen, 0)

    return Bytes(total(0), total(1))
