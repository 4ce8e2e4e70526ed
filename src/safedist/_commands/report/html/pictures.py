"""The ranks as the page shows them, and their hosts, stacks, step times and waits as pictures."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, Mapping, Sequence

from ...._base.durations import format_duration
from ...._base.frames import Frame
from ...._base.ranks import name_ranks, unpack_ranks
from ...._core.evidence import pace
from ...._core.evidence.pace import StepTime
from ...._core.migration import read_snapshot
from ...._core.snapshot import Snapshot
from ...._core.waits.graph import Graph
from ...._findings.compose import overview_of
from ...._findings.pace.excess import PHASE_NAMES, share, short_time
from ...._findings.rank_groups import group_ranks
from ...._findings.report import Report
from .markup import Content, Markup, tag

ROLES = {
    "culprit": "at fault",
    "suspect": "waited for",
    "waiting": "waiting",
    "running": "running",
    "gone": "ended",
    "silent": "no answer",
    "unseen": "not seen",
}

#: Up to this many ranks are drawn with their numbers.
_MOST_NUMBERED = 96
_MOST_SINGLED_OUT, _MOST_BRANCHES = 6, 12

#: The CSS class of each phase of a step. "waiting" is taken by a rank's role.
_CLASSES = {phase: "blocked" if phase == pace.WAITING else phase for phase in pace.PHASES}

# In pixels. The style sheet gives each box the same height, so the arcs need no measuring.
_ROW, _MIDDLE, _LANE, _MOST_LANES = 72, 31, 14, 6
_ARROWHEAD = Markup(
    '<defs><marker id="head" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" '
    'markerHeight="6" orient="auto"><path d="M0 0L8 4L0 8z"></path></marker></defs>'
)


class PageModel:
    """Each rank's host and role, from the overview or, where a report has none, from its states."""

    def __init__(self, report: Report) -> None:
        self.states = states = {state["rank"]: read_snapshot(state) for state in report.ranks}
        overview = report.overview
        if not overview and states:
            graph = Graph(states)
            overview = overview_of(graph, group_ranks(graph, report.culprits), blames=True)
        groups = {at.members for state in states.values() for at in state.positions.values()}
        known = {*states, *report.culprits, *range(overview.get("world_size", 0))}
        for members in groups:
            known.update(unpack_ranks(members))
        self.roles = dict.fromkeys(sorted(known), "unseen")
        self.rank_groups: list[dict[str, Any]] = overview.get("scenes", [])
        self.rank_group_of: dict[int, dict[str, Any]] = {}
        for rank_group in self.rank_groups:
            if rank_group["role"] == "running" and not report.overview:
                rank_group["role"] = "waiting"  # in init, or in the comparison of the models
            rank_group["role"] = rank_group["role"] if rank_group["role"] in ROLES else "unseen"
            for rank in unpack_ranks(rank_group["ranks"]):
                self.roles[rank], self.rank_group_of[rank] = rank_group["role"], rank_group
        self.roles.update(dict.fromkeys(report.culprits, "culprit"))
        listed = overview.get("hosts", {}).items()
        host_of = {rank: host for host, ranks in listed for rank in unpack_ranks(ranks)}
        host_of.update((rank, state.host) for rank, state in states.items() if state.host != "?")
        self.hosts: dict[str, list[int]] = {}
        for rank in sorted(self.roles):
            self.hosts.setdefault(host_of.get(rank, "?"), []).append(rank)


def draw_hosts(model: PageModel) -> Content:
    if not model.roles:
        return None
    counts = Counter(model.roles.values())
    legend = [
        tag("span", tag(f"i.{role}"), f"{counts[role]:,} {label}")
        for role, label in ROLES.items()
        if counts[role]
    ]
    if len(model.roles) <= _MOST_NUMBERED:
        return tag("p.legend", legend), tag("div.hosts", [_large(model, h) for h in model.hosts])
    usual, order = counts.most_common(1)[0][0], list(ROLES)
    oddity = {
        host: min(odd)
        for host, ranks in model.hosts.items()
        if (odd := [order.index(model.roles[r]) for r in ranks if model.roles[r] != usual])
        if len(ranks) <= _MOST_NUMBERED
    }
    singled_out = sorted(oddity, key=oddity.__getitem__)[:_MOST_SINGLED_OUT]
    return (
        tag("p.legend", legend),
        tag("div.hosts", [_large(model, host) for host in singled_out]),
        tag("p.note", f"All {len(model.hosts):,} hosts. Point at one for its name and ranks."),
        tag("div.hosts.small", [_small(model, host) for host in model.hosts]),
    )


