"""The kernel's counters for each thread of a process and of its descendants."""

from __future__ import annotations

import os
from typing import Collection, Mapping, NamedTuple

from .._torch_source.housekeeping import is_housekeeping_thread, is_logging_service
from . import family
from .syscalls import wakeups

TICK = 1 / os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 0.01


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
            pids += family.trees([root])[root]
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
    least, ids = _moved(f"/proc/{pid}"), family.threads_of(pid)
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
