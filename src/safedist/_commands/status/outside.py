"""Looks at the stacks of a job that runs without safedist: taking them, and reading saved ones."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, Sequence

from ..._base.codec import to_plain
from ..._base.ranks import name_ranks
from ..._core.snapshot import Presence, Snapshot
from ..._findings import causes
from ..._findings.compose import report_on
from ..._findings.offline import fill_in
from ..._findings.report import Report
from ..._findings.unprotected.stacks import find_in_stacks
from ..readers import limits
from ..readers.boxes import DAMAGE, read_state
from ..readers.limits import ANSWER, LimitError, check_groups, check_world_size
from .ask import Reply
from .view import SCHEMA, View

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
        """The JSON of `status`, with what `read_looks` needs to merge several hosts."""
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
    from ..readers.process_states import look_at
    from ..readers.processes import Processes

    jobs = []
    for job in Processes().jobs_of(pid):
        states, notes = look_at(job)
        notes += [_SPAWNED] if job.is_spawned else []
        jobs.append(SeenJob(job.name, job.world_size, {s.rank: s for s in states}, notes))
    return jobs


def is_look(path: str) -> bool:
    """Whether the file holds output of `status --json --pid`."""
    return bool(_LOOK.search(limits.start_of(path, 1 << 16)))


def read_looks(paths: Sequence[str], damage: list[str]) -> list[SeenJob]:
    """The jobs in saved outputs of `status`. The one with the most ranks seen comes first."""
    jobs: dict[str, SeenJob] = {}
    for path in paths:
        try:
            lines = _LOOK.findall(limits.read_bytes(path, ANSWER))
        except (OSError, LimitError) as error:
            damage.append(limits.skipped(path, error))
            continue
        for line in lines:
            try:
                found = _jobs_in(limits.parse_json(line, ANSWER))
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
