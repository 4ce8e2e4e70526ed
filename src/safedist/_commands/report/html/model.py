"""Each rank's host and role, from the overview or, where a report has none, from its states."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...._base.ranks import unpack_ranks
from ...._core.migration import read_snapshot
from ...._core.snapshot import Snapshot
from ...._core.waits.graph import Graph
from ...._findings.compose import overview_of
from ...._findings.rank_groups import group_ranks
from ...._findings.report import Report

ROLES = {
    "culprit": "at fault",
    "suspect": "waited for",
    "waiting": "waiting",
    "running": "running",
    "gone": "ended",
    "silent": "no answer",
    "unseen": "not seen",
}


@dataclass
class PageModel:
    """What every section of the page is drawn from."""

    states: dict[int, Snapshot]
    rank_groups: list[dict[str, Any]]
    hosts: dict[str, list[int]] = field(default_factory=dict)
    roles: dict[int, str] = field(default_factory=dict)
    rank_group_of: dict[int, dict[str, Any]] = field(default_factory=dict)


def page_model_of(report: Report) -> PageModel:
    states = {state["rank"]: read_snapshot(state) for state in report.ranks}
    overview = report.overview
    if not overview and states:
        graph = Graph(states)
        overview = overview_of(graph, group_ranks(graph, report.culprits), blames=True)
    groups = {at.members for state in states.values() for at in state.positions.values()}
    known = {
        *states,
        *report.culprits,
        *(rank for members in groups for rank in unpack_ranks(members)),
    }
    model = PageModel(states, overview.get("scenes", []))
    model.roles = dict.fromkeys(sorted({*known, *range(overview.get("world_size", 0))}), "unseen")
    for rank_group in model.rank_groups:
        if rank_group["role"] == "running" and not report.overview:
            rank_group["role"] = "waiting"  # in init, or in the comparison of the models
        rank_group["role"] = rank_group["role"] if rank_group["role"] in ROLES else "unseen"
        for rank in unpack_ranks(rank_group["ranks"]):
            model.roles[rank], model.rank_group_of[rank] = rank_group["role"], rank_group
    model.roles.update(dict.fromkeys(report.culprits, "culprit"))
    host_of = {
        r: host for host, ranks in overview.get("hosts", {}).items() for r in unpack_ranks(ranks)
    }
    host_of.update((rank, state.host) for rank, state in states.items() if state.host != "?")
    for rank in sorted(model.roles):
        model.hosts.setdefault(host_of.get(rank, "?"), []).append(rank)
    return model
