"""Following what can run out on this host, to say so before it does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections import Counter, deque
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

from ..._core.evidence import signs
from ..._core.evidence.signs import Grower, Sign
from ..._system.proc import procfs
from ..._system.torch_text.errors import WORKER_NAME

#: Below this share of the limit, a cache that is still filling looks the same as a leak.
NEARLY_FULL = 0.9
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 2048
#: A trend is trusted for this many times as long as it has been seen.
_REACH = 4


class Trend:
    """Owns the recent samples of one resource. Only the thread that takes them calls it."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._used: deque[int] = deque(maxlen=_MOST_SAMPLES)

    def add(self, now: float, used: int) -> None:
        self._times.append(now)
        self._used.append(used)

    def rate_towards(self, limit: int) -> float:
        """The growth in a second, if that will soon reach `limit`. Otherwise 0."""
        if not self._used or not 0 < NEARLY_FULL * limit <= self._used[-1]:
            return 0.0
        times, used, count = list(self._times), list(self._used), _FEWEST_SAMPLES
        # A leak at each step shows in the last few samples, and one at each epoch only in many.
        while count <= len(used):
            is_new_high = used[-1] > max(used[: -count // 4])
            if is_new_high and (rate := _steady_rate(times[-count:], used[-count:], limit)):
                return rate
            count *= 2
        return 0.0


def _steady_rate(times: Sequence[float], used: Sequence[int], limit: int) -> float:
    """The growth in a second, if it is steady and will soon reach `limit`. Otherwise 0.

    It compares the lowest points of four quarters, which no spike can move.
    """
    quarter, left = len(used) // 4, limit - used[-1]
    floors = [min(used[start : start + quarter]) for start in range(0, len(used), quarter)]
    rises = [later - earlier for earlier, later in zip(floors, floors[1:])]
    # One jump is an allocation, and no trend.
    if min(rises) <= 0 or max(rises) > 3 * min(rises):
        return 0.0
    # Where each rise is smaller than the last, all that are still to come have a finite sum.
    ratio = math.sqrt(rises[-1] / rises[0])
    if ratio < 1 and rises[-1] * ratio / (1 - ratio) < left + used[-1] - floors[-1]:
        return 0.0
    seconds = times[-quarter] - times[0]
    rate = sum(rises) / seconds
    return rate if left <= rate * _REACH * seconds else 0.0


with contextlib.suppress(ImportError):  # without it, no job is watched
    import resource

SHARED_MEMORY = "/dev/shm"

#: Weighing processes takes a while, so it is done only at these shares of the limit.
_FIRST_AT, _STEP = 0.7, 0.05
#: The growth, as a share of the limit, from which it can be told who grows.
_ENOUGH_GROWTH = 0.03
#: Seconds for which a shortage is kept after the resource was last nearly full.
_REMEMBERED_FOR = 120.0


class Gauge(NamedTuple):
    """One resource. `read` gives what is in use and the limit, which is 0 if there is none."""

    kind: str
    subject: str
    read: Callable[[], tuple[int, int]]

    def reading(self) -> Sign:
        used, limit = 0, 0
        with contextlib.suppress(OSError):
            used, limit = self.read()
        return Sign(self.kind, self.subject, used, limit=limit)


def memory_gauges(root: str = "") -> list[Gauge]:
    """The memory of the host and of the tightest cgroup, without the page cache, which yields."""

    def of_host() -> tuple[int, int]:
        info = procfs.read_table(f"{root}/proc/meminfo")
        total = info.get("MemTotal", 0)
        return (total - info.get("MemAvailable", total)) << 10, total << 10

    host = Gauge(signs.MEMORY, "host", of_host)
    folders = procfs.cgroup_folders("memory", root)
    # Of equal limits the outermost is reached first, since it counts the most processes.
    tightest = min(reversed(folders), key=lambda f: _memory_limit(f) or float("inf"), default="")
    if not tightest or not 0 < _memory_limit(tightest) < of_host()[1]:
        return [host]

    def of_cgroup() -> tuple[int, int]:
        stat = procfs.read_table(f"{tightest}/memory.stat")
        names = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")
        return sum(stat.get(name, 0) for name in names), _memory_limit(tightest)

    return [Gauge(signs.MEMORY, "cgroup", of_cgroup), host]


def shared_memory_gauge() -> Gauge:
    return Gauge(signs.SHARED_MEMORY, SHARED_MEMORY, lambda: _space(SHARED_MEMORY))


def disk_gauges(folders: Iterable[str]) -> list[Gauge]:
    """A gauge for each file system that has one of `folders`, or will. A dead mount hangs it."""
    by_device: dict[int, str] = {}
    for folder in map(os.path.abspath, folders):
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        by_device.setdefault(os.stat(folder).st_dev, folder)
    return [Gauge(signs.DISK, f, functools.partial(_space, f)) for f in by_device.values()]


def files_gauge(rank: int) -> Gauge:
    def read() -> tuple[int, int]:
        # From Linux 6.2 the folder's size is the count, and listing it can be spared.
        count = os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))
        return count, max(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 0)

    return Gauge(signs.FILES, str(rank), read)


