"""`safedist run`: torchrun, with protection for the script and a supervisor for the job."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Callable

from ..._base.errors import ConfigError
from ..._base.log import log
from ..._base.settings import is_disabled, read_settings, variable
from ..._base.timing import margin_for
from ..._findings.causes import WORTH_A_RETRY
from ..._job import attach
from ..protect import export_timeouts

_ABOUT = "torchrun, with its flags: protect a script without editing it, and survive a lost node"
_ON_TIMEOUT = (
    "--timeout TIME: the job's timeout, such as 90s or 10m. It overrides the script's, and also "
    "holds for the rendezvous, the agents' store and their exit barrier."
)
_ON_STALL = (
    "--stall-timeout TIME: end the job when ranks have been idle for this long, also before they "
    "have joined it. Off by default."
)
_ON_RETRY = (
    "--retry-exit-code N: exit with N in place of 1 if a machine or something outside the job has "
    "caused the failure."
)
_OWN_FLAGS = ("--timeout", "--stall-timeout", "--retry-exit-code")


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    add_parser("run", help=_ABOUT)


def main(argv: list[str]) -> int:
    """Takes the command line as it is, since the parser is torch's."""
    from ..._job.attach import protection
    from ..._system.torch import torchrun
    from .launch import run_agent
    from .supervisor import Supervisor

    parser = torchrun.make_parser()
    parser.prog, parser.description = "safedist run", _ABOUT
    parser.epilog = f"{_ON_TIMEOUT} {_ON_STALL} {_ON_RETRY}"
    arguments, own = torchrun.read_command_line(parser, argv, _OWN_FLAGS)
    retry_code = _exit_code(own.get("--retry-exit-code", "1"))
    export_timeouts(own.get("--timeout"), own.get("--stall-timeout"))
    if is_disabled(os.environ):
        torchrun.launch_plainly(arguments)
        return 0
    settings = read_settings(os.environ)
    log.configure(settings.log_format, agent=settings.host)
    timeout = None
    if variable(os.environ, "SAFEDIST_TIMEOUT"):
        timeout = settings.timeout + margin_for(settings.timeout)
    attach.protect_children(os.environ)
    if arguments.run_path:
        protection.install(for_good=True)  # its workers may be forks of this process
    exit_timeout = getattr(arguments, "exit_barrier_timeout", None) or timeout
    supervisor = Supervisor(settings, exit_timeout, retry_code)
    try:
        if timeout is not None:
            torchrun.apply_timeout(arguments, timeout)
        report = run_agent(arguments, supervisor)
        if report is not None:
            report = supervisor.conclude(report, arguments.rdzv_id)
    except (ValueError, AssertionError, FileNotFoundError, PermissionError) as error:
        if supervisor.has_started_workers:
            raise
        raise ConfigError(f"torchrun cannot start with this command line: {error}") from None
    finally:
        supervisor.close()
    code = 0
    if report is not None:
        code = retry_code if report.cause in WORTH_A_RETRY else 1
    if supervisor.store_hangs:
        # At exit, torch would wait for its heartbeat thread, which hangs in the same store.
        sys.stderr.flush()
        os._exit(code)
    return code


def _exit_code(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= 255):
        raise ConfigError(
            f"--retry-exit-code={text!r} is not accepted. Use a number from 1 to 255, such as 75."
        )
    return int(text)
