"""A rank's threads and children, which may be at work although they use nothing now."""

from __future__ import annotations

import math
import os
import signal
from typing import Collection, NamedTuple, Sequence

from ..torch_text.frames import COMPILER_POOL, is_housekeeping_thread, is_logging_service
from . import descriptors, procfs, syscalls

_FILE_CALLS = ("write", "transfer", "open", "openat", "stat", "statat", "connect")
#: A process outside the job may hold the lock, and let go of it at any time.
_LOCK_CALLS = ("flock", "fcntl")
#: A process that reads from one of these waits for the rank, for another child or for a person.
_PASSIVE = ("pipe:", "/dev/", "anon_inode:[eventfd]", "anon_inode:[pidfd]", "anon_inode:inotify")
_BLOCKS_ALL_SIGNALS = "SigBlk:\tfffffffe7ffbfeff"
#: A driver's threads block all signals too, and wake within this many seconds. A timer that is
#: overlooked for its last moments still fires before the rank counts as quiet.
_LONGEST_POLL = 1.0


def started_by_rank(left_out: Collection[int]) -> dict[int, str]:
    """The processes' names by pid, less `left_out`, helpers that save nothing, and all below."""
    rank = os.getpid()
    return _below([rank, *procfs.companions_of(rank)], left_out, rank)


def beside_ranks(starter: int, ranks: Collection[int]) -> dict[int, str]:
    """As `started_by_rank`, for the process that has started `ranks`, and its other children."""
    return _below([starter], ranks, top=None)


def _below(roots: Sequence[int], left_out: Collection[int], top: int | None) -> dict[int, str]:
    """The trees of `roots`. `top` is not given itself, but its children are."""
    found = {}
    for pid in (pid for tree in procfs.trees(roots).values() for pid in tree if pid != top):
        process = procfs.process(pid)
        is_below = process and (pid in roots or process.parent == top or process.parent in found)
        if process and is_below and pid not in left_out and not _is_helper(pid, process.name):
            found[pid] = process.name
    return found


def is_housekeeper(pid: int, name: str) -> bool:
    """Whether it is a logger's service, or cleans up shared memory. Neither is the job's work."""
    return is_logging_service(name) or procfs.is_cleaner(pid)


def _is_helper(pid: int, name: str) -> bool:
    return is_housekeeper(pid, name) or procfs.has_in_command(pid, COMPILER_POOL)


def awaits_next_batch(worker: int) -> bool:
    """Whether a DataLoader's worker polls its queue, and so is not in the script's dataset."""
    call = syscalls.syscall_of(worker, worker)
    if call is None:
        return True  # it runs, which is measured, or /proc does not say
    polled = call.awaited_descriptor() if call.name == "poll" else None
    return polled is not None and descriptors.target_of(worker, polled).startswith("pipe:")


class Child(NamedTuple):
    """A process that a rank has started, and what the rank knows of it."""

    pid: int
    #: Whether it gets the rank's requests over local sockets, as those of multiprocessing do.
    serves_rank: bool
    #: Whether its main thread only keeps time, as a manager's or an idle loader worker's does.
    only_polls: bool


def of_starter(pid: int, starter: int) -> Child:
    """A process of `beside_ranks`. The starter awaits the ranks, and a manager its next client."""
    calls = (syscalls.syscall_of(pid, thread) for thread in procfs.threads_of(pid))
    is_manager = any(call is not None and call.name == "accept" for call in calls)
    return Child(pid, serves_rank=True, only_polls=pid == starter or is_manager)


def seconds_until_child_goes_on(child: Child, ignored_ports: Collection[int]) -> float:
    """How soon a thread of it may go on without the rank. Infinite if none can."""
    # Another process's timer cannot be read. Filters such as sort catch the signal only to tidy up.
    main = syscalls.syscall_of(child.pid, child.pid)
    may_await_signal = child.serves_rank or main is None or main.name in ("pause", "sigwait")
    if may_await_signal and procfs.catches(child.pid, signal.SIGALRM):
        return 0.0
    threads = set(procfs.threads_of(child.pid)) - ({child.pid} if child.only_polls else set())
    free = (thread for thread in threads if _will_go_on(child, thread, ignored_ports))
    calls = (syscalls.syscall_of(child.pid, thread) for thread in free)
    return min((call.seconds_of_sleep_left() if call else 0.0 for call in calls), default=math.inf)


def seconds_until_script_goes_on(pid: int, thread: int) -> float:
    """How soon a thread of a script may go on by itself. In doubt, that is at any moment.

    Infinite if it waits with no limit for another thread, for a child or for a person.
    """
    call = syscalls.syscall_of(pid, thread)
    if call is None:
        return math.inf if procfs.is_stopped(pid) or not procfs.stat_of(pid, thread) else 0.0
    if call.has_timer:
        return call.seconds_of_sleep_left()
    descriptor = call.awaited_descriptor()
    source = "" if descriptor is None else descriptors.target_of(pid, descriptor)
    return math.inf if call.name in ("futex", "wait4") or source.startswith(_PASSIVE) else 0.0


def seconds_until_stack_dump() -> float:
    """Until the timer of `faulthandler.dump_traceback_later` writes its file. Infinite if unset.

    Python does not tell of that timer. Its thread blocks every signal, and has no name of its own.
    """
    pid = os.getpid()
    unnamed = procfs.read(f"/proc/{pid}/comm").strip()
    statuses = {t: procfs.read(f"/proc/{pid}/task/{t}/status") for t in procfs.threads_of(pid)}
    calls = (
        syscalls.syscall_of(pid, thread)
        for thread, status in statuses.items()
        if status.startswith(f"Name:\t{unnamed}\n") and _BLOCKS_ALL_SIGNALS in status
    )
    left = (call.seconds_until_deadline() for call in calls if call)
    return min((seconds for seconds in left if seconds > _LONGEST_POLL), default=math.inf)


def _will_go_on(child: Child, thread: int, ignored_ports: Collection[int]) -> bool:
    """Whether the thread runs, or waits for something that does not need the rank."""
    pid = child.pid
    call, stat = syscalls.syscall_of(pid, thread), procfs.stat_of(pid, thread)
    if stat is None or is_housekeeping_thread(stat.name):
        return False
    if call is None:
        may_wake = stat.state == "S" and syscalls.is_hidden(pid, thread)
        return stat.state in ("R", "D") or may_wake or syscalls.is_in_unknown_call(pid, thread)
    if child.serves_rank and _awaits_reader(call):
        return False
    if call.has_timer or call.name in (*_FILE_CALLS, *_LOCK_CALLS):
        return True
    if (descriptor := call.awaited_descriptor()) is None:
        return call.name in ("poll", "select", "epoll") and _has_own_connection(pid, ignored_ports)
    source = descriptors.target_of(pid, descriptor)
    if source.startswith("socket:"):
        return not child.serves_rank or descriptors.tcp_socket(pid, source, "") is not None
    return not source.startswith(_PASSIVE)


def _awaits_reader(call: syscalls.Syscall) -> bool:
    """Whether it writes to a full pipe, as to a queue. A reader of its output may be anyone."""
    descriptor = call.integer(0) if call.name == "write" else 0
    return descriptor > 2 and descriptors.target_of(call.pid, descriptor).startswith("pipe:")


def _has_own_connection(pid: int, ignored_ports: Collection[int]) -> bool:
    """Whether it has a connection that the rank lacks: an upload may be waiting for its server."""
    own = (descriptors.sockets_of(pid) or set()) - (descriptors.sockets_of(os.getpid()) or set())
    return bool(descriptors.bytes_moved(own, ignored_ports))
