"""Where safedist is installed, and whether this system has what it needs. Windows does not."""

from __future__ import annotations

import os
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
