"""`safedist protect COMMAND`: the protection of `safedist run`, under any other launcher."""

from __future__ import annotations

import argparse
import os
import signal
from typing import Callable

from .._base.durations import parse_duration
from .._base.errors import ConfigError
from .._job import attach


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    about = "run a command, and protect every Python that it starts"
    example = "example: srun safedist protect python train.py"
    parser = add_parser("protect", help=about, description=about, epilog=example)
    parser.add_argument("--timeout", help="the job's timeout, such as 90s or 10m")
    parser.add_argument("--stall-timeout", help="end the job when ranks are idle for this long")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ConfigError("no command was given. Use: safedist protect python train.py")
    export_timeouts(arguments.timeout, arguments.stall_timeout)
    attach.protect_children(os.environ)
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        if command[0].endswith(".py"):
            fix = f"Use: safedist protect python {command[0]}"
        else:
            fix = "Give a program that is on PATH."
        raise ConfigError(f"{command[0]!r} cannot be run: {error.strerror}. {fix}") from None


def export_timeouts(timeout: str | None, stall_timeout: str | None) -> None:
    """Check the flags that were given, and pass them on to the ranks as variables."""
    if timeout is not None:
        parse_duration(timeout, "--timeout")
        os.environ["SAFEDIST_TIMEOUT"] = timeout
    if stall_timeout is not None:
        if stall_timeout.lower() != "off":
            parse_duration(stall_timeout, "--stall-timeout")
        os.environ["SAFEDIST_STALL_TIMEOUT"] = stall_timeout
