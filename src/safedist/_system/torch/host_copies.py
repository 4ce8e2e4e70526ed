"""Copying a few elements of tensors to the host, without waiting for the GPU or changing anything.

The script's thread queues each copy. Any thread may read it: that touches only host memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections import defaultdict
from typing import Any, Sequence, cast

import torch

from .patching import is_compiling

#: The bits that are all set in a float that is NaN or infinite.
_EXPONENTS = {
    torch.float16: ("H", 0x7C00),
    torch.bfloat16: ("H", 0x7F80),
    torch.float32: ("I", 0x7F800000),
    torch.float64: ("Q", 0x7FF << 52),
}
_SAMPLED = (*_EXPONENTS, torch.int64, torch.int32, torch.int16, torch.uint8, torch.int8, torch.bool)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_count_modes = getattr(torch._C, "_len_torch_dispatch_stack", int)
_is_capturing = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)
_without_autocast = getattr(torch._C, "_DisableAutocast", contextlib.nullcontext)
_is_transformed = getattr(getattr(torch._C, "_functorch", None), "maybe_current_level", int)

#: Freeing pinned memory calls CUDA, on whichever thread drops it. So buffers are kept for good.
_buffers: list[torch.Tensor] = []
_free: dict[tuple[torch.dtype, int, bool], list[torch.Tensor]] = defaultdict(list)


def may_copy() -> bool:
    """False while code is traced or a graph is captured, since the copy would become part of it."""
    if is_compiling() or _count_modes() or _is_transformed():
        return False
    return not (torch.cuda.is_initialized() and _is_capturing())


def may_copy_in_backward(loss: Any) -> bool:
    """As `may_copy`, at half the cost: only a dispatch mode traces a pass from a plain tensor."""
    if type(loss) is torch.Tensor and loss.is_cuda:
        return not (_count_modes() or _is_capturing())
    return may_copy()


def readable(value: Any) -> torch.Tensor | None:
    """This rank's own part of a tensor, if that is plain memory on the CPU or a GPU."""
    tensor = getattr(value, "_local_tensor", value) if isinstance(value, torch.Tensor) else None
    if type(tensor) not in _PLAIN or tensor is None or tensor.dtype not in _SAMPLED:
        return None
    is_dense = tensor.layout == torch.strided and not getattr(tensor, "is_nested", False)
    if not (is_dense and (tensor.is_cuda or tensor.device.type == "cpu") and tensor.numel()):
        return None
    # FSDP and DeepSpeed free a parameter's memory and keep its shape.
    storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
    return tensor if storage.size() else None


def bits_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """As `readable`, for any dtype: a view with integers, whose sums no GPU rounds."""
    own = getattr(tensor, "_local_tensor", tensor)
    is_odd = own.is_quantized or getattr(own, "is_nested", False) or getattr(own, "is_conj", bool)()
    if type(own) not in _PLAIN or own.layout != torch.strided or is_odd:
        return None
    real = torch.view_as_real(own.detach()) if own.is_complex() else own.detach()
    return readable(real.view(_INTEGERS[real.element_size()]))


def as_float(value: Any) -> torch.Tensor | None:
    """A `readable` tensor of one element as a float32 scalar outside autograd, or else None."""
    # Every backward pass asks, so the usual loss takes few calls.
    is_usual = type(value) is torch.Tensor and value.dtype is torch.float32 and value.is_cuda
    if is_usual and not value.dim():
        return cast(torch.Tensor, value.data)
    tensor = readable(value)
    return None if tensor is None or tensor.numel() != 1 else tensor.data.float().reshape(())


