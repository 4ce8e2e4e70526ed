"""After an exception: which disks are full, and whether a disk that failed is this host's own."""

from __future__ import annotations

import dataclasses
import re
from typing import Iterable

from ..._core.evidence import signs
from ..._core.evidence.signs import Sign
from ..._core.snapshot import Error
from ..._system.proc import mounts
from .probe_resources import Gauge

#: Python's text for EIO and ENOSPC with a path. A read or a write of an open file gives none.
_FAILURE = re.compile(r"\[Errno (?:5|28)\] [\w/ ]+: '([^'\n]+)'")


def signs_after(error: Error, disks: Iterable[Gauge]) -> list[Sign]:
    """It follows links and asks for free space, so a dead mount hangs it."""
    readings = (disk.reading() for disk in disks)
    full = [
        dataclasses.replace(reading, detail=mounts.shared_mount(reading.subject))
        for reading in readings
        if reading.is_full
    ]
    failure = _FAILURE.search(error.traceback)
    if failure is None:
        return full
    if mount := mounts.shared_mount(failure[1]):
        return [Sign(signs.FAILED_PATH, failure[1], detail=mount)]
    return [Sign(signs.FAILED_PATH, failure[1]), *full]
