"""Reports from black boxes alone, for ranks that can no longer take part in a round."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

from .._diagnose import offline
from .._diagnose.graph import Graph
from .._diagnose.offline import fill_in as fill_in
from .._ranks import name_ranks
from .._state import causes
from .._state.migration import read_snapshot
from .._state.snapshot import UNSEEN, Snapshot
from .compose import compose, report_on
from .rank_groups import describe, group_ranks
from .report import Report
from .wording import Words, advice_on_frozen


def diagnose_from_boxes(seen: Mapping[int, Snapshot], world_size: int) -> Report | None:
    """What the black boxes in `seen` show, if anything."""
    finding, graph = offline.find_in_boxes(seen, world_size)
    return report_on(finding, graph) if finding else None


def diagnose_killed_job(seen: Mapping[int, Snapshot], world_size: int) -> Report:
    """The verdict on a job that was killed as a whole. `seen` are its ranks just before."""
    finding, graph = offline.find_in_killed_job(seen, world_size)
    report = report_on(finding, graph)
    if unseen := [rank for rank, state in graph.ranks.items() if state.presence == UNSEEN]:
        report.warnings.append(
            f"No black box of {name_ranks(unseen)} was found. Copy the folders safedist-* from "
            "their nodes' TMPDIR, and pass them too."
        )
    return report


def with_lines(report: Report, culprits: Mapping[int, Snapshot]) -> Report:
    """Add where the culprits were, to a verdict that was reached without their black boxes."""
    lines = describe(group_ranks(Graph(culprits), list(culprits)))
    return replace(report, evidence=[*report.evidence, "", "From the black boxes:", *lines])


def add_box_evidence(report: Report, unresponsive: Mapping[int, Snapshot]) -> Report:
    """Revise a report with the black boxes of the ranks that did not answer for it."""
    states = {state["rank"]: read_snapshot(state) for state in report.ranks}
    boxes = offline.new_in_boxes(report.kind, states, unresponsive)
    if not boxes:
        return report
    graph = Graph({**states, **{snapshot.rank: snapshot for snapshot in boxes}})
    if death := offline.death_in(boxes, graph):
        revised = report_on(death, graph)
    else:
        frozen = offline.frozen_in(boxes, report.kind, report.culprits)
        words = Words(report.summary, advice_on_frozen(frozen) if frozen else report.advice)
        if report.cause == causes.MACHINE:
            words = Words(report.summary, report.advice)
        redone = compose(report.kind, report.culprits, words, graph)
        kept = ("cause", "cause_summary", "culprit_hosts")
        revised = replace(redone, **{name: getattr(report, name) for name in kept})
    is_whole = len(graph.ranks) >= report.overview.get("world_size", 0)
    overview = revised.overview if is_whole else report.overview
    return replace(revised, path=report.path, warnings=report.warnings, overview=overview)
