"""Files that only the user can read, and that are whole or absent."""

from __future__ import annotations

import contextlib
import os
import tempfile

from .._diagnose.snapshot import Snapshot
from .report import Report, to_json
from .text import render_full


def make_private_folder(path: str) -> None:
    """Like os.makedirs, whose mode reaches only the last folder."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        if parent != path:
            make_private_folder(parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)


def write_private(path: str, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    folder, name = os.path.split(os.path.abspath(path))
    make_private_folder(folder)
    descriptor, draft = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def write_state(folder: str, snapshot: Snapshot) -> None:
    path = os.path.join(folder, f"rank-{snapshot.rank}.json")
    write_private(path, to_json(snapshot, indent=1) + "\n")


def write_report(report: Report) -> None:
    """Write report.txt at `report.path`, and report.json beside it."""
    as_json = os.path.splitext(report.path)[0] + ".json"
    write_private(as_json, to_json(report.to_dict(), indent=1) + "\n")
    write_private(report.path, render_full(report))
