"""Protection for scripts that never call safedist. Importing this imports no torch."""

from __future__ import annotations

import os
from typing import MutableMapping

#: Holds a sitecustomize.py, which Python runs before any script once it is on PYTHONPATH.
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def protect_children(environ: MutableMapping[str, str]) -> None:
    """Make every Python that starts with this environment protect its jobs."""
    path = environ.get("PYTHONPATH", "")
    if STARTUP_FOLDER not in path.split(os.pathsep):
        environ["PYTHONPATH"] = STARTUP_FOLDER + (os.pathsep + path if path else "")
