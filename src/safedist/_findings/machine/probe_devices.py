"""The signs that are read on demand: those of GPUs, InfiniBand ports, the CPU limit and NCCL."""

from __future__ import annotations

import glob
import json
import os
import re
import socket
import threading
from pathlib import PurePosixPath
from typing import Any

from ..._base.timing import CLOCK
from ..._core.evidence import signs
from ..._core.evidence.signs import Sign
from ..._system.proc import procfs
from .probe_gpus import GpuName, Gpus

_DOWNED = "link_downed"
#: port_xmit_wait and port_xmit_discards are left out, since congestion raises them.
_COUNTERS = (_DOWNED, "link_error_recovery", "symbol_error", "port_rcv_errors")

#: The share of periods in which the CPU limit must bite. Most jobs reach theirs now and then.
_MOSTLY = 0.5
_FEWEST_PERIODS = 20

#: Where RAS, which is NCCL's own monitor, usually listens.
RAS_ADDRESS = "localhost:28028"
#: RAS waits one second for the other hosts. The JSON form needs NCCL 2.28.7.
_RAS_REQUEST = b"TIMEOUT 1\nSET FORMAT json\nSTATUS\n"
RAS_PATIENCE = 1.5
_LONGEST_ANSWER = 64 << 20
#: NCCL 2.28 leaves out a comma in the entry of each missing rank.
_LOST_COMMA = re.compile(rb'("nvml_dev": -?\d+)(?=\s+"status")')


class Devices:
    """Owns the three readers below, and lets one thread at a time at each. Any call may hang."""

    def __init__(self) -> None:
        self._gpus: Gpus | None = None
        self._ports: Ports | None = None
        self._cpu: CpuThrottling | None = None
        self._gpu_lock, self._port_lock = threading.Lock(), threading.Lock()

    @property
    def is_empty(self) -> bool:
        return self._cpu is None and not (self._gpus and self._gpus.count)

    def follow_gpus(self) -> None:
        """Begin to listen for Xids. NVML keeps none from before this."""
        with self._gpu_lock:
            self._gpus = self._gpus or Gpus()

    def follow_host(self) -> None:
        self._ports, self._cpu = Ports(), CpuThrottling()

    def host_signs(self) -> list[Sign]:
        with self._port_lock:
            found = self._ports.signs(CLOCK.now()) if self._ports else []
        return found + (self._cpu.signs() if self._cpu else [])

    def gpu_signs(self) -> list[Sign]:
        with self._gpu_lock:
            return self._gpus.signs(CLOCK.now()) if self._gpus else []

    def has_new_fault(self, own: GpuName) -> bool:
        """Call this every few seconds: NVML does not say when a fault came."""
        with self._gpu_lock:
            return self._gpus is not None and self._gpus.has_new_fault(CLOCK.now(), own)

    def identify(self, gpu: GpuName) -> GpuName:
        with self._gpu_lock:
            return self._gpus.identify(gpu) if self._gpus else gpu

    def is_gpu_busy(self, gpu: GpuName) -> bool:
        with self._gpu_lock:
            return self._gpus is not None and self._gpus.is_busy(gpu)

    def close(self) -> None:
        with self._gpu_lock:
            if self._gpus is not None:
                self._gpus.close()


class Ports:
    """Owns the counters of the ports that were active at the start. One thread at a time calls it.

    The counters are totals of the whole host, so only a rise says anything of this job.
    """

    def __init__(self, root: str = "") -> None:
        folders = sorted(glob.glob(f"{glob.escape(root)}/sys/class/infiniband/*/ports/*"))
        self.count, self.active = len(folders), list(filter(_is_active, folders))
        self._at_start = {
            (folder, name): _counter(folder, name) for folder in self.active for name in _COUNTERS
        }
        #: For each counter that has risen: by how much, and when that was first seen.
        self._rises: dict[tuple[str, str], tuple[int, float]] = {}

    def signs(self, now: float) -> list[Sign]:
        down = [folder for folder in self.active if not _is_active(folder)]
        found = [Sign(signs.LINK_DOWN, _name(folder)) for folder in down]
        for (folder, name), before in self._at_start.items():
            if before is None or (rise := (_counter(folder, name) or 0) - before) <= 0:
                continue
            if rise != self._rises.get((folder, name), (0, now))[0]:
                self._rises[folder, name] = rise, now
            age = now - self._rises[folder, name][1]
            if name != _DOWNED:
                found.append(Sign(signs.LINK_ERRORS, _name(folder), rise, name))
            elif folder not in down:
                found.append(Sign(signs.LINK_FLAPPED, _name(folder), rise, seconds_ago=age))
        return found


