"""What each process and thread of a tree has used so far: time, page faults and bytes.

It is read again and again for hundreds of threads, so every system call counts.
"""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple

from ..torch_text.frames import is_housekeeping_thread, is_logging_service
from . import procfs, syscalls


class Bytes(NamedTuple):
    """What went through read and write, and what went to or from a disk."""

    calls: int
    disk: int


class ThreadUsage(NamedTuple):
    """One thread's totals. `moved` and `children` are None where the kernel does not say."""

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
    """A process's totals, which include its threads that have ended, and its live threads."""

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
    """The usage by pid, which is empty if `root` is gone.

    `earlier` saves reading about threads that have not run since.
    """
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
            pids += procfs.trees([root])[root]  # this kernel lists no children
    return found


def _process(
    pid: int,
    ignored: Collection[int],
    earlier: ProcessUsage | None,
    above: Mapping[int, ProcessUsage],
) -> ProcessUsage | None:
    if (stat := procfs.stat_of(pid)) is None:
        return None
    least, ids = _moved(f"/proc/{pid}"), procfs.threads_of(pid)
    # A thread that ends hands its children to another, which need not run for that.
    known = earlier.threads if earlier and earlier.threads.keys() == set(ids) else {}
    threads = {tid: _thread(pid, tid, tid in ignored, known.get(tid)) for tid in ids}
    parent = above.get(stat.parent)
    return ProcessUsage(
        is_service=parent is not None and (parent.is_service or is_logging_service(stat.name)),
        threads={tid: thread for tid, thread in threads.items() if thread},
        cpu=stat.cpu,
        major_faults=stat.major_faults,
        collected=stat.collected,
        least_moved=least,
        most_moved=_moved(f"/proc/{pid}"),
    )


def _thread(pid: int, tid: int, is_ours: bool, earlier: ThreadUsage | None) -> ThreadUsage | None:
    folder = f"/proc/{pid}/task/{tid}"
    scheduled = (procfs.read_bytes(f"{folder}/schedstat", has_short_items=True) or b"").split()
    if (stat := procfs.stat_of(pid, tid)) is None:
        return None
    if is_exact := len(scheduled) == 3 and scheduled[2] != b"0":
        cpu, queued, runs = int(scheduled[0]) / 1e9, int(scheduled[1]) / 1e9, int(scheduled[2])
    else:
        cpu, queued, runs = stat.cpu, 0.0, syscalls.wakeups(pid, tid)
    if earlier and is_exact and (earlier.cpu, earlier.runs) == (cpu, runs) and earlier.state != "R":
        moved, children = earlier.moved, earlier.children
    else:
        moved, children = _moved(folder), _children(folder)
    is_ignored = is_ours or is_housekeeping_thread(stat.name)
    return ThreadUsage(
        is_ignored, stat.state, cpu, queued, runs, is_exact, stat.minor_faults, moved, children
    )


def _moved(folder: str) -> Bytes | None:
    """The sum of rchar and wchar, and that of read_bytes and write_bytes."""
    words = (procfs.read_bytes(f"{folder}/io", has_short_items=True) or b"").split()
    if len(words) < 12:
        return None
    return Bytes(int(words[1]) + int(words[3]), int(words[9]) + int(words[11]))


def _children(folder: str) -> tuple[int, ...] | None:
    listed = procfs.read_bytes(f"{folder}/children", has_short_items=True)
    return None if listed is None else tuple(map(int, listed.split()))
