"""This host's GPUs, through NVML. It opens no CUDA context, but a sick driver can make it hang."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, Callable, Iterator, NamedTuple

from .._state import signs
from .._state.signs import Sign

#: Hardware slowdown, heat, and the power brake. The power cap, 0x4, is normal under load.
_SLOWED_DOWN = 0x8 | 0x20 | 0x40 | 0x80
#: A broken GPU can report without end.
_MOST_EVENTS = 64


class _Gpu(NamedTuple):
    number: str
    uuid: str
    handle: Any
    ecc_errors: int


class Gpus:
    """Owns a set of NVML events, which keeps the Xids until they are asked for.

    One thread at a time calls it. Without nvidia-ml-py or a driver it has no GPUs.
    """

    def __init__(self, counts_earlier_errors: bool = False) -> None:
        self._gpus: list[_Gpu] = []
        self._lost_at_start: list[Sign] = []
        self._xids: list[Sign] = []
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

    def signs(self) -> list[Sign]:
        self._take_events()
        found = [sign for gpu in self._gpus for sign in self._state_of(gpu)]
        return [*self._xids, *self._lost_at_start, *found]

    def is_busy(self, name: str) -> bool:
        """Whether a kernel has run of late on the GPU with that number or UUID."""
        named = (gpu for gpu in self._gpus if Sign("", gpu.number, 0, gpu.uuid).is_about(name))
        rates = (self._ask(self._nvml.nvmlDeviceGetUtilizationRates, gpu.handle) for gpu in named)
        return any(rate is not None and rate.gpu > 0 for rate in rates)

    def close(self) -> None:
        """NVML itself stays open, since torch and NCCL may be using it."""
        events, self._events = self._events, None
        if events is not None:
            self._ask(self._nvml.nvmlEventSetFree, events)

    def _add(self, number: int, counts_earlier_errors: bool) -> None:
        nvml = self._nvml
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(number)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            errors = 0 if counts_earlier_errors else self._ecc_errors(handle)
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                self._lost_at_start.append(Sign(signs.GPU_LOST, str(number)))
            return
        uuid = uuid.decode() if isinstance(uuid, bytes) else uuid  # bytes before nvidia-ml-py 11.5
        self._gpus.append(_Gpu(str(number), uuid, handle, errors))
        if self._events is not None:
            xids = nvml.nvmlEventTypeXidCriticalError
            self._ask(nvml.nvmlDeviceRegisterEvents, handle, xids, self._events)

    def _take_events(self) -> None:
        for _ in range(_MOST_EVENTS if self._events is not None else 0):
            event = self._ask(self._nvml.nvmlEventSetWait, self._events, 0)
            if event is None:
                return
            for gpu in self._gpus:
                sign = Sign(signs.XID, gpu.number, event.eventData, gpu.uuid)
                # The handles are pointers, which ctypes does not compare by value.
                if bytes(gpu.handle) == bytes(event.device) and sign not in self._xids:
                    self._xids.append(sign)

    def _state_of(self, gpu: _Gpu) -> Iterator[Sign]:
        nvml = self._nvml
        try:
            errors = self._ecc_errors(gpu.handle) - gpu.ecc_errors
        except nvml.NVMLError:
            yield Sign(signs.GPU_LOST, gpu.number, detail=gpu.uuid)
            return
        if errors > 0:
            yield Sign(signs.ECC, gpu.number, errors, gpu.uuid)
        rows = self._ask(nvml.nvmlDeviceGetRemappedRows, gpu.handle)
        if rows and rows[3]:
            yield Sign(signs.REMAP_FAILED, gpu.number, detail=gpu.uuid)
        reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu.handle)
        if reasons and reasons & _SLOWED_DOWN:
            yield Sign(signs.GPU_THROTTLED, gpu.number, detail=gpu.uuid)

    def _ecc_errors(self, handle: Any) -> int:
        """Since the driver was loaded; 0 for a GPU without ECC. It raises if the GPU is lost."""
        nvml = self._nvml
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        try:
            return int(nvml.nvmlDeviceGetTotalEccErrors(handle, *kind))
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return 0

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        """None where this GPU or this driver has no answer."""
        with contextlib.suppress(self._nvml.NVMLError):
            return function(*arguments)
        return None
