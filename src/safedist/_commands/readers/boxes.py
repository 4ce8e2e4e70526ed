"""Black boxes and reports from disk, read and checked by a process outside their job."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from typing import Any, Collection, Dict, List, Sequence

from ..._base.codec import decode, to_plain
from ..._core.migration import read_snapshot
from ..._core.snapshot import Phase, Presence, Snapshot
from ..._findings.report import SCHEMA, Report
from ..._system.boxes import blackbox
from ..._system.boxes.folder import boxes_in, is_locked, local_folders
from ..._system.boxes.neighbours import Neighbour
from ..._system.boxes.replay import add_trail, last_moment, replay
from .limits import (
    LimitError,
    check_entries,
    check_groups,
    check_lists,
    check_world_size,
    measure_ranks,
)

_HISTORY = re.compile(r"(\d{1,18} -?\d{1,18} [^|]*(\||$))*")

#: What reading a damaged box can raise.
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
#: A rank whose heartbeat stopped this long before its host's last was not ended with the others.
_EARLIER = 2.5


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


def read_state(data: object) -> Snapshot:
    state = read_snapshot(data, "the state")
    check_lists([str(state.rank)])
    check_groups([state])
    if not all(_HISTORY.fullmatch(position.recent) for position in state.positions.values()):
        raise ValueError("the list of its calls is garbled")
    if state.trail and not state.trail.is_whole:
        raise ValueError("its way through the script is garbled")
    return state


def read_report(data: object) -> tuple[Report, list[str]]:
    """The checked report, and a note on each part that was damaged and has been left out."""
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
    awaited = (number for rank_group in rank_groups for number in rank_group["waits_for"])
    if any(not 0 <= number < len(rank_groups) for number in awaited):
        raise ValueError("a wait refers to an entry that does not exist")
    return overview


class Box:
    """One black box, read once from its file."""

    def __init__(self, path: str) -> None:
        self.path, self.stem = path, os.path.splitext(path)[0]
        with open(path, "rb") as file:
            self._contents = contents = blackbox.parse(file.read(blackbox.SIZE))
        if not contents.identity:
            raise ValueError("the part that names its rank is lost")
        identity = read_state(contents.identity["snapshot"])
        self.rank, self.host, self.heartbeat = identity.rank, identity.host, contents.heartbeat
        self.is_in_use = is_locked(path)
        self.modified = os.stat(path).st_mtime
        self.report_folder = str(contents.identity.get("report_folder", os.path.dirname(path)))
        groups = self.before_the_end(self.heartbeat).positions.values()
        least = max([self.rank + 1, *(measure_ranks(at.members)[1] for at in groups)])
        self.world_size = check_world_size(int(contents.identity.get("world_size", least)))

    def as_it_is_now(self) -> Snapshot | None:
        """The rank's state now, for a box of this host. None if the box has gone."""
        with contextlib.suppress(*DAMAGE), contextlib.closing(Neighbour(self.stem)) as neighbour:
            return neighbour.snapshot()
        return None

    def before_the_end(self, end: float) -> Snapshot:
        """The rank's state at `end`, when the last heartbeat of its host's ranks stopped."""
        contents = self._contents
        has_stopped = end - self.heartbeat > _EARLIER
        snapshot = (
            replay(contents, Presence.SILENT, end) if has_stopped else last_moment(contents, end)
        )
        if snapshot.phase == Phase.RUNNING:
            with contextlib.closing(Neighbour(self.stem)) as neighbour:
                neighbour.add_dumps(snapshot)
        if snapshot.phase != Phase.RUNNING:
            snapshot.presence = Presence.LIVE
        elif snapshot.signal:
            snapshot = dataclasses.replace(snapshot, presence=Presence.DEAD)
        add_trail(snapshot, contents)
        return read_state(to_plain(snapshot))


def last_moments(boxes: Collection[Box]) -> dict[int, Snapshot]:
    """Each rank's state at its host's last heartbeat. Hosts' clocks cannot be compared."""
    ends: dict[str, float] = {}
    for box in boxes:
        ends[box.host] = max(box.heartbeat, ends.get(box.host, box.heartbeat))
    return {box.rank: box.before_the_end(ends[box.host]) for box in boxes}


def local_boxes(roots: Sequence[str]) -> list[Box]:
    """This user's boxes on this host, of jobs that report below one of `roots` if any are given."""
    found = []
    for path in (path for folder in local_folders() for path in boxes_in(folder)):
        with contextlib.suppress(*DAMAGE):
            box = Box(path)
            if not roots or any(_is_below(box.report_folder, root) for root in roots):
                found.append(box)
    return found


def _is_below(path: str, folder: str) -> bool:
    path, folder = os.path.realpath(path), os.path.realpath(folder)
    return os.path.commonpath([path, folder]) == folder