def _memory_limit(folder: str) -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    return next(filter(None, (procfs.read_number(f"{folder}/{name}") for name in names)), 0)


def _space(folder: str) -> tuple[int, int]:
    """The bytes in use and in all. Blocks that only root may use count as in use."""
    status = os.statvfs(folder)
    return (status.f_blocks - status.f_bavail) * status.f_frsize, status.f_blocks * status.f_frsize


class Forecast:
    """Owns a trend for each of its gauges. One thread calls `step`, and any may read `signs`."""

    def __init__(self, gauges: Sequence[Gauge], pids: Callable[[], Mapping[int, int]]) -> None:
        self._followed = [(gauge, Trend(), Growers(pids)) for gauge in gauges]
        #: How each resource was seen to run out, and when it was last nearly full.
        self._shortages: dict[Gauge, Sign] = {}
        self._short_at: dict[Gauge, float] = {}
        self.signs: list[Sign] = []

    def step(self, now: float) -> None:
        for gauge, trend, growers in self._followed:
            reading, is_memory = gauge.reading(), gauge.kind == signs.MEMORY
            trend.add(now, reading.value)
            if is_memory and reading.limit:
                growers.note(reading)
            if gauge in self._shortages:
                # A kill frees the memory a moment before the report is written.
                is_short = reading.value >= NEARLY_FULL * reading.limit
                self._short_at[gauge] = now if is_short else self._short_at[gauge]
                if now - self._short_at[gauge] > _REMEMBERED_FOR:
                    del self._shortages[gauge]
            elif rate := trend.rate_towards(reading.limit):
                sign = dataclasses.replace(reading, per_second=rate)
                sign.grower = growers.find(sign) if is_memory else None
                self._shortages[gauge], self._short_at[gauge] = sign, now
        self.signs = list(self._shortages.values())


class Growers:
    """Finds which of the job's processes grows. Only the thread that samples calls it."""

    def __init__(self, pids: Callable[[], Mapping[int, int]]) -> None:
        """`pids` gives the pid of each rank on this host."""
        self._pids = pids
        self._earlier: list[tuple[int, Counter[tuple[int, str]]]] = []

    def note(self, reading: Sign) -> None:
        """Weigh the job's processes, if use has grown by a step since the last time."""
        last = self._earlier[-1][0] if self._earlier else 0
        if reading.value >= max(_FIRST_AT * reading.limit, last + _STEP * reading.limit):
            self._earlier.append((reading.value, self._sizes()))

    def find(self, reading: Sign) -> Grower | None:
        """The part of the job that has grown most. None if the job does not account for it."""
        for used, before in reversed(self._earlier):
            growth = reading.value - used
            if growth >= _ENOUGH_GROWTH * reading.limit:
                grown = self._sizes() - before
                if sum(grown.values()) < growth / 2:
                    return None
                (((rank, part), amount),) = grown.most_common(1)
                return Grower(rank, part, reading.per_second * min(amount / growth, 1.0))
        return None

    def _sizes(self) -> Counter[tuple[int, str]]:
        pids = self._pids()
        sizes: Counter[tuple[int, str]] = Counter()
        families = procfs.trees(pids.values())
        for rank, pid in pids.items():
            sizes[rank, signs.RANK_ITSELF] = _size(pid)
            for child in families[pid][1:]:
                is_loader = procfs.read(f"/proc/{child}/comm").strip() == WORKER_NAME
                sizes[rank, signs.LOADER_WORKERS if is_loader else signs.CHILDREN] += _size(child)
        return sizes


def _size(pid: int) -> int:
    """The bytes of a process, as Pss: a worker that copies its parent's pages keeps its Rss."""
    sizes = procfs.read_table(f"/proc/{pid}/smaps_rollup")
    if "Pss_Anon" in sizes:
        return (sizes["Pss_Anon"] + sizes.get("Pss_Shmem", 0)) << 10
    return sizes.get("Pss", 0) << 10
