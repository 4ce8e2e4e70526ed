"""What `safedist doctor` sees of a host's health: the same evidence that a report draws on."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, field
from typing import List

from ..._base.settings import STARTED_IN
from ..._base.text import plural
from ..._base.timing import CLOCK
from ..._core.evidence import signs
from ..._core.evidence.signs import Sign
from ..machine import probe_resources
from ..machine.describe_signs import describe_sign, describe_use
from ..machine.probe_devices import CpuThrottling, Ports
from ..machine.probe_gpus import GpuName, Gpus
from ..machine.probe_resources import NEARLY_FULL
from .checkin import Problem


@dataclass
class Health:
    """What was read on one host, in words, and what is amiss there."""

    readings: List[str] = field(default_factory=list)
    problems: List[Problem] = field(default_factory=list)


class HealthCheck:
    """Follows the devices during doctor's trials. Making it and `finish` may both hang."""

    def __init__(self, report_root: str, gpus_in_use: list[str]) -> None:
        """`gpus_in_use` are named as in CUDA_VISIBLE_DEVICES."""
        self._folders = [STARTED_IN, report_root, tempfile.gettempdir()]
        self._gpus = Gpus(counts_earlier_errors=True)
        self._gpus_in_use = [self._gpus.identify(GpuName(name)) for name in gpus_in_use]
        self._ports, self._cpu = Ports(), CpuThrottling()

    def finish(self) -> Health:
        followed = [*probe_resources.memory_gauges(), *probe_resources.disk_gauges(self._folders)]
        used = [reading for gauge in followed if (reading := gauge.reading()).limit]
        found = [sign for sign in used if sign.value >= NEARLY_FULL * sign.limit]
        now = CLOCK.now()
        found += [*self._gpus.signs(now), *self._ports.signs(now), *self._cpu.signs()]
        self._gpus.close()
        readings = [*map(describe_use, used), self._on_gpus(), self._on_ports()]
        return Health(readings, list(map(self._problem, found)))

    def _on_gpus(self) -> str:
        if self._gpus.count:
            return f"NVML shows {plural(self._gpus.count, 'GPU')}"
        hint = ": `pip install nvidia-ml-py` shows their faults" if self._gpus_in_use else ""
        return f"NVML shows no GPU{hint}"

    def _on_ports(self) -> str:
        ports = self._ports
        if not ports.count:
            return "there is no InfiniBand port"
        return f"{len(ports.active)} of {plural(ports.count, 'InfiniBand port')} are active"

    def _problem(self, sign: Sign) -> Problem:
        found = describe_sign(sign)
        if sign.is_about_gpu:
            is_in_use = any(sign.is_about(*gpu) for gpu in self._gpus_in_use)
            # A GPU can go on working after an ECC error, and while its reset is due.
            is_fatal = sign.is_gpu_fault and sign.kind not in (signs.ECC, signs.NEEDS_RECOVERY)
            is_broken = is_in_use and (is_fatal or sign.kind == signs.REMAP_FAILED)
            why = "A job on that GPU may fail or be slow."
            return Problem("gpus", is_broken, found, why, "Show the admins `nvidia-smi -q`.")
        if sign.kind in (signs.MEMORY, signs.DISK):
            return Problem(sign.kind, False, found, "A job may run out of it.", "Free some.")
        if sign.kind == signs.CPU_THROTTLED:
            return Problem("cpu", False, found, "That slows the job.", "Ask for more CPUs.")
        why = "Collectives over that port may stall."
        return Problem("infiniband", False, found, why, "Show the admins `ibstat`.")
