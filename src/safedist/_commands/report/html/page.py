"""The page: the verdict first, then the pictures, then everything else."""

from __future__ import annotations

import pkgutil
import re

from ...._base.ranks import unpack_ranks
from ...._base.text import capitalized
from ...._findings import kinds
from ...._findings.report import Report, rank_section
from .markup import Content, Markup, join, section, tag
from .pictures import PageModel, draw_hosts, draw_stacks, draw_step_times, draw_waits
from .timeline import draw_timelines

_MOST_STATES = 16
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def render_page(report: Report, name: str, note: str = "") -> str:
    model = PageModel(report)
    style = (pkgutil.get_data(__package__, "page.css") or b"").decode()
    is_diff = report.kind == kinds.MODEL_MISMATCH
    body = tag(
        "main",
        _verdict(report, name, note),
        section("How the models differ" if is_diff else "Who was where", _evidence(report)),
        section("Ranks by host", draw_hosts(model)),
        section("Who waits for whom", draw_waits(model)),
        section("Last collectives", draw_timelines(model)),
        section("Where a step's time went", draw_step_times(model)),
        section("Stacks", draw_stacks(model)),
        section("Full states", _states(model)),
    )
    head = tag(
        "head", _HEAD, tag("title", f"safedist: {report.summary}"), tag("style", Markup(style))
    )
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _verdict(report: Report, name: str, note: str) -> Content:
    about = " · ".join(filter(None, ["safedist", name, note]))
    return tag(
        "header",
        tag("p.note", tag("b.kind", report.kind), about),
        tag("h1", capitalized(report.summary)),
        tag("p", tag("b", "Cause: "), report.cause_summary) if report.cause_summary else None,
        tag("p", tag("b", "Next: "), report.advice) if report.advice else None,
        [tag("p", tag("b", "Also: "), warning) for warning in report.warnings],
    )


def _evidence(report: Report) -> Content:
    if not report.evidence:
        return None
    details = tag("pre", "\n".join(report.details))
    return (
        tag("pre", [_line(line, report.kind) for line in report.evidence]),
        tag("details", tag("summary", "Every difference"), details) if report.details else None,
    )


def _line(line: str, kind: str) -> Content:
    if kind == kinds.MODEL_MISMATCH and line.startswith(("+ ", "- ")):
        return tag("ins" if line[0] == "+" else "del", line), "\n"
    is_heading = re.match(r" *ranks? \d|They part at |Or at ", line)
    return tag("b", line) if is_heading else join(line), "\n"


def _states(model: PageModel) -> Content:
    known = [rank for rank, state in model.states.items() if state.pid]
    firsts = {min(unpack_ranks(rank_group["ranks"]), default=0) for rank_group in model.rank_groups}
    known.sort(key=lambda r: (model.roles[r] not in ("culprit", "suspect"), r not in firsts, r))
    entries = []
    for rank in known[:_MOST_STATES]:
        state = model.states[rank]
        title = tag(f"i.{model.roles[rank]}"), f"rank {rank} ({state.host}, pid {state.pid})"
        text = "\n".join(list(rank_section(state.to_dict()))[1:])
        entries.append(tag("details", tag("summary", title), tag("pre", text)))
    return entries
