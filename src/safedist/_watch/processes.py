"""What /proc says about processes. Without /proc, nothing is known."""

from __future__ import annotations

import contextlib
import os
import signal
from collections import defaultdict

# These remove shared memory and semaphores once their parent is gone, and then end.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def pid_space() -> str:
    """Processes that get the same text mean the same process by a pid."""
    try:
        return _read("/proc/sys/kernel/random/boot_id").strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def is_running(pid: int) -> bool:
    return bool(_read(f"/proc/{pid}/cmdline"))


def fatal_signal(pid: int) -> str:
    """The signal that ended a process, for as long as its parent has not collected it."""
    fields = _stat(pid)
    with contextlib.suppress(IndexError, ValueError):
        return signal.Signals(int(fields[49]) & 0x7F).name
    return ""


def memory_use(pid: int) -> dict[str, str]:
    names = {"VmRSS": "resident", "VmHWM": "peak", "MemAvailable": "host_available"}
    lines = (_read(f"/proc/{pid}/status") + _read("/proc/meminfo")).splitlines()
    pairs = (line.split()[:2] for line in lines if line.partition(":")[0] in names)
    return {names[key[:-1]]: f"{int(kib) // 1024}MiB" for key, kib in pairs}


def kill_descendants() -> None:
    """End workers and pools. A child that began a session of its own is meant to outlive us."""
    children = defaultdict(list)
    session = str(os.getsid(0))
    with contextlib.suppress(OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            fields = _stat(pid)
            if fields[3:4] == [session]:
                children[int(fields[1])].append(pid)
    family = list(children[os.getpid()])
    for pid in family:
        family += children[pid]
    for pid in family:
        if not any(name in _read(f"/proc/{pid}/cmdline") for name in _CLEANERS):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
