"""The `safedist` command, one file for each subcommand."""

from __future__ import annotations

import argparse
from typing import Sequence

from .._version import __version__
from . import demo

_COMMANDS = (demo,)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="safedist", description="Make a hung or broken PyTorch job name the rank and the line."
    )
    parser.add_argument("--version", action="version", version=f"safedist {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands.add_parser)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 130
