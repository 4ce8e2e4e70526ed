"""The files of a report folder."""

from __future__ import annotations

import os

from .._codec import to_json
from .._files import write_private
from .._report.full_text import render_full
from .._report.report import Report
from .._settings import report_umask
from .._state.snapshot import Snapshot


def write_file(path: str, content: str | bytes) -> None:
    umask = report_umask(os.environ)
    _hide_from_git(os.path.dirname(path), umask)
    write_private(path, content, umask)


def _hide_from_git(folder: str, umask: int) -> None:
    """Only an attempt's folder is safedist's alone: those above it may hold the user's files."""
    path = os.path.join(folder, ".gitignore")
    if os.path.basename(folder).startswith("attempt-") and not os.path.exists(path):
        write_private(path, "*\n", umask)


def write_state(folder: str, snapshot: Snapshot) -> None:
    path = os.path.join(folder, f"rank-{snapshot.rank}.json")
    write_file(path, to_json(snapshot, indent=1) + "\n")


def write_report(report: Report) -> None:
    """Write report.txt at `report.path`, and report.json beside it."""
    as_json = os.path.splitext(report.path)[0] + ".json"
    write_file(as_json, to_json(report.to_dict(), indent=1) + "\n")
    write_file(report.path, render_full(report))
