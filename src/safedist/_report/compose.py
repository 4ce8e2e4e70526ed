"""From a finding to its report: the words for it, and who was where."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from .._diagnose import dumps, findings, stacks_only
from .._diagnose.cause import find_cause
from .._diagnose.graph import Graph
from .._diagnose.unreachable import Unreachable
from . import (
    wording,
    wording_disputes,
    wording_dumps,
    wording_idle,
    wording_stacks,
    wording_unreachable,
)
from .overview import overview_of
from .rank_groups import MOST_GROUPS, describe, group_ranks, states_for_report
from .report import Report
from .wording_causes import with_cause
from .wording_parting import parting_as_data, parting_lines

WORDING: dict[type[findings.Finding], Callable[[Any], wording.Words]] = {
    findings.Crashed: wording.crashed,
    findings.Died: wording.died,
    findings.DeviceFailed: wording.device_failed,
    findings.Vanished: wording.vanished,
    findings.StoreHostDied: wording.store_host_died,
    Unreachable: wording_unreachable.unreachable,
    findings.Stuck: wording.stuck,
    findings.IdleTooLong: wording_idle.idle_too_long,
    findings.NoProgress: wording_idle.no_progress,
    findings.StuckGpu: wording.stuck_gpu,
    findings.Frozen: wording.frozen,
    findings.Exited: wording.exited,
    findings.Mismatched: wording_disputes.mismatch,
    findings.LeftBehind: wording_disputes.left_behind,
    findings.BlockedInHandler: wording_disputes.blocked_in_handler,
    findings.Deadlocked: wording_disputes.deadlock,
    findings.CrossedGroups: wording_disputes.crossed,
    findings.Stopped: wording.terminated,
    findings.Killed: wording.killed,
    findings.TransportStall: wording.transport_stall,
    findings.TransportNeverWorked: wording.transport_never_worked,
    findings.ConstructorFailed: wording.constructor_failed,
    findings.NoGpuHasBegun: wording.no_gpu_has_begun,
    findings.UnrecordedWait: wording.unrecorded_wait,
    findings.StillInEarlierCall: wording.still_in_earlier_call,
    findings.UnexplainedHang: wording.unexplained_hang,
    findings.UnexplainedError: wording.unexplained_error,
    dumps.NeverCame: wording_dumps.never_came,
    dumps.AllCame: wording_dumps.all_came,
    dumps.Undecided: wording_dumps.undecided,
    stacks_only.Outside: wording_stacks.outside,
    stacks_only.Gone: wording_stacks.gone,
    stacks_only.NobodyWaits: wording_stacks.nobody_waits,
    stacks_only.StillWorking: wording_stacks.still_working,
    stacks_only.InUnknownCall: wording_stacks.in_unknown_call,
    stacks_only.AllSeenWait: wording_stacks.all_seen_wait,
    stacks_only.Apart: wording_stacks.apart,
}


def report_on(finding: findings.Finding, graph: Graph) -> Report:
    words = WORDING[type(finding)](finding)
    report = compose(
        finding.kind, finding.culprits, words, graph, finding.suspects, finding.culprits_wait
    )
    if isinstance(finding, findings.Divergence):
        lines = parting_lines(finding.why.parting)
        report.evidence = [*lines, "", *report.evidence] if lines else report.evidence
        report.parting = parting_as_data(finding.why.parting)
    return with_cause(report, find_cause(finding, graph.ranks))


def compose(
    kind: str,
    culprits: Sequence[int],
    words: wording.Words,
    graph: Graph,
    suspects: Sequence[int] = (),
    culprits_wait: bool = False,
) -> Report:
    groups = group_ranks(graph, culprits or suspects, culprits_wait)
    # A dispute needs room for its table or its cycle.
    evidence = describe(groups, MOST_GROUPS - 2 if culprits_wait else MOST_GROUPS)
    if words.evidence:
        evidence += ["", *words.evidence]
    report = Report(kind, sorted(culprits), words.summary, words.advice, evidence)
    shown = [group.ranks[0].rank for group in groups]
    report.ranks = states_for_report(graph.ranks, [*words.witnesses, *shown])
    report.overview = overview_of(graph, groups, blames=bool(culprits))
    return report