def _large(model: PageModel, host: str) -> Content:
    cells = [
        tag(f"i.{model.roles[rank]}", str(rank), title=_about(model, rank))
        for rank in model.hosts[host]
    ]
    return tag("div.host", tag("b", _name(host)), tag("div", cells))


def _small(model: PageModel, host: str) -> Content:
    ranks = model.hosts[host]
    is_marked = any(model.roles[rank] in ("culprit", "suspect") for rank in ranks)
    marked = ".marked" if is_marked else ""
    cells = [tag(f"i.{model.roles[rank]}") for rank in ranks]
    wide = ".wide" if len(ranks) > 16 else ""
    return tag(f"div{marked}{wide}", cells, title=f"{_name(host)}: {name_ranks(ranks)}")


def _name(host: str) -> str:
    return "host unknown" if host == "?" else host


def _about(model: PageModel, rank: int) -> str:
    doing = model.rank_group_of.get(rank, {}).get("doing")
    return f"rank {rank}, {ROLES[model.roles[rank]]}" + (f": {doing}" if doing else "")


def draw_stacks(model: PageModel) -> Content:
    stacks = {
        rank: stack for rank, state in model.states.items() if (stack := _stack_to_show(state))
    }
    if not stacks:
        return None
    own = {frame.file for state in model.states.values() for frame in _own_frames(state)}
    is_partial = len(stacks) < len(model.roles)
    some = f"Of {len(stacks):,} of the {len(model.roles):,} ranks. " if is_partial else ""
    return tag("p.note", f"{some}Innermost call last."), _branches(model, stacks, 0, own)


def _stack_to_show(state: Snapshot) -> list[Frame]:
    """The stack of a rank that raised has unwound, so its traceback's lines stand in."""
    if state.error and state.error.frames:
        return state.error.frames[::-1]
    last_seen = [call.site for call in state.calls[-1:] if call.site]
    return ([] if state.gone else state.main_stack) or state.frames[::-1] or last_seen


def _own_frames(state: Snapshot) -> list[Frame]:
    waits = (frame for wait in state.waits for frame in wait.frames)
    sites = (call.site for call in state.calls if call.site)
    return [*state.frames, *waits, *sites, *(state.error.frames if state.error else ())]


def _branches(
    model: PageModel, stacks: Mapping[int, Sequence[Frame]], depth: int, own: set[str]
) -> Content:
    variants: dict[Frame, dict[int, Sequence[Frame]]] = defaultdict(dict)
    for rank, stack in stacks.items():
        if depth < len(stack):
            variants[stack[depth]][rank] = stack
    order = list(ROLES)
    ranked = sorted(variants.values(), key=lambda c: min(order.index(model.roles[r]) for r in c))
    rest = [rank for variant in ranked[_MOST_BRANCHES:] for rank in variant]
    return [
        [_branch(model, variant, depth, own) for variant in ranked[:_MOST_BRANCHES]],
        tag("p.note", f"{name_ranks(rest, 'is', 'are')} elsewhere") if rest else None,
    ]


def _branch(
    model: PageModel, stacks: Mapping[int, Sequence[Frame]], depth: int, own: set[str]
) -> Content:
    shared = []
    for frames in zip(*(stack[depth:] for stack in stacks.values())):
        if len(set(frames)) > 1:
            break
        shared.append(frames[0])
    roles = {model.roles[rank] for rank in stacks}
    return tag(
        "div.branch" + (f".{min(roles)}" if len(roles) == 1 else ""),
        tag("b", name_ranks(stacks)),
        [_frame(frame, frame.file in own) for frame in shared],
        _branches(model, stacks, depth + len(shared), own),
    )


