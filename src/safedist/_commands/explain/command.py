"""`safedist explain LOG...`: the cause of a failure, from the logs of a plain torch job."""

from __future__ import annotations

import argparse
import json
import lzma
import sys
import zlib
from typing import Callable

from ..._base.errors import ConfigError
from ..messages import reason_of, say


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    about = "find the cause in the logs of a job that ran without safedist"
    parser = add_parser("explain", help=about, description=about)
    parser.add_argument("logs", nargs="*", metavar="LOG", help="one for each node; default: stdin")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from . import reason, render, scan

    if not arguments.logs and (sys.stdin is None or sys.stdin.isatty()):
        raise ConfigError("no log was given. Use: safedist explain job.log")
    logs, unread = [], []
    for path in arguments.logs or ["-"]:
        log = scan.ScannedLog("stdin" if path == "-" else path)
        try:
            with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
                log.scan(scan.blocks(file))
        except (OSError, EOFError, scan.NotTextError, zlib.error, lzma.LZMAError) as error:
            what = "the rest of " if log.size else ""
            unread.append(f"cannot read {what}{log.name}: {reason_of(error)}")
            say(unread[-1])
            if not log.size:
                continue
        logs.append(log)
    explanation = reason.explain(logs)
    if arguments.json:
        print(json.dumps(render.as_dict(explanation, unread)))
    elif logs:
        print(render.as_text(explanation, logs))
    return 2 if unread else 0
