"""Verdicts on whole nodes and on the rendezvous, which only an agent can reach."""

from __future__ import annotations

import signal
from dataclasses import dataclass, replace
from typing import Mapping, Sequence

from ..._base.durations import format_duration
from ..._base.ranks import name_ranks
from ..._base.text import name_signal, plural
from ..._findings import causes, kinds
from ..._findings.departures.stopped import advice_on_signal
from ..._findings.machine.cause import blaming
from ..._findings.report import Report
from ..._job.report_context import USE_ELASTIC_RANGE


@dataclass(frozen=True)
class LostNode:
    """A node that is no longer in the job, and the ranks that it had."""

    host: str
    ranks: Sequence[int]
    #: Whether a signal told it to leave.
    left: bool


def name_loss(lost: Sequence[LostNode]) -> str:
    hosts = ", ".join(node.host for node in lost[:4]) + (", ..." if len(lost) > 4 else "")
    ranks = [rank for node in lost for rank in node.ranks]
    noun, verb = ("node", "was") if len(lost) == 1 else ("nodes", "were")
    what = "left" if all(node.left for node in lost) else f"{verb} lost"
    return f"{noun} {hosts} ({name_ranks(ranks)}) {what}" if ranks else f"{noun} {hosts} {what}"


def survived(seen: Report | None, lost: Sequence[LostNode]) -> Report:
    advice = "The job goes on without it, and it can join again. " + _find_out(lost)
    return _loss(seen, lost, name_loss(lost), advice)


def below_minimum(seen: Report | None, lost: Sequence[LostNode], left: int, least: int) -> Report:
    summary = (
        f"{name_loss(lost)}, and the job cannot survive that: with {plural(left, 'node')} it is "
        f"below the minimum of {least}"
    )
    advice = (
        "Lower the minimum in --nnodes=MIN:MAX, or start spare nodes. With --max_restarts above 0, "
        "the job waits for a replacement. "
    )
    return _loss(seen, lost, summary, advice + _find_out(lost))


def not_elastic(seen: Report | None, lost: Sequence[LostNode]) -> Report:
    advice = f"{_find_out(lost)} A job that is started with {USE_ELASTIC_RANGE} survives this."
    return _loss(seen, lost, name_loss(lost), advice)


def rendezvous_host_lost(seen: Report | None, endpoint: str) -> Report:
    summary = (
        f"the node that hosts the rendezvous at {endpoint} was lost, and a c10d job cannot survive "
        "that"
    )
    advice = (
        "Start the job again. Point --rdzv_endpoint at the node that is least likely to go, or use "
        "an etcd server, which lives outside the job."
    )
    kind = kinds.RANK_DIED if seen is None or seen.kind in kinds.WITHOUT_CAUSE else seen.kind
    report = replace(seen or Report(kind, [], "", ""), kind=kind, summary=summary, advice=advice)
    was_stopped = seen is not None and seen.cause == causes.OUTSIDE
    return blaming(report, causes.OUTSIDE if was_stopped else causes.MACHINE, report.culprit_hosts)


def no_rendezvous(endpoint: str, reason: str, waited: float) -> Report:
    return Report(
        kinds.INIT_INCOMPLETE,
        [],
        f"the nodes did not meet at {endpoint}: {reason} (waited {format_duration(waited)})",
        "Check that every node was started, with the same --nnodes, --rdzv_id and address, and "
        "that no firewall blocks the port. If nodes are only slow to start, raise --timeout.",
    )


def port_taken(endpoint: str) -> Report:
    return Report(
        kinds.BAD_CONFIG,
        [],
        f"the agent cannot listen at {endpoint}: another program has that port",
        "Choose another with --master_port or --rdzv_endpoint, which set MASTER_PORT.",
    )


def stopped(signal_name: str) -> Report:
    return Report(
        kinds.TERMINATED,
        [],
        f"the job was stopped from outside by {signal_name}",
        advice_on_signal(signal_name),
    )


def workers_failed(codes: Mapping[int, int], host: str, had_joined: bool) -> Report:
    """The report when only exit codes are known.

    The agent itself ends the other workers with SIGTERM, so that code counts only if it is the only
    one.
    """
    own = {rank: code for rank, code in codes.items() if code != -signal.SIGTERM} or codes
    code = own[min(own)]
    culprits = sorted(rank for rank in own if own[rank] == code)
    how = f"exited with code {code}" if code >= 0 else f"died of {name_signal(-code)}"
    when = "" if had_joined else " without having joined a process group"
    advice = f"Rank {culprits[0]}'s own output, earlier in the log of {host}, should say why."
    if code == -signal.SIGKILL:
        advice = f"The usual cause is the out-of-memory killer: look at `dmesg` on {host}."
    kind = kinds.RANK_EXITED if code >= 0 else kinds.RANK_DIED
    report = Report(kind, culprits, f"{name_ranks(culprits)} {how}{when}", advice)
    return blaming(report, causes.UNKNOWN, [host])


def stuck_in_kernel(ranks: Sequence[int], host: str, limit: float) -> Report:
    """The report on the workers that torch's agent calls UNHEALTHY."""
    summary = (
        f"{name_ranks(ranks)} stayed in uninterruptible sleep (state D) for "
        f"{format_duration(limit)}, the limit in TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"
    )
    advice = (
        "A process in that state waits in the kernel, usually for a disk, a file server or a "
        f"driver. Look at `dmesg` on {host}. If the wait was only slow, raise that limit."
    )
    return blaming(
        Report(kinds.RANK_FROZEN, sorted(ranks), summary, advice), causes.UNKNOWN, [host]
    )


def asked_for_retry(report: Report) -> Report:
    """Amend the report on workers that have exited with the code of --retry-exit-code."""
    return replace(
        report,
        cause=causes.OUTSIDE,
        cause_summary="outside the job, as the script says by exiting with the retry code",
        advice="Start the job again.",
    )


def _loss(seen: Report | None, lost: Sequence[LostNode], summary: str, advice: str) -> Report:
    left = all(node.left for node in lost)
    kind = kinds.TERMINATED if left else kinds.RANK_DIED
    culprits = sorted(rank for node in lost if not node.left for rank in node.ranks)
    known = seen or Report(kind, [], "", "")
    report = replace(known, kind=kind, culprits=culprits, summary=summary, advice=advice)
    hosts = [node.host for node in lost if not node.left]
    return blaming(report, causes.OUTSIDE if left else causes.MACHINE, hosts)


def _find_out(lost: Sequence[LostNode]) -> str:
    if all(node.left for node in lost):
        return f"A signal stopped the agent on {lost[0].host}."
    return f"The agent on {lost[0].host} no longer answers: look at the scheduler's log."
