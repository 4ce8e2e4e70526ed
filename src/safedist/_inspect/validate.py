"""Checking JSON from disk against the dataclass that it was written from."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Dict, List

from .._codec import decode, to_plain
from .._report.report import SCHEMA, Report
from .._state import snapshot
from .._state.migration import read_snapshot
from .limits import LimitError, check_entries, check_groups, check_lists, check_world_size

_HISTORY = re.compile(r"(\d{1,18} -?\d{1,18} [^|]*(\||$))*")


class NewerFormatError(ValueError):
    """A later release wrote the file, in a format that this one cannot read."""


@dataclasses.dataclass
class _RankGroup:
    """The stored form of one entry in an overview's `scenes`."""

    ranks: str
    role: str
    heading: str
    doing: str
    lines: List[str]
    waited: float
    waits_for: List[int]


@dataclasses.dataclass
class _Overview:
    """The stored form of a report's overview."""

    world_size: int
    hosts: Dict[str, str]
    scenes: List[_RankGroup]


def read_state(data: object) -> snapshot.Snapshot:
    state = read_snapshot(data, "the state")
    check_lists([str(state.rank)])
    check_groups([state])
    if not all(_HISTORY.fullmatch(position.recent) for position in state.positions.values()):
        raise ValueError("the list of its calls is garbled")
    if state.trail and not state.trail.is_whole:
        raise ValueError("its way through the script is garbled")
    return state


def read_report(data: object) -> tuple[Report, list[str]]:
    """Also returns what was damaged and has been left out."""
    schema = data.get("schema") if isinstance(data, dict) else None
    if not isinstance(data, dict) or type(schema) is not int:
        raise ValueError("it is not a safedist report")
    if schema > SCHEMA:
        raise NewerFormatError(
            f"it has schema {schema}, and this safedist reads up to {SCHEMA}. Upgrade safedist"
        )
    check_entries(data)
    report = Report.from_dict({**data, "ranks": [], "overview": {}})
    check_lists(map(str, report.culprits))
    damage, states = [], []
    for state in data["ranks"] if isinstance(data.get("ranks"), list) else ():
        try:
            states.append(read_state(state))
        except LimitError:
            raise
        except ValueError as error:
            damage.append(f"one rank's state is left out: {error}")
    check_groups(states)
    report.ranks = [state.to_dict() for state in states]
    try:
        report.overview = _read_overview(data["overview"]) if data.get("overview") else {}
    except LimitError:
        raise
    except ValueError as error:
        damage.append(f"the overview is left out: {error}")
    return report, damage


def _read_overview(data: object) -> dict[str, Any]:
    overview: dict[str, Any] = to_plain(decode(_Overview, data))
    rank_groups = overview["scenes"]
    if check_world_size(overview["world_size"]) < 0:
        raise ValueError("its world size is negative")
    check_lists([*overview["hosts"].values(), *(rank_group["ranks"] for rank_group in rank_groups)])
    if any(
        not 0 <= number < len(rank_groups)
        for rank_group in rank_groups
        for number in rank_group["waits_for"]
    ):
        raise ValueError("a wait refers to an entry that does not exist")
    return overview
