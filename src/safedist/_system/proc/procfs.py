"""What /proc says about a process and those below it, and killing them.

Nothing raises for a process that is gone or hidden, or without /proc: the answer is then empty.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import threading
import time
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Collection, Iterable

from ..._core.evidence.obstacle import Process

#: Seconds in one of the ticks in which /proc counts time.
CPU_TICK = 1 / os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 0.01
#: These programs remove shared memory and semaphores once their parent is gone, and then end.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_STATES = {"R": "running", "S": "asleep", "D": "blocked on I/O", "T": "stopped", "t": "stopped"}
_PAGE = 4096


# Files


def read_bytes(path: str, has_short_items: bool = False) -> bytes | None:
    """The whole file, or None if it cannot be read. It is several times as fast as `open`.

    The kernel fills each page with as many items as fit. So in a file that `has_short_items`, a
    half-empty page is all, which saves a system call for each of hundreds of threads.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        data = os.read(descriptor, _PAGE)
        if has_short_items and len(data) <= _PAGE // 2:
            return data
        pages = [data]
        while page := os.read(descriptor, _PAGE):
            pages.append(page)
        return b"".join(pages)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def read(path: str) -> str:
    """The file's text, which is empty if it cannot be read."""
    return (read_bytes(path) or b"").decode(sys.getfilesystemencoding(), "replace")


def read_number(path: str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None


def read_table(path: str) -> dict[str, int]:
    """The lines that have a name and a number, as in meminfo and memory.stat."""
    return {name: int(n) for name, n in re.findall(r"^(\w+):?\s+(\d+)", read(path), re.MULTILINE)}


def numbers_in(folder: str) -> list[int]:
    try:
        return sorted(map(int, filter(str.isdigit, os.listdir(folder))))
    except OSError:
        return []


# One process


class Stat:
    """The stat file of a process or a thread. A number is converted only when it is asked for."""

    __slots__ = ("_fields", "name", "state")

    def __init__(self, line: bytes) -> None:
        # The name may itself hold spaces and brackets.
        start, _, rest = line.rpartition(b")")
        self.name = start.partition(b"(")[2].decode(errors="replace")
        # Splitting all 50 fields would take longer, and the later ones are seldom needed.
        self._fields = rest.split(None, 15)
        #: R runs, S sleeps, D cannot be interrupted, T and t are stopped, and Z has ended.
        self.state = self._fields[0].decode()

    @property
    def parent(self) -> int:
        return int(self._fields[1])

    @property
    def group(self) -> int:
        return int(self._fields[2])

    @property
    def session(self) -> int:
        return int(self._fields[3])

    @property
    def flags(self) -> int:
        return int(self._fields[6])

    @property
    def minor_faults(self) -> int:
        return int(self._fields[7])

    @property
    def major_faults(self) -> int:
        return int(self._fields[9])

    @property
    def cpu(self) -> float:
        """Seconds on a core, in the program and in the kernel."""
        return (int(self._fields[11]) + int(self._fields[12])) * CPU_TICK

    @property
    def collected(self) -> tuple[bytes, ...]:
        """The faults and the time of the children that it has collected. Only for comparing."""
        return self._fields[8], self._fields[13], self._fields[14]

    @property
    def started(self) -> float:
        """Seconds from the host's boot to its start."""
        return self._later_field(19) * CPU_TICK

    @property
    def exit_status(self) -> int:
        """The status as waitpid gives it. 0 while it runs, and where the kernel does not say."""
        return self._later_field(49)

    def _later_field(self, index: int) -> int:
        fields = [*self._fields[:-1], *self._fields[-1].split()]
        return int(fields[index]) if index < len(fields) else 0


def stat_of(pid: int, thread: int | None = None) -> Stat | None:
    path = f"/proc/{pid}/stat" if thread is None else f"/proc/{pid}/task/{thread}/stat"
    line = read_bytes(path, has_short_items=True)
    return Stat(line) if line else None


def _state_of(pid: int, thread: int | None = None) -> str:
    stat = stat_of(pid, thread)
    return stat.state if stat else ""


def process(pid: int) -> Process | None:
    """None once it has ended. The name is not cmdline's, which can hang on a dead mount."""
    stat = stat_of(pid)
    if stat is None or stat.state == "Z":
        return None
    return Process(pid, stat.name.strip(), parent=stat.parent)


def threads_of(pid: int) -> list[int]:
    return numbers_in(f"/proc/{pid}/task")


def pid_space() -> str:
    """Processes that get the same text mean the same process by a pid."""
    try:
        return read("/proc/sys/kernel/random/boot_id").strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def started_at(pid: int = 0) -> float:
    """When that process or this one began, on the wall clock, and rather a little too late."""
    stat, uptime = stat_of(pid or os.getpid()), read("/proc/uptime").split()
    age = float(uptime[0]) - stat.started if stat and uptime else 0
    return time.time() - age + 0.1


def environ_of(pid: int) -> dict[str, str]:
    """The variables with which the process was started."""
    pairs = (entry.partition("=") for entry in read(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, _, value in pairs if name}


def has_library(pid: int, name: str) -> bool:
    return f"/{name}" in read(f"/proc/{pid}/maps")


def is_own(pid: int) -> bool:
    return read_table(f"/proc/{pid}/status").get("Uid") == os.getuid()


def is_running(pid: int) -> bool:
    return bool(read(f"/proc/{pid}/cmdline"))


def is_running_child(pid: int) -> bool:
    stat = stat_of(pid) if is_running(pid) else None
    return stat is not None and stat.parent == os.getpid()


def is_asleep(pid: int, thread: int) -> bool:
    return _state_of(pid, thread) in ("S", "D")


def is_stopped(pid: int) -> bool:
    return _state_of(pid) in ("T", "t")


def state(pid: int) -> str:
    """What a process is doing, in words, as far as the kernel says."""
    letter = _state_of(pid)
    place = read(f"/proc/{pid}/wchan").strip("0")
    where = f" in {place}" if place and letter in ("S", "D") else ""
    return _STATES.get(letter, "gone") + where


def fatal_signal(pid: int) -> str:
    """The signal that ended a process, for as long as its parent has not collected it."""
    stat = stat_of(pid)
    try:
        return signal.Signals(stat.exit_status & 0x7F).name if stat else ""
    except ValueError:
        return ""


def catches(pid: int, number: int) -> bool:
    """Whether the process has a handler for that signal."""
    caught = re.search(r"SigCgt:\s*(\w+)", read(f"/proc/{pid}/status"))
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)


def sleeps_with_handler(pid: int, number: int) -> bool:
    return catches(pid, number) and _state_of(pid) == "S"


def is_cleaner(pid: int) -> bool:
    """Whether the process is one that removes shared memory once its parent is gone."""
    return has_in_command(pid, _CLEANERS)


def has_in_command(pid: int, texts: Collection[str]) -> bool:
    """False in state D: reading cmdline hangs with a process that faults on a dead mount."""
    command = "" if _state_of(pid) == "D" else read(f"/proc/{pid}/cmdline")
    return any(text in command for text in texts)


def main_thread_cpu() -> float | None:
    try:
        return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))
    except (AttributeError, OSError):
        return None


