"""The signs of this host that are read on demand: GPUs, InfiniBand and the CPU limit."""

from __future__ import annotations

import threading

from .._state.signs import Sign
from .._timing import CLOCK
from .cpu import CpuThrottling
from .gpus import Gpus
from .infiniband import Ports


class Devices:
    """Owns the probes, and lets one thread at a time at each. Every call may hang."""

    def __init__(self) -> None:
        self._gpus: Gpus | None = None
        self._ports: Ports | None = None
        self._cpu: CpuThrottling | None = None
        self._gpu_lock, self._port_lock = threading.Lock(), threading.Lock()

    @property
    def is_empty(self) -> bool:
        return self._cpu is None and not (self._gpus and self._gpus.count)

    def follow_gpus(self) -> None:
        """NVML keeps no Xid from before this."""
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
            return self._gpus.signs() if self._gpus else []

    def is_gpu_busy(self, name: str) -> bool:
        with self._gpu_lock:
            return self._gpus is not None and self._gpus.is_busy(name)

    def close(self) -> None:
        with self._gpu_lock:
            if self._gpus is not None:
                self._gpus.close()