def _is_active(folder: str) -> bool:
    """Whether the port is up. Its state then reads as "4: ACTIVE"."""
    return "ACTIVE" in procfs.read(f"{folder}/state")


def _counter(folder: str, name: str) -> int | None:
    return procfs.read_number(f"{folder}/counters/{name}")


def _name(folder: str) -> str:
    """The name of the port, as NCCL_IB_HCA has it: "mlx5_0:1"."""
    path = PurePosixPath(folder)
    return f"{path.parent.parent.name}:{path.name}"


class CpuThrottling:
    """Tells how often the CPU limit has held the job back since this was made.

    Any thread may call it.
    """

    def __init__(self, root: str = "") -> None:
        files = (f"{folder}/cpu.stat" for folder in procfs.cgroup_folders("cpu", root))
        self._at_start = {file: procfs.read_table(file) for file in files}

    def signs(self) -> list[Sign]:
        for file, before in self._at_start.items():
            now = procfs.read_table(file)
            periods, throttled = (
                now.get(name, 0) - before.get(name, 0) for name in ("nr_periods", "nr_throttled")
            )
            if periods >= _FEWEST_PERIODS and throttled >= _MOSTLY * periods:
                return [Sign(signs.CPU_THROTTLED, value=100 * throttled // periods)]
        return []


def missing_ranks(address: str, rank: int, world_size: int) -> list[Sign]:
    """The ranks that NCCL misses. Empty unless this job's NCCL is at `address`, on this host."""
    try:
        answer = _LOST_COMMA.sub(rb"\1,", _ask_ras(address))
        communicators = json.loads(answer[answer.index(b"{") :])["communicators"]
        own = [c for c in communicators if _is_of_world(c, rank, world_size)]
        missing = [entry for communicator in own for entry in communicator["missing_ranks"]]
        return [sign for entry in missing if (sign := _sign_of(entry))]
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return []


def _ask_ras(address: str) -> bytes:
    host, _, port = address.rpartition(":")
    # NCCL reads a name as IPv4, and wants brackets around IPv6.
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    with socket.socket(family) as connection:
        connection.settimeout(RAS_PATIENCE)
        connection.bind((host.strip("[]"), 0))  # fails unless the address is this host's
        connection.connect((host.strip("[]"), int(port)))
        connection.sendall(_RAS_REQUEST)
        with connection.makefile("rb") as answer:
            return answer.read(_LONGEST_ANSWER)


def _is_of_world(communicator: dict[str, Any], rank: int, world_size: int) -> bool:
    """Whether the communicator is this job's, and holds all of its ranks.

    Jobs on one host share the port, and only a group of all ranks numbers them as the job does.
    """
    members = [(member["rank"], member["pid"]) for member in communicator["ranks"]]
    return communicator["size"] == world_size and (rank, os.getpid()) in members


def _sign_of(entry: dict[str, Any]) -> Sign | None:
    """None for a rank that answers, and is only missing since it destroyed its communicator."""
    status = entry["status"]
    if not status["considered_dead"] and not status["unresponsive"]:
        return None
    kind = signs.NCCL_DEAD if status["considered_dead"] else signs.NCCL_SILENT
    return Sign(kind, str(int(entry["rank"])), detail=str(entry["host"]))
