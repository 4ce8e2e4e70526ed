"""What NVML shows of a host's GPUs, and whether a GPU has gone on working after a fault."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections import deque
from typing import Any, Callable, Iterator, NamedTuple

from ..._core.evidence import signs
from ..._core.evidence.signs import Sign

#: Seconds between two looks for Xids, which is how exact their times are.
PERIOD = 2.0
#: NVML's reasons for throttling: hardware slowdown, heat,
#: and the power brake. The power cap, 0x4, is normal under load.
_SLOWED_DOWN = 0x8 | 0x20 | 0x40 | 0x80
#: Events that are read at a time. A broken GPU can report without end.
_MOST_EVENTS = 64
#: NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older releases of nvidia-ml-py have no name for.
_RECOVERY_ACTION = 230


class GpuName(NamedTuple):
    """A GPU as its host names it, and its UUID. Either may be empty."""

    name: str = ""
    uuid: str = ""


class _Gpu(NamedTuple):
    number: str
    uuid: str
    handle: Any


class Gpus:
    """Owns a set of NVML events, which keeps the Xids until they are asked for.

    One thread at a time calls it. Without nvidia-ml-py or a driver it has no GPUs.
    """

    def __init__(self, counts_earlier_errors: bool = False) -> None:
        self._gpus: list[_Gpu] = []
        self._lost_at_start: list[Sign] = []
        #: The values of each GPU's counters before the job, by its number and the kind of sign.
        self._at_start: dict[tuple[str, str], int] = {}
        #: The latest of each Xid and the latest change of each counter, by GPU and Xid or kind.
        self._faults: dict[tuple[str, object], Sign] = {}
        self._events = None
        try:
            self._nvml: Any = importlib.import_module("pynvml")
        except ImportError:
            return
        with contextlib.suppress(self._nvml.NVMLError):
            self._nvml.nvmlInit()
            self._events = self._ask(self._nvml.nvmlEventSetCreate)
            for number in range(self._nvml.nvmlDeviceGetCount()):
                self._add(number, counts_earlier_errors)

    @property
    def count(self) -> int:
        return len(self._gpus) + len(self._lost_at_start)

    def signs(self, now: float) -> list[Sign]:
        self._take_xids(now)
        states = [sign for gpu in self._gpus for sign in self._state_of(gpu, now)]
        faults = self._faults.values()
        aged = (dataclasses.replace(sign, seconds_ago=round(now - sign.at)) for sign in faults)
        return [*aged, *self._lost_at_start, *states]

    def has_new_fault(self, now: float, own: GpuName) -> bool:
        """Whether any GPU has reported an Xid since the last call, or a counter of `own` rose."""
        has_risen = any(self._ask(self._note_counters, gpu, now) for gpu in self._named(own))
        return self._take_xids(now) or has_risen

    def identify(self, gpu: GpuName) -> GpuName:
        """NVML's number and UUID of a GPU that CUDA names so, or else `gpu` without its UUID.

        CUDA's numbers need not be NVML's. For a part of a GPU under MIG, it is the whole GPU.
        """
        names = (gpu.name, gpu.uuid, gpu.uuid.replace("GPU-", "MIG-"))
        for uuid in (name for name in names if name.startswith(("GPU-", "MIG-"))):
            whole = next((known for known in self._gpus if known.uuid.startswith(uuid)), None)
            if found := whole or self._with_part(uuid):
                return GpuName(found.number, found.uuid)
        return GpuName(gpu.name)

    def is_busy(self, name: GpuName) -> bool:
        """Whether a kernel has run of late on that GPU."""
        named = self._named(name)
        rates = (self._ask(self._nvml.nvmlDeviceGetUtilizationRates, gpu.handle) for gpu in named)
        return any(rate is not None and rate.gpu > 0 for rate in rates)

    def close(self) -> None:
        """NVML itself stays open, since torch and NCCL may be using it."""
        events, self._events = self._events, None
        if events is not None:
            self._ask(self._nvml.nvmlEventSetFree, events)

    def _named(self, name: GpuName) -> list[_Gpu]:
        return [gpu for gpu in self._gpus if Sign("", gpu.number, 0, gpu.uuid).is_about(*name)]

    def _take_xids(self, now: float) -> bool:
        """Note the Xids that have come since the last call, and return whether any has."""
        has_come = False
        for _ in range(_MOST_EVENTS if self._events is not None else 0):
            event = self._ask(self._nvml.nvmlEventSetWait, self._events, 0)
            if event is None:
                break
            if gpu := self._with_handle(event.device):
                xid, has_come = event.eventData, True
                self._faults[gpu.number, xid] = Sign(signs.XID, gpu.number, xid, gpu.uuid, at=now)
        return has_come

    def _add(self, number: int, counts_earlier_errors: bool) -> None:
        nvml = self._nvml
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(number)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            counters = {} if counts_earlier_errors else self._counters(handle)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                self._lost_at_start.append(Sign(signs.GPU_LOST, str(number)))
            return
        uuid = uuid.decode() if isinstance(uuid, bytes) else uuid  # bytes before nvidia-ml-py 11.5
        self._gpus.append(_Gpu(str(number), uuid, handle))
        self._at_start.update(((str(number), kind), value) for kind, value in counters.items())
        if self._events is not None:
            xids = nvml.nvmlEventTypeXidCriticalError
            self._ask(nvml.nvmlDeviceRegisterEvents, handle, xids, self._events)

    def _with_handle(self, handle: Any) -> _Gpu | None:
        # The handles are pointers, which ctypes does not compare by value.
        return next((gpu for gpu in self._gpus if bytes(gpu.handle) == bytes(handle)), None)

    def _with_part(self, uuid: str) -> _Gpu | None:
        """The GPU that has the MIG instance with that UUID."""
        if not self._gpus:
            return None
        part = self._ask(self._nvml.nvmlDeviceGetHandleByUUID, uuid.encode())
        whole = part and self._ask(self._nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, part)
        return self._with_handle(whole) if whole else None

    def _note_counters(self, gpu: _Gpu, now: float) -> bool:
        """Put the counters that have changed among the faults. Raises if the GPU is lost."""
        has_changed = False
        for kind, value in self._counters(gpu.handle).items():
            key = gpu.number, kind
            before, known = self._at_start.get(key, 0), self._faults.get(key)
            change = max(value - before, 0) if kind == signs.ECC else value * (value != before)
            if not change:
                self._faults.pop(key, None)
            elif known is None or known.value != change:
                self._faults[key] = Sign(kind, gpu.number, change, gpu.uuid, at=now)
                has_changed = True
        return has_changed

    def _state_of(self, gpu: _Gpu, now: float) -> Iterator[Sign]:
        """The GPU's lasting states."""
        nvml = self._nvml
        try:
            self._note_counters(gpu, now)
        except nvml.NVMLError:
            yield Sign(signs.GPU_LOST, gpu.number, detail=gpu.uuid)
            return
        rows = self._ask(nvml.nvmlDeviceGetRemappedRows, gpu.handle)
        if rows and rows[3]:
            yield Sign(signs.REMAP_FAILED, gpu.number, detail=gpu.uuid)
        reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu.handle)
        if reasons and reasons & _SLOWED_DOWN:
            yield Sign(signs.GPU_THROTTLED, gpu.number, detail=gpu.uuid)

    def _counters(self, handle: Any) -> dict[str, int]:
        """The ECC errors since the driver was loaded, and the number of the recovery that it asks.

        Each is 0 where the GPU or the driver has no answer. Raises if the GPU is lost.
        """
        nvml, errors = self._nvml, 0
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        try:
            errors = int(nvml.nvmlDeviceGetTotalEccErrors(handle, *kind))
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                raise
        fields = self._ask(nvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION])
        is_known = fields is not None and fields[0].nvmlReturn == nvml.NVML_SUCCESS
        return {signs.ECC: errors, signs.NEEDS_RECOVERY: fields[0].value.uiVal if is_known else 0}

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call NVML. None where this GPU or this driver has no answer."""
        with contextlib.suppress(self._nvml.NVMLError):
            return function(*arguments)
        return None


class GpuWork:
    """Tells after what time a rank's GPU has worked, with no CUDA call. One thread calls it.

    The GPU has worked after a look if the rank has given it calls since, and a whole period later
    none of them is known to be unfinished.
    """

    def __init__(self) -> None:
        self.worked_at = 0.0
        self._latest: tuple[float, int] | None = None
        #: The times of the two looks around calls that have yet to be seen through.
        self._issued: deque[tuple[float, float]] = deque(maxlen=1024)

    def look(self, now: float, calls: int, longest_wait: float) -> None:
        """`calls` counts those that have returned, and `longest_wait` is the oldest open one's."""
        if self._latest is not None and calls != self._latest[1]:
            self._issued.append((self._latest[0], now))
        self._latest = now, calls
        while self._issued and now - self._issued[0][1] >= longest_wait + PERIOD:
            self.worked_at = self._issued.popleft()[0]
