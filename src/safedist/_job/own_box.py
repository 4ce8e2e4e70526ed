"""Making this rank's black box."""

from __future__ import annotations

import os
import threading
from typing import Any

from .._host import procfs
from .._host.blackbox import BlackBox
from .._host.folder import NodeFolder
from .._log import log
from .._observe.signals import Signals
from .._state.snapshot import Snapshot


def header_of(
    identity: Snapshot, world_size: int, report_folder: str, error_file: str
) -> dict[str, Any]:
    """What another process needs to read the box, once this one is dead."""
    return {
        "snapshot": identity,
        "world_size": world_size,
        "report_folder": report_folder,
        "pid_space": procfs.pid_space(),
        "started": procfs.started_at(),
        "oom": procfs.oom_counter(),
        "main_thread": threading.main_thread().ident,
        "error_file": error_file,
    }


def open_box(folder: NodeFolder, rank: int, header: dict[str, Any], signals: Signals) -> BlackBox:
    """The signals' files lie beside it. If the folder cannot be written, it is kept in memory."""
    try:
        folder.create()
        box = BlackBox(folder.stem(rank) + ".box", header)
        signals.install(folder.stem(rank))
    except OSError as error:
        log.trouble(f"keep a black box in {os.environ.get('TMPDIR', 'the temp folder')}", error)
        return BlackBox(None, header)
    return box
