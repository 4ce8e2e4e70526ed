"""The stand-ins that are in place of torch's functions, and the way past them.

This is imported at the end of `import torch`, which another module of safedist's may have begun.
So it imports none of them, and torch only when it is called.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any, Callable, Iterator

Function = Callable[..., Any]

_thread = threading.local()
#: The name, torch's function and the stand-in.
_installed: list[tuple[str, Function, Function]] = []
#: Whether `uninstall` leaves the stand-ins, because the script has not asked for them.
are_permanent = False
#: The timeouts that were given to `attach`. They replace what a framework passes to torch.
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


def rebind(name: str, old: object, new: object) -> None:
    """Replace a function in every module that has imported it by name."""
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError, TypeError):
            # Any ordinary access would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            if names.get(name) is old:
                names[name] = new


def _replace(name: str, old: Function, new: Function) -> None:
    if name != "__init__":
        rebind(name, old, new)
    elif ddp_class().__init__ is old:
        ddp_class().__init__ = new