def _frame(frame: Frame, is_own: bool) -> Content:
    file = frame.file.rpartition("-packages/")[2]
    code = tag("span", frame.code) if is_own and frame.code else None
    place = f"{file}:{frame.line} in {frame.function}"
    return tag("code.frame.own" if is_own else "code.frame", place, code, title=frame.file)


def draw_step_times(model: PageModel) -> Content:
    states = sorted(model.states.items())
    timed = {rank: s.step_time for rank, s in states if s.step_time and s.step_time.seconds > 0}
    if not timed:
        return None
    longest = max(timing.seconds for timing in timed.values())
    phases = [p for p in pace.PHASES if any(share(timing, p) > 0 for timing in timed.values())]
    rows = []
    for rank, timing in timed.items():
        idle = model.states[rank].idle
        cells = [
            short_time(timing.seconds),
            f"then idle for {format_duration(idle)}" if idle else "",
        ]
        bar = tag("div", [_part(timing, phase, longest) for phase in phases])
        rows.append(tag("tr", tag("th", f"rank {rank}"), [tag("td", c) for c in (*cells, bar)]))
    is_training = any(timing.is_training for timing in timed.values())
    what = "The average step" if is_training else "The average time from one call to the next"
    return (
        tag("p.legend", [tag("span", tag(f"i.{_CLASSES[p]}"), PHASE_NAMES[p]) for p in phases]),
        tag("div.scroll", tag("table.steps", rows)),
        tag("p.note", f"{what} before the failure, from samples of each rank's stack."),
    )


def _part(timing: StepTime, phase: str, longest: float) -> Content:
    seconds = timing.split.get(phase, 0.0)
    title = f"{PHASE_NAMES[phase]}: {short_time(seconds)}, {share(timing, phase):.0%}"
    width = f"width: {seconds / longest:.2%}"
    return tag(f"span.{_CLASSES[phase]}", title=title, style=width) if seconds > 0 else None


def draw_waits(model: PageModel) -> Content:
    edges = [(at, to) for at, ranks in enumerate(model.rank_groups) for to in ranks["waits_for"]]
    if not edges:
        return None
    shown = sorted({number for edge in edges for number in edge})
    row = {number: place for place, number in enumerate(shown)}
    edges.sort(key=lambda edge: abs(row[edge[0]] - row[edge[1]]))
    width = 26 + _LANE * min(len(edges), _MOST_LANES)
    arcs = []
    for lane, (source, target) in enumerate(edges):
        start, end = row[source] * _ROW + _MIDDLE + 10, row[target] * _ROW + _MIDDLE - 10
        left = width - 26 - _LANE * (lane % _MOST_LANES) - 8
        path = f"M{width} {start}H{left}V{end}H{width - 1}"
        arcs.append(tag("path.arc", d=path, marker_end="url(#head)"))
    picture = tag(
        "svg", _ARROWHEAD, arcs, width=width, height=_ROW * len(shown), aria_hidden="true"
    )
    boxes = [_box(model, model.rank_groups[number]) for number in shown]
    return tag("div.graph", picture, tag("div", boxes))


def _box(model: PageModel, rank_group: dict[str, Any]) -> Content:
    awaited = [
        name_ranks(unpack_ranks(model.rank_groups[n]["ranks"])) for n in rank_group["waits_for"]
    ]
    waited = f" {format_duration(rank_group['waited'])}" if rank_group["waited"] else ""
    doing = [rank_group["doing"], f"waited{waited} for {'; '.join(awaited)}" if awaited else ""]
    text = " · ".join(filter(None, doing))
    line = "".join(rank_group["lines"][:1])
    return tag(
        f"div.node.{rank_group['role']}",
        tag("p", tag("b", rank_group["heading"]), f" {text}" if text else "", title=text),
        tag("p", tag("code", line), title=line),
    )
