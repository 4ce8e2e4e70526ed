"""Reports on jobs that run without safedist: from torch's dumps, or from the ranks' stacks."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import Any, Iterator, Sequence

from ..._base.codec import to_plain
from ..._base.ranks import name_ranks
from ..._base.text import plural
from ..._core.snapshot import Presence, Snapshot
from ..._findings import causes
from ..._findings.compose import report_on
from ..._findings.offline import fill_in
from ..._findings.report import Report
from ..._findings.unprotected.dumps import find_in_dumps
from ..._findings.unprotected.stacks import find_in_stacks
from ..messages import reason_of
from ..status.ask import Reply
from ..status.view import SCHEMA, View
from .boxes import DAMAGE, read_state
from .dump_files import likely_dumps, read_dumps
from .dump_states import DumpedJob
from .limits import ANSWER, LimitError, check_groups, check_world_size, parse_json, read_bytes, walk

#: A folder for each node, with one to spare.
_DEEPEST = 2
#: srun may put its label in front, and its own messages between.
_LOOK = re.compile(rb'\{"schema": \d+, "jobs": \[\{"stacks_only": .*')
_SPAWNED = "The numbers are those that mp.spawn has given on this host. Other hosts are not shown."


@dataclass
class SeenJob:
    """The ranks of one job whose stacks were read."""

    name: str
    world_size: int
    states: dict[int, Snapshot]
    notes: list[str]

    def report(self) -> Report:
        snapshots = fill_in(self.states, self.world_size)
        report = report_on(*find_in_stacks(snapshots))
        unseen = [snapshot.rank for snapshot in snapshots if snapshot.presence == Presence.UNSEEN]
        notes = [f"Not seen: {name_ranks(unseen)}."] if unseen else []
        return replace(report, warnings=notes + self.notes, cause=causes.UNKNOWN, cause_summary="")

    def as_dict(self) -> dict[str, Any]:
        """The JSON of `status`, with what `read_unprotected` needs to merge several hosts."""
        ranks = [{"snapshot": snapshot} for snapshot in fill_in(self.states, self.world_size)]
        report = self.report()
        return {
            "stacks_only": True,
            **View(Reply(self.name, ranks, answered=False)).as_dict(),
            "job": self.name,
            "waited_for": report.culprits,
            "summary": report.summary,
            "notes": self.notes,
            "states": [to_plain(state) for state in self.states.values()],
        }


def look_from_outside(pid: int) -> list[SeenJob]:
    from .process_states import look_at
    from .processes import Processes

    jobs = []
    for job in Processes().jobs_of(pid):
        states, notes = look_at(job)
        notes += [_SPAWNED] if job.is_spawned else []
        jobs.append(SeenJob(job.name, job.world_size, {s.rank: s for s in states}, notes))
    return jobs


def read_unprotected(paths: Sequence[str], damage: list[str]) -> tuple[Report, str] | None:
    """The report, and what it is from. Files that cannot be used are named in `damage`."""
    files = list(dict.fromkeys(file for path in paths for file in _files_at(path)))
    looks = list(filter(_is_look, files))
    others = [file for file in files if file not in looks]
    dumps, unread = read_dumps(likely_dumps(others, [p for p in paths if p in others]), damage)
    if dumps:
        damage += [f"{path} is left out, since the dumps show more" for path in looks]
    elif jobs := _read_looks(looks, damage):
        first = jobs[0]
        damage += [f"job {job.name} is left out: it is not job {first.name}" for job in jobs[1:]]
        return first.report(), f"the stacks of {plural(len(first.states), 'rank')}"
    else:
        return None
    try:
        job = DumpedJob(dumps)
        snapshots = job.snapshots(unread)
        check_groups(snapshots)
    except LimitError as error:
        damage.append(f"the dumps are refused: {error}")
        return None
    for rank in job.outdated:
        damage.append(f"{dumps[rank].path} is skipped: rank {rank} went on after it was written")
    report = report_on(*find_in_dumps(snapshots, job.unlisted, job.is_comparable))
    return report, f"{plural(len(dumps) - len(job.outdated), 'dump')} of torch's flight recorder"


def _files_at(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for folder, names in walk(path, _DEEPEST):
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names)))


def _is_look(path: str) -> bool:
    """Whether the file holds output of `status --json --pid`."""
    try:
        with open(path, "rb") as file:
            return bool(_LOOK.search(file.read(1 << 16)))
    except OSError:
        return False


def _read_looks(paths: Sequence[str], damage: list[str]) -> list[SeenJob]:
    """The jobs in saved outputs of `status`. The one with the most ranks seen comes first."""
    jobs: dict[str, SeenJob] = {}
    for path in paths:
        try:
            lines = _LOOK.findall(read_bytes(path, ANSWER))
        except (OSError, LimitError) as error:
            damage.append(f"{path} is skipped: {reason_of(error)}")
            continue
        for line in lines:
            try:
                found = _jobs_in(parse_json(line, ANSWER))
            except (*DAMAGE, OverflowError) as error:
                reason = error if isinstance(error, LimitError) else "it is cut off or damaged"
                damage.append(f"a line of {path} is skipped: {reason}")
                continue
            for job in found:
                known = jobs.setdefault(job.name, replace(job, states={}, notes=[]))
                for rank, state in job.states.items():
                    if state.presence != Presence.UNSEEN or rank not in known.states:
                        known.states[rank] = state
                known.notes = list(dict.fromkeys(known.notes + job.notes))
    return sorted(jobs.values(), key=lambda job: -len(job.states))


def _jobs_in(look: Any) -> list[SeenJob]:
    if look["schema"] > SCHEMA:
        raise LimitError(f"it has schema {look['schema']}. Upgrade safedist")
    jobs = []
    for job in look["jobs"]:
        states = {state.rank: state for state in map(read_state, job["states"])}
        size = check_world_size(max(int(job["world_size"]), max(states) + 1))
        check_groups(states.values())
        jobs.append(SeenJob(str(job["job"]), size, states, list(map(str, job["notes"]))))
    return jobs
