"""`safedist doctor`: check the hosts, and try real collectives on them."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING, Callable

from ..._base.durations import parse_duration
from ..._base.errors import SafedistError
from ..._base.text import printable

if TYPE_CHECKING:
    from .results import DoctorResult


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    about = "check this host, or all hosts under a launcher, and find what breaks collectives"
    example = "across hosts: torchrun FLAGS -m safedist doctor, or srun safedist doctor"
    parser = add_parser("doctor", help=about, description=about, epilog=example)
    parser.add_argument("--backend", choices=("nccl", "gloo"), help="default: nccl with a GPU")
    parser.add_argument("--timeout", help="for each trial; default: 60s on nccl, 20s on gloo")
    parser.add_argument("--json", action="store_true", help="rank 0 prints one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from .run import run_doctor

    def present(result: DoctorResult, is_rank_0: bool) -> None:
        if not arguments.json:
            print("\n" + result.render(with_table=is_rank_0), flush=True)
        elif is_rank_0:
            print(json.dumps(result.to_dict()), flush=True)

    seconds = None if arguments.timeout is None else parse_duration(arguments.timeout, "--timeout")
    try:
        return int(not run_doctor(arguments.backend, seconds, _say, present).is_healthy)
    except SafedistError as error:
        if arguments.json:
            print(json.dumps({"schema": 1, "ok": False, "error": str(error)}))
        _say(str(error))
        return 1


def _say(text: str) -> None:
    print(printable(f"safedist doctor: {text}"), file=sys.stderr, flush=True)
