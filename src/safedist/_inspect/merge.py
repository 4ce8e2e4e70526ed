"""One report from all that an attempt has left."""

from __future__ import annotations

import textwrap
from collections import Counter
from dataclasses import replace

from .._report import offline
from .._report.report import Report
from .._state import kinds
from .._state.migration import read_snapshot
from .._state.snapshot import DEAD, RUNNING, Snapshot
from .boxes import last_moments
from .limits import check_groups, measure_ranks
from .saved import SavedAttempt


def conclude(attempt: SavedAttempt) -> tuple[Report | None, str]:
    """The report, and how it came about unless it is simply the saved one."""
    boxed = last_moments(attempt.boxes.values())
    check_groups([*boxed.values(), *attempt.states.values()])
    if not attempt.reports:
        report, note = _rebuild(attempt, boxed)
        if report is None and attempt.block and not attempt.is_newer:
            note = "only report.txt could be read, so its kind is unknown"
            return _from_text(attempt), note
        return report, note
    votes = Counter((report.kind, tuple(report.culprits)) for report in attempt.reports)
    best = min(
        attempt.reports,
        key=lambda r: (
            kinds.WITHOUT_CAUSE.index(r.kind) if r.kind in kinds.WITHOUT_CAUSE else -1,
            -votes[r.kind, tuple(r.culprits)],
        ),
    )
    others = {
        r.summary for r in attempt.reports if (r.kind, r.culprits) != (best.kind, best.culprits)
    }
    warnings = dict.fromkeys(text for report in attempt.reports for text in report.warnings)
    states, note = _saved_states(attempt, best), ""
    if best.kind == kinds.UNKNOWN and len(attempt.reports) > 1:
        fuller = offline.diagnose_from_boxes(states, _world_size(attempt, states))
        if fuller is not None and fuller.culprits:
            best, note = replace(fuller, path=best.path), "judged again from all the nodes' states"
    unseen = {r: s for r, s in boxed.items() if r not in states or not states[r].positions}
    news = {r: s for r, s in unseen.items() if r in best.culprits}
    if news and best.kind == kinds.RANK_DIED:
        best = offline.add_box_evidence(best, {r: _dead(s) for r, s in news.items()})
    elif news:
        best = offline.with_lines(best, news)
    if news and not note:
        note = "the culprit's line is from its black box"
    shown = {state["rank"]: read_snapshot(state) for state in best.ranks}
    states = {**states, **unseen, **{r: s for r, s in shown.items() if s.positions}}
    also = [f"Another node concluded: {summary}." for summary in sorted(others)]
    ranks = [state.to_dict() for _, state in sorted({**shown, **states}.items())]
    return replace(best, ranks=ranks, warnings=[*also, *warnings]), note


def _rebuild(attempt: SavedAttempt, boxed: dict[int, Snapshot]) -> tuple[Report | None, str]:
    if attempt.is_newer or attempt.is_running:
        return None, ""
    if attempt.states:
        seen = {**boxed, **attempt.states}
        world_size = _world_size(attempt, seen)
        report = offline.diagnose_from_boxes(seen, world_size)
        # What was printed then knew every rank, so it outranks a guess from a few.
        if attempt.block and report and not _is_reliable(report, len(seen) == world_size):
            return None, ""
        return report, "rebuilt from the ranks' saved states"
    if boxed and not attempt.block:
        report = offline.diagnose_killed_job(boxed, _world_size(attempt, boxed))
        return report, "the job wrote no report, so this one is rebuilt from its black boxes"
    return None, ""


def _is_reliable(rebuilt: Report, has_every_rank: bool) -> bool:
    names_a_cause = rebuilt.kind not in kinds.WITHOUT_CAUSE
    return rebuilt.kind in kinds.SELF_EVIDENT or (has_every_rank and names_a_cause)


def _from_text(attempt: SavedAttempt) -> Report:
    """A report that prints as the saved text did, but for its path, which may have changed."""
    summary, _, rest = attempt.block.partition("\n  Full report: ")[0].partition("\n")
    cause = ""
    if rest.startswith("  Cause: "):
        cause, _, rest = rest[len("  Cause: ") :].partition("\n\n")
    lines = textwrap.dedent(rest).strip("\n").splitlines()
    states = [state.to_dict() for _, state in sorted(attempt.states.items())]
    report = Report(kinds.UNKNOWN, [], summary, advice="", evidence=lines, ranks=states)
    return replace(report, cause_summary=" ".join(cause.split()))


def _saved_states(attempt: SavedAttempt, best: Report) -> dict[int, Snapshot]:
    """The fullest state of each rank; among equals, the one on which the verdict rests."""
    reports = [best, *attempt.reports]
    found = [read_snapshot(state) for report in reports for state in report.ranks]
    states: dict[int, Snapshot] = {}
    for state in [*found, *attempt.states.values()]:
        if state.rank not in states or _fullness(state) > _fullness(states[state.rank]):
            states[state.rank] = state
    return states


def _fullness(state: Snapshot) -> tuple[bool, bool, bool]:
    return bool(state.positions), bool(state.calls), bool(state.threads)


def _world_size(attempt: SavedAttempt, states: dict[int, Snapshot]) -> int:
    groups = {at.members for state in states.values() for at in state.positions.values()}
    sizes = [
        *(measure_ranks(m)[1] for m in groups),
        *(b.world_size for b in attempt.boxes.values()),
    ]
    return max([max(states, default=0) + 1, *sizes])


def _dead(state: Snapshot) -> Snapshot:
    return replace(state, presence=DEAD) if state.phase == RUNNING else state
