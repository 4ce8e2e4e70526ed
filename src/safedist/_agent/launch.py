"""Running torchrun under the supervisor, and the report on each way in which that can end."""

from __future__ import annotations

import argparse

from .._report import wording_nodes
from .._report.report import Report
from .._text import excerpt
from .._timing import CLOCK
from .._torch import torchrun
from .._torch.rendezvous import Rendezvous
from .supervisor import Supervisor
from .user_signals import relay_user_signals


def run_agent(arguments: argparse.Namespace, supervisor: Supervisor) -> Report | None:
    """Returns the report if the job failed."""
    began = CLOCK.now()
    relay_user_signals(supervisor.signal_ranks)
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


def _report_on_rendezvous(
    error: torchrun.NoRendezvousError, supervisor: Supervisor, waited: float
) -> Report:
    if error.is_cut_off and supervisor.has_begun and supervisor.rendezvous.is_elastic:
        return wording_nodes.rendezvous_host_lost(supervisor.report, error.endpoint)
    if supervisor.report is not None:
        return supervisor.report
    if error.is_port_taken:
        return wording_nodes.port_taken(error.endpoint)
    if error.is_closed:
        reason = "another node has ended the job, so read its log"
    elif error.is_cut_off:
        reason = f"no agent answers there ({excerpt(error.cause.splitlines()[0], 200)})"
    else:
        reason = _why_it_timed_out(supervisor.rendezvous)
    return wording_nodes.no_rendezvous(error.endpoint, reason, waited)


def _why_it_timed_out(rendezvous: Rendezvous) -> str:
    if rendezvous.is_static:
        return f"not all {rendezvous.static_nodes or 'of the'} nodes came"
    if rendezvous.is_complete:
        return "the job is running without this node, and has no room for it"
    return f"fewer than the minimum of {rendezvous.min_nodes} nodes came"
