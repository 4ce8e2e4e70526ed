"""Whether a script that waits for a GPU may be waiting for work that no collective holds up.

A collective blocks one stream of one GPU. Asking which one a thread uses would be a CUDA call, and
only that thread could make it. So its choices are followed, and its objects tell the rest.
"""

from __future__ import annotations

import sys
import threading
from types import BuiltinMethodType
from typing import Any

import torch

from ..python.objects import objects_of
from .cuda import chosen_gpu
from .patching import AnyFunction, Patches

#: The natives behind `set_stream` and `torch.cuda.stream`. Some releases lack the second.
_SETTERS = ("_cuda_setStream", "_accelerator_setStream")
#: Before 2.0 a stream is passed as one number, whose low bits are its id. The default's id is 0.
_ID_BITS = 0xFFFFFFFF


class StreamChoices:
    """Owns the set of threads that have chosen a stream other than the default."""

    def __init__(self) -> None:
        self._on_side_stream: set[int] = set()

    def follow(self, patches: Patches) -> None:
        """Begin to note the choices. Call this on the script's thread, which may have made one."""
        for name in _SETTERS:
            patches.wrap(torch._C, name, self._noting)
        # The question would open a context, and without one the script has made no stream.
        if (gpu := chosen_gpu()) is not None and vars(torch._C)["_cuda_hasPrimaryContext"](gpu):
            self._note(torch.cuda.current_stream() != torch.cuda.default_stream())

    def may_read_elsewhere(self, thread: int) -> bool:
        """Whether a read of this thread's may use a side stream or a second GPU. It is slow."""
        if thread in self._on_side_stream or _is_stream_entered():
            return True
        tensors = objects_of(torch.Tensor, torch.nn.Parameter)
        return len({tensor.device for tensor in tensors if tensor.is_cuda}) > 1

    def _noting(self, original: AnyFunction) -> AnyFunction:
        def set_stream(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            stream = args[0] if args else kwargs.get("stream_id", 1)
            self._note(bool(getattr(stream, "stream_id", stream) & _ID_BITS))
            return result

        return set_stream

    def _note(self, is_side_stream: bool) -> None:
        change = self._on_side_stream.add if is_side_stream else self._on_side_stream.discard
        change(threading.get_ident())


def _is_stream_entered() -> bool:
    """Whether a `with stream:` may be open. It switches in C++, where no patch sees it."""
    if sys.version_info >= (3, 14):
        return bool(objects_of(torch.cuda.Stream))  # `with` no longer keeps a bound `__exit__`
    exits = (method for method in objects_of(BuiltinMethodType) if method.__name__ == "__exit__")
    return any(torch.Stream in type(method.__self__).__mro__ for method in exits)
