"""Findings and reports from black boxes alone, for ranks that can no longer take part."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Mapping, Sequence

from .._base.ranks import name_ranks
from .._base.timing import SETTLED
from .._core.migration import read_snapshot
from .._core.snapshot import Phase, Presence, Snapshot
from .._core.waits.graph import Graph
from . import causes, kinds
from .case import LostStore
from .compose import compose, report_on
from .departures.died import Died
from .departures.stopped import Killed
from .diagnose import diagnose
from .finding import Finding, Words
from .hangs.stuck import advice_on_frozen
from .rank_groups import describe, group_ranks
from .report import Report


def fill_in(seen: Mapping[int, Snapshot], world_size: int) -> list[Snapshot]:
    return [
        seen.get(rank) or Snapshot(rank, presence=Presence.UNSEEN) for rank in range(world_size)
    ]


def find_in_boxes(seen: Mapping[int, Snapshot], world_size: int) -> tuple[Finding | None, Graph]:
    """A death counts here even if nobody was seen to wait for the rank."""
    diagnosis = diagnose(fill_in(seen, world_size), LostStore())
    graph = diagnosis.graph
    if diagnosis.finding is None and (dead := _dead(graph.ranks.values(), graph)):
        return Died(dead, []), graph
    return diagnosis.finding, graph


def find_in_killed_job(seen: Mapping[int, Snapshot], world_size: int) -> tuple[Finding, Graph]:
    """`seen` are the ranks just before the job was killed as a whole."""
    diagnosis = diagnose(fill_in(seen, world_size), LostStore())
    finding, graph = diagnosis.finding, diagnosis.graph
    if finding is not None and finding.kind not in kinds.WITHOUT_CAUSE:
        return finding, graph
    waits = {r: w for r in seen if (w := graph.wait_of(r)) and w.seconds >= SETTLED}
    if dead := _dead(graph.ranks.values(), graph):
        return Died(dead, list(waits)), graph
    late = sorted(graph.roots(graph.wait_sets_of(waits)))
    return Killed(list(seen.values()), world_size, late, waits), graph


def new_in_boxes(
    kind: str, known: Mapping[int, Snapshot], boxes: Mapping[int, Snapshot]
) -> list[Snapshot]:
    """The boxes that could change a report of this kind, which has the `known` states."""
    if kind not in kinds.FROM_AFAR:
        return []
    return [s for r, s in sorted(boxes.items()) if r not in known or not known[r].positions]


def death_in(boxes: Sequence[Snapshot], graph: Graph) -> Died | None:
    dead = _dead(boxes, graph)
    waiters = {rank for rank in graph.ranks if graph.wait_of(rank)} - {s.rank for s in dead}
    return Died(dead, sorted(waiters)) if dead else None


def frozen_in(boxes: Sequence[Snapshot], kind: str, culprits: Sequence[int]) -> Snapshot | None:
    """A culprit whose box bears out a report that calls it frozen."""
    if kind != kinds.RANK_FROZEN:
        return None
    return next((s for s in boxes if s.presence == Presence.SILENT and s.rank in culprits), None)


def _dead(snapshots: Iterable[Snapshot], graph: Graph) -> list[Snapshot]:
    dead = (s for s in snapshots if s.presence == Presence.DEAD and s.phase == Phase.RUNNING)
    return [snapshot for snapshot in dead if snapshot.rank not in graph.aborted_victims]


def diagnose_from_boxes(seen: Mapping[int, Snapshot], world_size: int) -> Report | None:
    """What the black boxes in `seen` show, if anything."""
    finding, graph = find_in_boxes(seen, world_size)
    return report_on(finding, graph) if finding else None


def diagnose_killed_job(seen: Mapping[int, Snapshot], world_size: int) -> Report:
    """The verdict on a job that was killed as a whole. `seen` are its ranks just before."""
    finding, graph = find_in_killed_job(seen, world_size)
    report = report_on(finding, graph)
    if unseen := [rank for rank, state in graph.ranks.items() if state.presence == Presence.UNSEEN]:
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
    boxes = new_in_boxes(report.kind, states, unresponsive)
    if not boxes:
        return report
    graph = Graph({**states, **{snapshot.rank: snapshot for snapshot in boxes}})
    if death := death_in(boxes, graph):
        revised = report_on(death, graph)
    else:
        frozen = frozen_in(boxes, report.kind, report.culprits)
        words = Words(report.summary, advice_on_frozen(frozen) if frozen else report.advice)
        if report.cause == causes.MACHINE:
            words = Words(report.summary, report.advice)
        redone = compose(report.kind, report.culprits, words, graph)
        kept = ("cause", "cause_summary", "culprit_hosts")
        revised = replace(redone, **{name: getattr(report, name) for name in kept})
    is_whole = len(graph.ranks) >= report.overview.get("world_size", 0)
    overview = revised.overview if is_whole else report.overview
    return replace(revised, path=report.path, warnings=report.warnings, overview=overview)
