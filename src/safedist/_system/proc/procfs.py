"""What /proc says about a process and those below it. Without /proc, nothing is known."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
import time
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Collection, Iterable

from ..._core.evidence.obstacle import Process

# These remove shared memory and semaphores once their parent is gone, and then end.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_STATES = {"R": "running", "S": "asleep", "D": "blocked on I/O", "T": "stopped", "t": "stopped"}
#: Fields of /proc/PID/stat, counted from the state.
_PARENT, _GROUP, _STARTED = 1, 2, 19


def read(path: str) -> str:
    """Empty if the file cannot be read."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def read_number(path: str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None


def read_table(path: str) -> dict[str, int]:
    """The lines that have a name and a number, as in meminfo and memory.stat."""
    return {name: int(n) for name, n in re.findall(r"^(\w+):?\s+(\d+)", read(path), re.MULTILINE)}


def stat_fields(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def pid_space() -> str:
    """Processes that get the same text mean the same process by a pid."""
    try:
        return read("/proc/sys/kernel/random/boot_id").strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def started_at(pid: int = 0) -> float:
    """When that process or this one began, on the wall clock, and rather a little too late."""
    ticks, uptime = stat_fields(pid or os.getpid())[19:20], read("/proc/uptime").split()[:1]
    age = float(uptime[0]) - int(ticks[0]) / os.sysconf("SC_CLK_TCK") if ticks and uptime else 0
    return time.time() - age + 0.1


def environ_of(pid: int) -> dict[str, str]:
    """The variables with which it was started."""
    pairs = (entry.partition("=") for entry in read(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, _, value in pairs if name}


def has_library(pid: int, name: str) -> bool:
    return f"/{name}" in read(f"/proc/{pid}/maps")


def is_own(pid: int) -> bool:
    return read_table(f"/proc/{pid}/status").get("Uid") == os.getuid()


def is_asleep(pid: int, thread: int) -> bool:
    return read(f"/proc/{pid}/task/{thread}/stat").rpartition(")")[2][1:2] in ("S", "D")


def is_stopped(pid: int) -> bool:
    return stat_fields(pid)[:1] in (["T"], ["t"])


def is_running(pid: int) -> bool:
    return bool(read(f"/proc/{pid}/cmdline"))


def is_running_child(pid: int) -> bool:
    return is_running(pid) and stat_fields(pid)[1:2] == [str(os.getpid())]


def fatal_signal(pid: int) -> str:
    """The signal that ended a process, for as long as its parent has not collected it."""
    fields = stat_fields(pid)
    with contextlib.suppress(IndexError, ValueError):
        return signal.Signals(int(fields[49]) & 0x7F).name
    return ""


def state(pid: int) -> str:
    """What a process is doing, as far as the kernel says."""
    letter = "".join(stat_fields(pid)[:1])
    place = read(f"/proc/{pid}/wchan").strip("0")
    where = f" in {place}" if place and letter in "SD" else ""
    return _STATES.get(letter, "gone") + where


def sleeps_with_handler(pid: int, number: int) -> bool:
    """Whether the process is asleep, and catches that signal."""
    fields = dict(line.partition(":")[::2] for line in read(f"/proc/{pid}/status").splitlines())
    is_caught = int(fields.get("SigCgt", "0"), 16) >> (number - 1) & 1
    return bool(is_caught) and fields["State"].strip().startswith("S")


def main_thread_cpu() -> float | None:
    try:
        return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
    except (AttributeError, OSError):
        return None


def main_thread_is_asleep() -> bool:
    return stat_fields(os.getpid())[:1] == ["S"]


def cgroup_folders(controller: str, root: str = "") -> list[str]:
    """Where this process's cgroup and those above it may be, the innermost first.

    A container sees its own cgroup as the root; SLURM limits a folder above the task's.
    """
    lines = (line.split(":", 2) for line in read(f"{root}/proc/self/cgroup").splitlines())
    paths = {name: path for _, names, path in lines for name in names.split(",")}
    # Version 2 has one line without a name, which counts only if version 1 lacks the controller.
    name = controller if controller in paths else ""
    if name not in paths:
        return []
    own = PurePosixPath(paths[name])
    return [os.path.normpath(f"{root}/sys/fs/cgroup/{name}/{p}") for p in (own, *own.parents)]


def oom_counter() -> tuple[str, int] | None:
    """The file in which this process's cgroup counts out-of-memory kills, and the count now."""
    for folder in cgroup_folders("memory"):
        for file in (f"{folder}/memory.events", f"{folder}/memory.oom_control"):
            if (count := oom_kills(file)) is not None:
                return file, count
    return None


def oom_kills(file: str) -> int | None:
    match = re.search(r"^oom_kill (\d+)", read(file), re.MULTILINE)
    return int(match.group(1)) if match else None


def memory_use(pid: int) -> dict[str, str]:
    names = {"VmRSS": "resident", "VmHWM": "peak", "MemAvailable": "host_available"}
    lines = (read(f"/proc/{pid}/status") + read("/proc/meminfo")).splitlines()
    pairs = (line.split()[:2] for line in lines if line.partition(":")[0] in names)
    return {names[key[:-1]]: f"{int(kib) // 1024}MiB" for key, kib in pairs}


def descendants(pids: Iterable[int], session: int | None = None) -> dict[int, list[int]]:
    """Those of each of `pids`. With `session`, only as far as they are in it."""
    children = defaultdict(list)
    with contextlib.suppress(OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            fields = stat_fields(pid)
            if fields and session in (None, int(fields[3])):
                children[int(fields[1])].append(pid)
    families = {pid: list(children[pid]) for pid in pids}
    for family in families.values():
        for pid in family:
            family += children[pid]
    return families


def runs_or_awaits_disk(pid: int) -> bool:
    return stat_fields(pid)[:1] in (["R"], ["D"])


def kill_descendants(only: Collection[int] | None = None) -> None:
    """End workers and pools. A child that began a session of its own is meant to outlive us."""
    for pid in descendants([os.getpid()], os.getsid(0))[os.getpid()]:
        is_cleaner = any(name in read(f"/proc/{pid}/cmdline") for name in _CLEANERS)
        if not is_cleaner and (only is None or pid in only):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def numbers_in(folder: str) -> list[int]:
    try:
        return sorted(map(int, filter(str.isdigit, os.listdir(folder))))
    except OSError:
        return []


def process(pid: int) -> Process | None:
    """Not from /proc/PID/cmdline, which hangs with a process that faults on a dead mount."""
    fields = stat_fields(pid)
    if not fields or fields[0] == "Z":
        return None
    return Process(pid, read(f"/proc/{pid}/comm").strip(), parent=int(fields[1]))


def trees(roots: list[int]) -> dict[int, list[int]]:
    """For each of `roots`, itself and its descendants, with parents before their children."""
    children = defaultdict(list)
    for pid in numbers_in("/proc"):
        if fields := stat_fields(pid):
            children[int(fields[1])].append(pid)
    found = {root: [root] for root in roots}
    for tree in found.values():
        for pid in tree:
            tree += children.pop(pid, [])
    return found


def orphans_of(pid: int) -> list[int]:
    """What it has started with `command &`: no longer below it, but still in its process group.

    A launcher ends that whole group.
    """
    stats = {other: fields for other in numbers_in("/proc") if (fields := stat_fields(other))}
    own = stats.get(pid)
    group = {other for other, fields in stats.items() if own and fields[_GROUP] == own[_GROUP]}
    return [
        other
        for other in group - {pid}
        if int(stats[other][_PARENT]) not in group
        if int(stats[other][_STARTED]) > int(stats[pid][_STARTED])
    ]


def is_in_tree(pid: int, root: int) -> bool:
    while pid != root and (found := process(pid)):
        pid = found.parent
    return pid == root


def is_cleaner(pid: int) -> bool:
    """Whether it removes shared memory once its parent is gone. This can hang on a dead mount."""
    return any(name in read(f"/proc/{pid}/cmdline") for name in _CLEANERS)


def catches(pid: int, number: int) -> bool:
    caught = re.search(r"SigCgt:\s*(\w+)", read(f"/proc/{pid}/status"))
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def kill_tree(root: int) -> None:
    """Parents go first, so that none reacts. A child with a session of its own is meant to stay."""
    session = stat_fields(root)[3:4]
    for pid in [pid for pid in trees([root])[root] if stat_fields(pid)[3:4] == session]:
        if pid == root or stat_fields(pid)[:1] == ["D"] or not is_cleaner(pid):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def threads_of(pid: int) -> list[int]:
    return numbers_in(f"/proc/{pid}/task")
