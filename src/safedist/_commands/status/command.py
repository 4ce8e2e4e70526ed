"""`safedist status [DIR]`: where every rank of a running job is."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import time
from time import monotonic
from typing import Callable

from ..._base.errors import ConfigError
from ..._base.settings import DEFAULT_ROOT, report_root
from ..._base.text import plural, printable
from ..messages import say

_REFRESH, _GIVE_UP = 2.0, 15.0
_MOST_JOBS = 5
_CLEAR = "\x1b[H\x1b[2J"


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    about = "show where every rank of a running job is"
    parser = add_parser("status", help=about, description=about)
    parser.add_argument(
        "folder",
        nargs="?",
        metavar="DIR",
        help="the job's SAFEDIST_DIR, or the folder in which it started; default: any job on "
        "this host, or else the default report folder",
    )
    parser.add_argument(
        "--pid",
        type=int,
        help="a rank or the launcher of a job that runs without safedist; needs py-spy",
    )
    parser.add_argument("--watch", action="store_true", help="refresh until the job ends")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each look")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from .ask import ask
    from .view import SCHEMA, View

    if arguments.pid is not None:
        return _from_outside(arguments)
    roots, default = _roots(arguments.folder), report_root(os.environ)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # removes the request
    answered_at = None
    while True:
        views = [View(reply) for reply in ask(roots, default)]
        if arguments.json:
            print(json.dumps({"schema": SCHEMA, "jobs": [v.as_dict() for v in views]}), flush=True)
        elif views:
            gap = "\n" if answered_at else ""
            clear = _CLEAR if arguments.watch and sys.stdout.isatty() else gap
            print(clear + "\n\n".join(view.as_text() for view in views), flush=True)
        if views:
            answered_at = monotonic()
        elif answered_at is None:
            where = roots[0] if roots else f"this host or {default}"
            say(
                f"no running job answers at {where}. Run this on one of its hosts, or give its "
                "SAFEDIST_DIR on a shared file system. A job that is still in init says in its log "
                "what it waits for. For one that has ended: safedist report"
            )
            _point_to_other_jobs()
            return 1
        elif monotonic() - answered_at > _GIVE_UP:
            say("the job no longer answers: it has ended, or all of its ranks are frozen")
            return 0
        if not arguments.watch:
            return 0
        time.sleep(_REFRESH)


def _from_outside(arguments: argparse.Namespace) -> int:
    from .outside import look_from_outside
    from .view import SCHEMA

    if arguments.folder is not None or arguments.watch:
        raise ConfigError("--pid takes neither DIR nor --watch. Give --pid alone, or with --json.")
    jobs = look_from_outside(arguments.pid)
    if arguments.json:
        print(json.dumps({"schema": SCHEMA, "jobs": [job.as_dict() for job in jobs]}))
    else:
        print("\n\n".join(printable(f"job {job.name}: {job.report()}") for job in jobs))
    return 0


def _point_to_other_jobs() -> None:
    from ..readers.processes import Processes

    for job in Processes().own_jobs()[:_MOST_JOBS]:
        say(
            f"a torch job of yours has {plural(len(job.pids), 'rank')} on this host. To see where "
            f"they are: safedist status --pid {job.pids[min(job.pids)]}"
        )


def _roots(folder: str | None) -> list[str]:
    """The report folders that may be meant. A healthy job has not made its own."""
    if folder is None:
        return []
    path = os.path.abspath(os.path.expanduser(folder))
    if os.path.exists(path) and not os.path.isdir(path):
        raise ConfigError(f"{folder!r} is not a folder. Give the job's SAFEDIST_DIR.")
    is_start = os.path.isdir(path) and os.path.basename(path) != DEFAULT_ROOT
    return [path, os.path.join(path, DEFAULT_ROOT)] if is_start else [path]
