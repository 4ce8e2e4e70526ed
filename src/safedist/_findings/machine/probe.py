"""One rank's view of its host, followed while the job runs and put into its snapshots."""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
import threading
from typing import Callable, Mapping

from ..._base.background import Background, start_thread
from ..._base.log import log
from ..._base.settings import STARTED_IN
from ..._base.timing import CLOCK
from ..._core.evidence.signs import Sign
from ..._core.snapshot import Snapshot
from ..._record.calls.recorder import Recorder
from ..._record.observer import Observer
from ..._system.boxes.neighbours import Neighbours
from ..._system.torch import cuda
from ..startup.probe_variables import nccl_setting
from . import probe_devices, probe_resources
from .probe_devices import Devices
from .probe_resources import Forecast

_PERIOD = 2.0
#: Asking a disk or a port may cost a call to a server or to firmware.
_SLOW_PERIOD = 20.0
#: A round waits no longer for this rank's evidence.
_PATIENCE = 0.4


class HostMonitor:
    """Owns the threads `machine` and, if it `follows_host`, `disks`. Either may hang without harm.

    Any thread may call its methods.
    """

    def __init__(
        self,
        *,
        rank: int,
        follows_host: bool,
        report_root: str,
        own_gpu: Callable[[], str],
        pids: Callable[[], Mapping[int, int]],
        background: Background,
        on_change: Callable[[str, list[Sign]], None],
        on_shortage: Callable[[Sign], None],
    ) -> None:
        """`on_change` gets this rank's GPU and all signs. `pids` are those of the host's ranks."""
        self._rank, self._follows_host, self._report_root = rank, follows_host, report_root
        self._own_gpu, self._pids, self._background = own_gpu, pids, background
        self._on_change, self._on_shortage = on_change, on_shortage
        self._devices, self._stopped = Devices(), threading.Event()
        self._gpu = ""
        #: By where they come from.
        self._signs: dict[str, list[Sign]] = {}
        self._announced: set[str] = set()
        self._lock = threading.Lock()

    def start(self) -> None:
        start_thread("machine", self._follow_memory)
        if self._follows_host:
            start_thread("disks", self._follow_disks)

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()

    def refresh(self, has_error: bool) -> None:
        """Read what is only read on demand. The disks are asked only after an exception."""
        probes = {}
        if not self._devices.is_empty:
            probes = {"GPUs": self._devices.gpu_signs, "ports": self._devices.host_signs}
        if has_error:
            probes["full disks"] = self._full_disks
        for source, probe in probes.items():
            task = functools.partial(self._read, source, probe)
            self._background.attempt(f"read the {source}", task, _PATIENCE)

    def is_gpu_busy(self) -> bool:
        """False without NVML. It hangs if the driver does."""
        return self._devices.is_gpu_busy(self._gpu)

    def _read(self, source: str, probe: Callable[[], list[Sign]]) -> None:
        with log.guard(f"read the {source}"):
            self._update(source, probe())

    def _follow_memory(self) -> None:
        with log.guard("follow this host's memory"):
            followed = [probe_resources.files_gauge(self._rank)]
            if self._follows_host:
                followed += [
                    *probe_resources.memory_gauges(),
                    probe_resources.shared_memory_gauge(),
                ]
            forecast = Forecast(followed, self._pids)
            while not self._stopped.is_set():
                self._note_gpu()
                self._step("memory", forecast)
                self._stopped.wait(_PERIOD)
            self._devices.close()

    def _follow_disks(self) -> None:
        with log.guard("follow this host's disks"):
            self._devices.follow_host()
            forecast = Forecast(self._disks(), self._pids)
            while not self._stopped.is_set():
                self._step("disks", forecast)
                self._devices.host_signs()  # so that it is known when a counter rose
                self._stopped.wait(_SLOW_PERIOD)

    def _note_gpu(self) -> None:
        """A script may choose its GPU after init."""
        if (gpu := self._own_gpu()) != self._gpu:
            with self._lock:
                self._gpu = gpu
                self._pass_on()
            with log.guard("follow this host's GPUs"):
                self._devices.follow_gpus()

    def _step(self, source: str, forecast: Forecast) -> None:
        forecast.step(CLOCK.now())
        self._update(source, forecast.signs)
        for sign in forecast.signs:
            if sign.kind not in self._announced and not self._stopped.is_set():
                self._announced.add(sign.kind)
                self._on_shortage(sign)

    def _update(self, source: str, signs: list[Sign]) -> None:
        with self._lock:
            if signs != self._signs.get(source, []):
                self._signs[source] = signs
                self._pass_on()

    def _pass_on(self) -> None:
        if not self._stopped.is_set():
            self._on_change(self._gpu, [sign for signs in self._signs.values() for sign in signs])

    def _disks(self) -> list[probe_resources.Gauge]:
        return probe_resources.disk_gauges([STARTED_IN, self._report_root, tempfile.gettempdir()])

    def _full_disks(self) -> list[Sign]:
        return [reading for gauge in self._disks() if (reading := gauge.reading()).is_full]


class MachineEvidence:
    """Owns the host's monitor. Any thread may call it, and none waits long for it."""

    def __init__(
        self,
        *,
        observer: Observer,
        neighbours: Neighbours,
        recorder: Recorder,
        background: Background,
        world_size: int,
        first_gpu: int | None,
        follows_host: bool,
        report_root: str,
    ) -> None:
        """`first_gpu` is the one that init has chosen."""
        self._observer, self._neighbours, self._recorder = observer, neighbours, recorder
        self._background, self._world_size, self._first_gpu = background, world_size, first_gpu
        self._rank = observer.status.rank
        #: Runs on a thread of the monitor's.
        self.on_shortage: Callable[[Sign], None] = lambda sign: None
        self.monitor = HostMonitor(
            rank=self._rank,
            follows_host=follows_host,
            report_root=report_root,
            own_gpu=self._own_gpu,
            pids=self._pids,
            background=background,
            on_change=observer.note_machine,
            on_shortage=lambda sign: self.on_shortage(sign),
        )

    def refresh(self) -> None:
        """Before a snapshot that will be judged."""
        error = self._observer.status.error or self._recorder.handled.during(self._recorder.latest)
        self.monitor.refresh(has_error=error is not None and not error.echo)

    def final_state(self) -> Snapshot:
        if self._observer.status.error:
            self.refresh()
        return self._observer.snapshot()

    def with_nccls_view(self, own: Snapshot) -> Snapshot:
        """Only for a job that has failed, where the store has not shown who is at fault."""
        if not self._recorder.groups.has_device_group():
            return own
        found: list[Sign] = []

        def ask() -> None:
            if nccl_setting(os.environ, "NCCL_RAS_ENABLE")[0] != "0":
                address = (
                    nccl_setting(os.environ, "NCCL_RAS_ADDR")[0] or probe_devices.USUAL_ADDRESS
                )
                found.extend(probe_devices.missing_ranks(address, self._rank, self._world_size))

        self._background.attempt("ask NCCL", ask, probe_devices.PATIENCE)
        return dataclasses.replace(own, signs=[*own.signs, *found])

    def _own_gpu(self) -> str:
        in_use = self._recorder.groups.gpu_in_use()
        gpu = self._first_gpu if in_use is None else in_use
        return "" if gpu is None else cuda.host_name_of_gpu(gpu, os.environ)

    def _pids(self) -> dict[int, int]:
        others = {rank: n.pid for rank, n in self._neighbours.all().items() if n.pid}
        return {self._rank: os.getpid(), **others}
