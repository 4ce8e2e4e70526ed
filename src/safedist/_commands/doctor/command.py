"""`safedist doctor`: check the hosts, and try real collectives on them."""

from __future__ import annotations

import argparse
from typing import Callable

from ..._base.durations import parse_duration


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

    seconds = None if arguments.timeout is None else parse_duration(arguments.timeout, "--timeout")
    return run_doctor(arguments.backend, seconds, arguments.json)
