"""Each rank's last collectives, aligned, with the point at which they part."""

from __future__ import annotations

from collections import Counter
from typing import Dict, Mapping, Optional, Sequence, Tuple, Union

from ...._base.durations import format_duration
from ...._base.ranks import name_ranks, unpack_ranks
from ...._core.channels import is_of_transfers
from ...._core.snapshot import DDP_STEP, POINT_TO_POINT, WORLD, Call, Snapshot
from .markup import Content, tag
from .pictures import PageModel

_MOST_GROUPS, _MOST_ROWS, _MOST_COLUMNS = 3, 12, 5
_OPEN = ("issuing", "waiting", "raised")

#: What is counted, and the count: the same on every member for the same call. Sends and receives
#: are counted by sender and receiver.
_Key = Tuple[Union[str, Tuple[int, Optional[int]]], int]
_Row = Dict[_Key, Call]


def draw_timelines(model: PageModel) -> Content:
    states = _representatives(model)
    waited_on = [wait.group for state in states for wait in state.waits if wait.blocks_script]
    recent = [call.group for state in states for call in reversed(state.calls)]
    groups = list(dict.fromkeys([*waited_on, *recent]))[:_MOST_GROUPS]
    return [_timeline(model, g, [s for s in states if g in s.positions]) for g in groups]


def _representatives(model: PageModel) -> list[Snapshot]:
    """One rank of each situation first, and then others while there is room."""
    known = {rank for rank, state in model.states.items() if state.calls}
    firsts = [min(ranks) for s in model.rank_groups if (ranks := known & unpack_ranks(s["ranks"]))]
    room = _MOST_ROWS if len(known) <= _MOST_ROWS else max(len(firsts), 4)
    order = list(dict.fromkeys([*firsts, *sorted(known)]))
    return [model.states[rank] for rank in order[: min(room, _MOST_ROWS)]]


def _timeline(model: PageModel, group: str, states: Sequence[Snapshot]) -> Content:
    totals = {state.rank: _transfer_totals(state, group) for state in states}
    rows = [_row(state, group, totals) for state in states]
    columns = _merge(rows)
    if not columns:
        return None
    # Where nobody waited, a rank that lacks a call was only a moment behind.
    was_hung = any(ranks["waits_for"] or ranks["role"] == "culprit" for ranks in model.rank_groups)
    parted = _parting(columns, rows) if was_hung else None
    start = max(len(columns) - _MOST_COLUMNS, 0)
    if parted is not None:
        start = min(start, max(columns.index(parted) - 2, 0))
    columns = columns[start : start + _MOST_COLUMNS]
    head = [tag("th.parted", "they part here") if key == parted else tag("th") for key in columns]
    lines = [
        tag(
            "tr",
            tag("th", tag(f"i.{model.roles[state.rank]}"), f"rank {state.rank}"),
            [_cell(row.get(k), k == parted and _is_party(state.rank, k)) for k in columns],
        )
        for state, row in zip(states, rows)
    ]
    members = name_ranks(unpack_ranks(states[0].positions[group].members))
    name = "the world group" if group == WORLD else group.rpartition("-")[0] or group
    return (
        tag("p.note", f"On {name} ({members}), oldest first."),
        tag("div.scroll", tag("table.timeline", tag("tr", tag("th"), head), lines)),
    )


def _transfer_totals(state: Snapshot, group: str) -> dict[str, int] | None:
    """The rank's sends and receives, by operation and peer. None if they cannot be paired."""
    issued = state.positions[group].issued.items()
    by_tag = {name: n for name, n in issued if is_of_transfers(name) and name.count(" ") == 2}
    totals = {channel.rpartition(" ")[0]: count.least for channel, count in by_tag.items()}
    is_exact = state.positions[group].unlisted_transfers.is_below(1)
    return totals if is_exact and len(totals) == len(by_tag) else None


def _row(state: Snapshot, group: str, totals: Mapping[int, dict[str, int] | None]) -> _Row:
    row: _Row = {}
    left = Counter(totals[state.rank])
    for call in reversed([call for call in state.calls if call.group == group]):
        channel = f"{call.op} {call.peer}"
        if call.number:
            row[call.meeting or (DDP_STEP if call.op == DDP_STEP else "call"), call.number] = call
        elif call.op not in POINT_TO_POINT and call.position:
            row["position", call.position] = call
        elif call.peer is not None and left[channel] > 0:
            ends = (state.rank, call.peer) if call.op == "send" else (call.peer, state.rank)
            row[ends, left[channel]] = call
            left[channel] -= 1
        else:
            row[(state.rank, None), -len(row)] = call  # a column of its own
    return dict(reversed(list(row.items())))


def _is_party(rank: int, key: _Key) -> bool:
    return isinstance(key[0], str) or rank in key[0]


def _merge(rows: Sequence[_Row]) -> list[_Key]:
    """One order that keeps the order of each row."""
    columns: list[_Key] = []
    for row in rows:
        shared = [columns.index(key) for key in row if key in columns]
        at = shared[0] if shared else len(columns)
        for key in row:
            if key not in columns:
                columns.insert(at, key)
            at = columns.index(key) + 1
    return columns


def _parting(columns: Sequence[_Key], rows: Sequence[_Row]) -> _Key | None:
    """The first call that differs or that some rank lacks, from where all the records reach."""
    begins = [columns.index(next(iter(row))) for row in rows if row]
    for key in columns[max(begins) :] if len(rows) > 1 else ():
        calls = [row.get(key) for row in rows]
        if isinstance(key[0], str):
            if len({call and (call.signature or call.op) for call in calls}) > 1:
                return key
        elif [call.state in _OPEN for call in calls if call] == [True]:
            return key  # a send or recv that nobody answers
    return None


def _cell(call: Call | None, is_parting: bool) -> Content:
    name = "td.parted" if is_parting else "td"
    if call is None:
        return tag(name, tag("small", "not issued") if is_parting else None)
    what = call.op
    if call.number and not call.meeting:
        what += f" {call.number}" if call.op == DDP_STEP else f" #{call.number}"
    what += "" if call.peer is None or call.meeting else f", rank {call.peer}"
    is_open = call.state in _OPEN
    when = f"{format_duration(call.seconds_ago)} ago" + (f", {call.state}" if is_open else "")
    detail = call.signature[len(call.op) :].strip() if call.signature.startswith(call.op) else ""
    place = f"{call.site.file.rpartition('/')[2]}:{call.site.line}" if call.site else ""
    lines = [tag("small", line) for line in (detail or call.detail, place, when) if line]
    return tag(name, tag("div.call.open" if is_open else "div.call", tag("b", what), lines))
