"""Where safedist is installed, and whether this system has what it needs. Windows does not."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from importlib import import_module

#: The start of the file name of each of safedist's own frames.
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@lru_cache(maxsize=None)
def missing_interfaces() -> tuple[str, ...]:
    missing = []
    for name in ("resource", "fcntl"):
        try:
            import_module(name)
        except ImportError:
            missing.append(name)
    if not hasattr(os, "register_at_fork"):
        missing.append("os.register_at_fork")
    return tuple(missing)


def is_importing_for_parent() -> bool:
    """Whether this is a child of multiprocessing that runs the top of its parent's script.

    Without a `__main__` guard, a loader's worker makes a process group there. It is no rank.
    """
    process = sys.modules.get("multiprocessing.process")
    return bool(process and getattr(process.current_process(), "_inheriting", False))
