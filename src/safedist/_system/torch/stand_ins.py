"""The stand-ins that are in place of torch's functions, and the way past them.

This is imported at the end of `import torch`, so it imports torch only when it is called.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator

from .patching import rebind

Function = Callable[..., Any]

_thread = threading.local()
#: The name, torch's function and the stand-in.
_installed: list[tuple[str, Function, Function]] = []
#: Whether `uninstall` leaves them, because the script has not asked for them.
are_permanent = False
#: Given to `attach`; it replaces the one that a framework passes to torch.
timeout: float | None = None
stall_timeout: float | None = None


def are_installed() -> bool:
    return bool(_installed)


def are_bypassed() -> bool:
    return getattr(_thread, "bypasses", False)


def put_in_place(name: str, original: Function, stand_in: Function) -> None:
    _installed.append((name, original, stand_in))
    _replace(name, original, stand_in)


def uninstall() -> None:
    global timeout, stall_timeout
    timeout = stall_timeout = None
    while _installed and not are_permanent:
        name, original, stand_in = _installed.pop()
        _replace(name, stand_in, original)


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Within this, the calling thread reaches torch's own functions."""
    before, _thread.bypasses = are_bypassed(), True
    try:
        yield
    finally:
        _thread.bypasses = before


def ddp_class() -> Any:
    from torch.nn.parallel import DistributedDataParallel

    return DistributedDataParallel


def _replace(name: str, old: Function, new: Function) -> None:
    """Also reaches the modules that have imported the function by name."""
    if name != "__init__":
        rebind(name, old, new)
    elif ddp_class().__init__ is old:
        ddp_class().__init__ = new