def main_thread_is_asleep() -> bool:
    return _state_of(os.getpid()) == "S"


# Process trees


def trees(roots: Iterable[int], session: int | None = None) -> dict[int, list[int]]:
    """For each of `roots`, itself and its descendants, with parents before their children.

    With `session`, a branch ends before the first process that is not in that session.
    """
    children = defaultdict(list)
    for pid, stat in _all_stats().items():
        if session in (None, stat.session):
            children[stat.parent].append(pid)
    found = {root: [root] for root in roots}
    for root, tree in found.items():
        for pid in tree:
            # A pid that is reused while /proc is read could lead back to the root.
            tree += [child for child in children[pid] if child != root]
    return found


def is_in_tree(pid: int, root: int) -> bool:
    while pid != root and (found := process(pid)):
        pid = found.parent
    return pid == root


def companions_of(pid: int) -> list[int]:
    """The processes that a launcher would end along with this one, and that are not below it.

    They are in its process group: those that it has started with `command &`, and those that a
    wrapper script has started beside it. Only the root of each tree is given.
    """
    stats = _all_stats()
    if (own := stats.get(pid)) is None:
        return []
    group = {other: stat for other, stat in stats.items() if stat.group == own.group}
    line = [pid]
    while (parent := group[line[-1]].parent) in group:
        line.append(parent)
    # Only a shell that was itself started as the rank is a wrapper.
    wrappers = [above for above in line[1:] if "RANK" in environ_of(above)]
    return [
        other
        for other, stat in group.items()
        if other not in line
        if stat.parent in wrappers or (stat.parent not in group and stat.started > own.started)
    ]


def kill_tree(root: int, only: Collection[int] | None = None) -> None:
    """Kill `root` and its descendants, or `only` some of them, but never the calling process.

    Parents go first, so that none reacts. Cleaners stay, and so does a child that began a session
    of its own, which is meant to outlive its parent.
    """
    stat = stat_of(root)
    for pid in trees([root], stat.session)[root] if stat else [root]:
        is_wanted = pid != os.getpid() and (only is None or pid in only)
        if is_wanted and (pid == root or not is_cleaner(pid)):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def kill_descendants(only: Collection[int] | None = None) -> None:
    """End this process's workers and pools."""
    kill_tree(os.getpid(), only)


def _all_stats() -> dict[int, Stat]:
    return {pid: stat for pid in numbers_in("/proc") if (stat := stat_of(pid))}


# Memory and cgroups


def memory_use(pid: int) -> dict[str, str]:
    names = {"VmRSS": "resident", "VmHWM": "peak", "MemAvailable": "host_available"}
    lines = (read(f"/proc/{pid}/status") + read("/proc/meminfo")).splitlines()
    pairs = (line.split()[:2] for line in lines if line.partition(":")[0] in names)
    return {names[key[:-1]]: f"{int(kib) // 1024}MiB" for key, kib in pairs}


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
    return read_table(file).get("oom_kill")
