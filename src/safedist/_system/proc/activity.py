"""Whether a process and its descendants work, or only wait. Every doubt counts as work."""

from __future__ import annotations

import os
import time
from typing import Callable, Collection, Mapping, NamedTuple

from ..torch_text.frames import is_housekeeping_thread, is_logging_service
from . import descriptors, procfs, syscalls
from .procfs import read_table
from .syscalls import wakeups

TICK = 1 / os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 0.01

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


class Bytes(NamedTuple):
    """What went through read and write, and what went to or from a disk."""

    calls: int
    disk: int


class ThreadUsage(NamedTuple):
    is_ignored: bool
    state: str
    #: Seconds on a core, and seconds in the queue for one.
    cpu: float
    queued: float
    #: How often it was given a core.
    runs: int
    #: Whether the three above come from the scheduler. Otherwise they are rough or zero.
    is_exact: bool
    minor_faults: int
    moved: Bytes | None
    children: tuple[int, ...] | None


class ProcessUsage(NamedTuple):
    """Apart from `threads`, it includes the threads that have ended."""

    #: Whether it is a logger's helper, or below one.
    is_service: bool
    threads: dict[int, ThreadUsage]
    cpu: float
    major_faults: int
    #: Changes whenever it collects a child.
    collected: tuple[bytes, ...]
    #: Threads are read one by one while they run, so these are from before and after that.
    least_moved: Bytes | None
    most_moved: Bytes | None


def usage_of_tree(
    root: int,
    ignored_threads: Collection[int],
    earlier: Mapping[int, ProcessUsage],
    ignored_processes: Collection[int] = (),
) -> dict[int, ProcessUsage]:
    """Empty if `root` is gone. `earlier` saves reading about threads that have not run since."""
    found: dict[int, ProcessUsage] = {}
    pids = [root]
    for pid in pids:
        if pid in found or pid in ignored_processes:
            continue
        if not (usage := _process(pid, ignored_threads, earlier.get(pid), found)):
            continue
        found[pid] = usage
        lists = [thread.children for thread in usage.threads.values()]
        pids += [child for children in lists for child in children or ()]
        if pid == root and all(children is None for children in lists):
            pids += procfs.trees([root])[root]
    return found


def _process(
    pid: int,
    ignored: Collection[int],
    earlier: ProcessUsage | None,
    above: Mapping[int, ProcessUsage],
) -> ProcessUsage | None:
    name, fields = _stat(f"/proc/{pid}")
    if not fields:
        return None
    least, ids = _moved(f"/proc/{pid}"), procfs.threads_of(pid)
    # A thread that ends hands its children to another, which need not run for that.
    known = earlier.threads if earlier and earlier.threads.keys() == set(ids) else {}
    threads = {tid: _thread(pid, tid, tid in ignored, known.get(tid)) for tid in ids}
    parent = above.get(int(fields[1]))
    return ProcessUsage(
        is_service=parent is not None and (parent.is_service or is_logging_service(name)),
        threads={tid: thread for tid, thread in threads.items() if thread},
        cpu=_cpu(fields),
        major_faults=int(fields[9]),
        collected=(fields[8], fields[13], fields[14]),
        least_moved=least,
        most_moved=_moved(f"/proc/{pid}"),
    )


def _thread(pid: int, tid: int, is_ours: bool, earlier: ThreadUsage | None) -> ThreadUsage | None:
    folder = f"/proc/{pid}/task/{tid}"
    scheduled = (_read(f"{folder}/schedstat") or b"").split()
    name, fields = _stat(folder)
    if not fields:
        return None
    if is_exact := len(scheduled) == 3 and scheduled[2] != b"0":
        cpu, queued, runs = int(scheduled[0]) / 1e9, int(scheduled[1]) / 1e9, int(scheduled[2])
    else:
        cpu, queued, runs = _cpu(fields), 0.0, wakeups(pid, tid)
    state = fields[0].decode()
    if earlier and is_exact and (earlier.cpu, earlier.runs) == (cpu, runs) and earlier.state != "R":
        moved, children = earlier.moved, earlier.children
    else:
        moved, listed = _moved(folder), _read(f"{folder}/children")
        children = None if listed is None else tuple(map(int, listed.split()))
    is_ignored = is_ours or is_housekeeping_thread(name)
    faults = int(fields[7])
    return ThreadUsage(is_ignored, state, cpu, queued, runs, is_exact, faults, moved, children)


def _stat(folder: str) -> tuple[str, list[bytes]]:
    """The name, and the fields from the state on."""
    start, _, rest = (_read(f"{folder}/stat") or b"").rpartition(b")")
    return start.partition(b"(")[2].decode(errors="replace"), rest.split(None, 15)


def _cpu(fields: list[bytes]) -> float:
    return (int(fields[11]) + int(fields[12])) * TICK


def _moved(folder: str) -> Bytes | None:
    words = (_read(f"{folder}/io") or b"").split()
    if len(words) < 12:
        return None
    return Bytes(int(words[1]) + int(words[3]), int(words[9]) + int(words[11]))


def _read(path: str) -> bytes | None:
    """Several times as fast as `open`, which counts with hundreds of threads."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        data = part = os.read(descriptor, 4096)
        while len(part) > 2048:  # a long list comes a page at a time
            data += (part := os.read(descriptor, 4096))
        return data
    except OSError:
        return None
    finally:
        os.close(descriptor)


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
        """Since the previous call, and beyond the trickle of a polling loop. True on the first.

        `leeway` multiplies the bytes that pass for a trickle.
        """
        old, self._last = self._last, self._sample()
        new = self._last
        if not new.processes or new.processes.keys() != old.processes.keys():
            return True
        seconds, spinning = new.at - old.at, self._spinning_threads()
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

    def has_moved_data(self) -> bool:
        """As `has_worked`, for files and connections alone. Ask one object only one of the two."""
        old, self._last = self._last, self._sample()
        return self._has_moved_data_since(old)

    def work_and_data(self) -> tuple[bool, bool]:
        """The answers of `has_worked` and of `has_moved_data`, from one reading of /proc."""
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
        flushed = read_table("/proc/vmstat").get("nr_written") if is_blocked else None
        return _Sample(time.monotonic(), processes, traffic, flushed)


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
    """By the signs that need no sum over the threads."""
    if now.state == "t" or not now.runs:  # a debugger holds it, or the kernel counts nothing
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
    """The kernel's own threads do the writing for an fsync, which may sleep through all of it."""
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
    unseen = now.cpu - before.cpu - sum(used.values()) - 2 * TICK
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
