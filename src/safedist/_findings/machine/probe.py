"""One rank's view of its host, followed while the job runs and put into its snapshots.

A rank that its GPU has killed cannot report that, so the other ranks of its node and the agent of
`safedist run` listen for it.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
import threading
from typing import Callable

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
from . import probe_disks, probe_resources
from .probe_devices import RAS_ADDRESS, RAS_PATIENCE, Devices, missing_ranks
from .probe_gpus import PERIOD, GpuName, GpuWork
from .probe_resources import Forecast

#: Seconds between two samples of disks and ports, which may cost a call to a server or to firmware.
_SLOW_PERIOD = 20.0
#: A round waits no longer for this rank's evidence.
_PATIENCE = 0.4


class MachineEvidence:
    """Owns the threads `machine` and, if it `follows_host`, `disks`. Either may hang without harm.

    It gives this rank's GPU and all signs to the observer. Any thread may call its methods.
    """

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
        """`first_gpu` is the GPU that init has chosen."""
        self._observer, self._neighbours, self._recorder = observer, neighbours, recorder
        self._background, self._world_size, self._first_gpu = background, world_size, first_gpu
        self._follows_host, self._report_root = follows_host, report_root
        self._rank = observer.status.rank
        #: Called once for each kind of resource that runs out, on one of the two threads.
        self.on_shortage: Callable[[Sign], None] = lambda sign: None
        self._devices, self._stopped = Devices(), threading.Event()
        #: This rank's GPU, as CUDA has it and as NVML does.
        self._cudas_gpu = self._gpu = GpuName()
        self._work = GpuWork()
        #: The latest signs of each source.
        self._signs: dict[str, list[Sign]] = {}
        self._announced: set[str] = set()
        self._lock = threading.Lock()

    def start(self) -> None:
        if self._first_gpu is not None:
            cuda.learn_uuid(self._first_gpu)
        start_thread("machine", self._follow_memory)
        if self._follows_host:
            start_thread("disks", self._follow_disks)

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()

    def refresh(self) -> None:
        """Before a snapshot is judged: read the devices, and after an exception the disks."""
        error = self._observer.status.error or self._recorder.handled.during(self._recorder.latest)
        probes = {}
        if not self._devices.is_empty:
            probes = {"GPUs": self._devices.gpu_signs, "ports": self._devices.host_signs}
        if error is not None and not error.echo:
            probes["failed disks"] = lambda: probe_disks.signs_after(error, self._disks())
        for source, probe in probes.items():
            task = functools.partial(self._read, source, probe)
            self._background.attempt(f"read the {source}", task, _PATIENCE)

    def final_state(self) -> Snapshot:
        if self._observer.status.error:
            self.refresh()
        return self._observer.snapshot()

    def with_nccls_view(self, own: Snapshot) -> Snapshot:
        """Add the ranks that NCCL misses, for a failure whose culprit the store has not shown."""
        if not self._recorder.groups.has_device_group():
            return own
        found: list[Sign] = []

        def ask() -> None:
            if nccl_setting(os.environ, "NCCL_RAS_ENABLE")[0] != "0":
                address = nccl_setting(os.environ, "NCCL_RAS_ADDR")[0] or RAS_ADDRESS
                found.extend(missing_ranks(address, self._rank, self._world_size))

        self._background.attempt("ask NCCL", ask, RAS_PATIENCE)
        return dataclasses.replace(own, signs=[*own.signs, *found])

    def is_gpu_busy(self) -> bool:
        """Whether this rank's GPU runs kernels. False without NVML. It hangs if the driver does."""
        return self._devices.is_gpu_busy(self._gpu)

    def _read(self, source: str, probe: Callable[[], list[Sign]]) -> None:
        with log.guard(f"read the {source}"):
            self._update(source, probe())

    def _follow_memory(self) -> None:
        with log.guard("follow this host's memory"):
            followed = [probe_resources.files_gauge(self._rank)]
            if self._follows_host:
                followed += probe_resources.memory_gauges()
                followed.append(probe_resources.shared_memory_gauge())
            forecast = Forecast(followed, self._pids)
            while not self._stopped.is_set():
                self._note_gpu()
                self._follow_faults()
                self._step("memory", forecast)
                self._stopped.wait(PERIOD)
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
        """Notice a change of this rank's GPU, since a script may choose it after init."""
        if (gpu := self._own_gpu()) != self._cudas_gpu:
            self._cudas_gpu = gpu
            self._name_gpu(GpuName(gpu.name))  # first, since NVML may hang
            with log.guard("follow this host's GPUs"):
                self._devices.follow_gpus()
                self._name_gpu(self._devices.identify(gpu))

    def _name_gpu(self, gpu: GpuName) -> None:
        with self._lock:
            self._gpu = gpu
            self._pass_on()

    def _follow_faults(self) -> None:
        """Give each fault its time, and from the first one on see whether this rank's GPU works."""
        with log.guard("read the GPUs"):
            if self._devices.has_new_fault(self._gpu):
                self._update("GPUs", self._devices.gpu_signs())
        if any(sign.at for sign in self._signs.get("GPUs", ())):
            groups = (group for group in self._recorder.groups.all() if group.gpu is not None)
            calls = sum(group.finished + group.backward_passes for group in groups)
            self._work.look(CLOCK.now(), calls, self._observer.longest_wait())
            if self._work.worked_at != self._observer.status.gpu_worked_at:
                with self._lock:
                    self._pass_on()

    def _step(self, source: str, forecast: Forecast) -> None:
        forecast.step(CLOCK.now())
        self._update(source, forecast.signs)
        for sign in forecast.signs:
            if sign.kind not in self._announced and not self._stopped.is_set():
                self._announced.add(sign.kind)
                self.on_shortage(sign)

    def _update(self, source: str, signs: list[Sign]) -> None:
        with self._lock:
            if signs != self._signs.get(source, []):
                self._signs[source] = signs
                self._pass_on()

    def _pass_on(self) -> None:
        if not self._stopped.is_set():
            found = [sign for signs in self._signs.values() for sign in signs]
            self._observer.note_machine(*self._gpu, self._work.worked_at, found)

    def _disks(self) -> list[probe_resources.Gauge]:
        return probe_resources.disk_gauges([STARTED_IN, self._report_root, tempfile.gettempdir()])

    def _own_gpu(self) -> GpuName:
        in_use = self._recorder.groups.gpu_in_use()
        gpu = self._first_gpu if in_use is None else in_use
        if gpu is None:
            return GpuName()
        return GpuName(cuda.host_name_of_gpu(gpu, os.environ), cuda.known_uuid(gpu))

    def _pids(self) -> dict[int, int]:
        others = {rank: n.pid for rank, n in self._neighbours.all().items() if n.pid}
        return {self._rank: os.getpid(), **others}
