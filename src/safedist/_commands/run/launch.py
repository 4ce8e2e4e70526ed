"""Running torchrun under the supervisor, and the report on each way in which that can fail."""

from __future__ import annotations

import argparse
import os
import signal
from typing import Callable

from ..._base.text import excerpt
from ..._base.timing import CLOCK
from ..._findings.report import Report
from ..._system.torch import torchrun
from ..._system.torch.rendezvous import Rendezvous
from . import node_reports
from .supervisor import Supervisor


def run_agent(arguments: argparse.Namespace, supervisor: Supervisor) -> Report | None:
    """Run torchrun's agent until the job ends. Returns the report if it failed."""
    began = CLOCK.now()
    _relay_user_signals(supervisor.signal_ranks)
    try:
        torchrun.launch(arguments, supervisor)
    except torchrun.StoppedError as stop:
        return supervisor.finish_leaving(stop.signal_name)
    except torchrun.JOB_FAILURES:
        if supervisor.report is None:
            raise
        return supervisor.report
    except torchrun.NoRendezvousError as error:
        return _report_on_rendezvous(error, supervisor, CLOCK.now() - began)
    return None


def _relay_user_signals(send: Callable[[int], None]) -> None:
    """Pass SIGUSR1 and SIGUSR2 on. By default they end the agent, and orphan its ranks."""
    # The workers inherit a signal that is ignored, which a handler here would undo.
    numbers = [n for n in (signal.SIGUSR1, signal.SIGUSR2) if signal.getsignal(n) == signal.SIG_DFL]

    def restore_defaults() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    for number in numbers:
        signal.signal(number, lambda received, frame: send(received))
    os.register_at_fork(after_in_child=restore_defaults)  # with --run_path a worker may be a fork


def _report_on_rendezvous(
    error: torchrun.NoRendezvousError, supervisor: Supervisor, waited: float
) -> Report:
    if error.is_cut_off and supervisor.has_begun and supervisor.rendezvous.is_elastic:
        return node_reports.rendezvous_host_lost(supervisor.report, error.endpoint)
    if supervisor.report is not None:
        return supervisor.report
    if error.is_port_taken:
        return node_reports.port_taken(error.endpoint)
    if error.is_closed:
        reason = "another node has ended the job, so read its log"
    elif error.is_cut_off:
        reason = f"no agent answers there ({excerpt(error.cause.splitlines()[0], 200)})"
    else:
        reason = _why_it_timed_out(supervisor.rendezvous)
    return node_reports.no_rendezvous(error.endpoint, reason, waited)


def _why_it_timed_out(rendezvous: Rendezvous) -> str:
    if rendezvous.is_static:
        return f"not all {rendezvous.static_nodes or 'of the'} nodes came"
    if rendezvous.is_complete:
        return "the job is running without this node, and has no room for it"
    return f"fewer than the minimum of {rendezvous.min_nodes} nodes came"