class Copy:
    """Evenly spread elements of some `readable` tensors, on their way to the host."""

    def __init__(self, tensors: Sequence[torch.Tensor], most: int) -> None:
        places = defaultdict(list)
        for place, tensor in enumerate(tensors):
            places[tensor.device, tensor.dtype].append(place)
        self.dtypes = [tensor.dtype for tensor in tensors]
        #: The address and the size of each tensor's elements, and the addresses of the flags.
        self._spans = [(0, 0)] * len(tensors)
        self._flags: list[int] = []
        self._borrowed: list[tuple[list[torch.Tensor], torch.Tensor]] = []
        with torch.no_grad(), _without_autocast():
            for alike in places.values():
                self._queue({place: spread(tensors[place], most) for place in alike})

    def has_landed(self) -> bool:
        return all(ctypes.c_uint8.from_address(flag).value for flag in self._flags)

    def take(self) -> list[bytes]:
        """Each tensor's bytes. Call it once, when they have landed."""
        found = [ctypes.string_at(*span) for span in self._spans]
        for free, buffer in self._borrowed:
            free.append(buffer)
        self._borrowed = []
        return found

    def _queue(self, pieces: dict[int, torch.Tensor]) -> None:
        joined = torch.cat(list(pieces.values()))
        buffer = self._borrow(joined.dtype, joined.numel(), joined.is_cuda)
        buffer[: joined.numel()].copy_(joined, non_blocking=True)
        address, width = buffer.data_ptr(), buffer.element_size()
        for place, piece in pieces.items():
            self._spans[place] = address, piece.numel() * width
            address += piece.numel() * width
        if joined.is_cuda:
            # A stream keeps its order, so the flag lands after the elements.
            flag = self._borrow(torch.uint8, 1, is_pinned=True)
            ctypes.memset(flag.data_ptr(), 0, 1)
            flag.copy_(joined.new_ones(1, dtype=torch.uint8), non_blocking=True)
            self._flags.append(flag.data_ptr())

    def _borrow(self, dtype: torch.dtype, count: int, is_pinned: bool) -> torch.Tensor:
        size = 1 << (count - 1).bit_length()
        free = _free[dtype, size, is_pinned]
        buffer = free.pop() if free else new_buffer(dtype, size, is_pinned)
        self._borrowed.append((free, buffer))
        return buffer


class Ring:
    """Single numbers on their way to the host, each in the slot of its own number."""

    def __init__(self, size: int, is_pinned: bool) -> None:
        buffer = new_buffer(torch.float32, size, is_pinned)
        #: Made in advance, since each operator in `put` costs every step some microseconds.
        self._slots = buffer.unbind()
        self._values = (ctypes.c_float * size).from_address(buffer.data_ptr())
        ctypes.memset(self._values, 0, ctypes.sizeof(self._values))

    def put(self, slot: int, scalar: torch.Tensor) -> None:
        """`scalar` is from `as_float`."""
        self._slots[slot].copy_(scalar, True)

    def take_not_finite(self) -> list[int]:
        """The slots in which a NaN or an infinity has landed since the last call."""
        values = memoryview(bytes(self._values)).cast("f")
        if math.isfinite(sum(values)):
            return []
        slots = [slot for slot, value in enumerate(values) if not math.isfinite(value)]
        for slot in slots:
            self._values[slot] = 0.0
        return slots


def is_finite(data: bytes, dtype: torch.dtype) -> bool:
    code, bits = _EXPONENTS.get(dtype, ("", 0))
    return not code or all(value & bits != bits for value in memoryview(data).cast(code))  # type: ignore[call-overload]


def spread(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Up to `most` elements, from the first to nearly the last. It is a view, where it can be."""
    size = tensor.numel()
    count = min(size, most)
    stride = (size - 1) // max(count - 1, 1) or 1
    return (tensor if has_no_gaps(tensor) else tensor.contiguous()).as_strided((count,), (stride,))


def has_no_gaps(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() or (
        tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    )


def new_buffer(dtype: torch.dtype, size: int, is_pinned: bool) -> torch.Tensor:
    _buffers.append(torch.empty(size, dtype=dtype, device="cpu", pin_memory=is_pinned))
    return _buffers[-1]
