"""A running job as text and as JSON. Pure."""

from __future__ import annotations

from typing import Any

from ..._base.durations import format_duration
from ..._base.ranks import name_ranks
from ..._base.text import plural, printable
from ..._base.timing import SETTLED
from ..._core.evidence.pace import GPU_COUNTED, GPU_UNSEEN
from ..._core.snapshot import Evidence, Presence, Snapshot
from ..._core.waits.graph import Graph
from ..._findings.idle.too_long import idle_ranks
from ..._findings.obstacles.holdups import name_activity
from ..._findings.pace import stragglers
from ..._findings.pace.excess import step_table
from ..._findings.pace.habits import compare_arrivals
from ..._findings.pace.stragglers import BLIND_TO_GPUS, find_stragglers
from ..._findings.rank_groups import describe, group_ranks, name_wait
from ..._findings.report import paragraph
from .ask import Reply

SCHEMA = 1
_MOST_GROUPS, _MOST_WAITS = 10, 6
_RANK_FIELDS = ("rank", "host", "pid", "presence", "phase", "step")


class View:
    """What `safedist status` shows of one reply."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        entries = {entry["snapshot"].rank: entry for entry in reply.ranks}
        self._graph = Graph({rank: entry["snapshot"] for rank, entry in entries.items()})
        # The ranks answer up to a second or two apart, so a shorter wait proves nothing.
        self._wait_sets = [
            wait_set
            for wait_set in self._graph.wait_sets
            if any(
                w.seconds >= SETTLED and w.evidence != Evidence.ISSUED
                for w in wait_set.waits.values()
            )
        ]
        self._late = sorted(self._graph.roots(self._wait_sets))
        timed = {rank: entry for rank, entry in entries.items() if entry.get("arrivals")}
        self._hosts = {rank: entry["snapshot"].host for rank, entry in timed.items()}
        paces = [entry["pace"] for entry in entries.values() if entry.get("pace")]
        self._stragglers = find_stragglers(paces)
        self._sights = {pace.sight for pace in paces}
        self._arrivals = compare_arrivals(
            {rank: entry["arrivals"] for rank, entry in timed.items()},
            self._hosts,
            {rank: entry["lag"] for rank, entry in timed.items()},
        )

    def as_dict(self) -> dict[str, Any]:
        habit, slow = self._arrivals.habit, self._stragglers
        return {
            "job": self._name(),
            "answered": self._reply.answered,
            "world_size": len(self._graph.ranks),
            "ranks": [self._rank(snapshot) for snapshot in self._graph.ranks.values()],
            "waits": self._waits(),
            "waited_for": self._late,
            "straggler": habit and vars(habit),
            "time_lost": slow and stragglers.straggler_fields(slow),
        }

    def as_text(self) -> str:
        ranks = self._graph.ranks.values()
        hosts = len({s.host for s in ranks if s.presence != Presence.UNSEEN})
        title = f"job {self._name()}: {plural(len(ranks), 'rank')}"
        if self._reply.answered:
            title += f" on {plural(hosts, 'host')}"
        else:
            title += ". It does not answer, so this is from this host's black boxes"
        rank_groups = describe(group_ranks(self._graph, self._late), _MOST_GROUPS)
        lines = [title, "", *(f"  {line}" for line in rank_groups), ""]
        slow = [rank.rank for rank in self._stragglers.ranks] if self._stragglers else []
        if table := step_table(list(ranks), {*self._late, *slow}):
            lines += [*(f"  {line}" for line in table), ""]
        waits = self._waits()
        for wait in waits[:_MOST_WAITS]:
            lines += paragraph("Waiting", _say_wait(wait))
        if len(waits) > _MOST_WAITS:
            lines.append(f"  ... and {len(waits) - _MOST_WAITS} more waits")
        if not waits:
            settled = format_duration(SETTLED)
            lines += paragraph(
                "Waiting", f"no rank is in a wait that has lasted {settled} or more."
            )
        lines += paragraph("Idle", idle_ranks(list(ranks)))
        if self._reply.answered and len(ranks) > 1:
            lines += self._pace_lines()
        return printable("\n".join(lines))

    def _name(self) -> str:
        return "/".join(self._reply.folder.split("/")[-2:])

    def _rank(self, snapshot: Snapshot) -> dict[str, Any]:
        wait = self._graph.wait_of(snapshot.rank)
        blocked_at = wait.frames if wait and wait.evidence == Evidence.BLOCKED else []
        return {
            **{name: getattr(snapshot, name) for name in _RANK_FIELDS},
            "doing": name_wait(snapshot, wait) if wait else name_activity(snapshot),
            "frames": [vars(frame) for frame in blocked_at or snapshot.frames],
            "idle_seconds": snapshot.idle,
            "step_time": snapshot.step_time and vars(snapshot.step_time),
        }

    def _waits(self) -> list[dict[str, Any]]:
        found = []
        for wait_set in self._wait_sets:
            wait = wait_set.longest
            found.append(
                {
                    "ranks": sorted(wait_set.waits),
                    "for": sorted(wait_set.absent),
                    "op": wait.op,
                    "seconds": round(wait.seconds, 1),
                    "timeout": wait.timeout,
                }
            )
        return sorted(found, key=lambda wait: -wait["seconds"])

    def _pace_lines(self) -> list[str]:
        if self._stragglers is not None:
            said = stragglers.announcement(self._stragglers, "")
            first, *rest = stragglers.with_machines(said, self._graph.ranks).text.splitlines()
            return [*paragraph("Pace", first), *rest]
        habit = self._arrivals.words(self._hosts)
        is_blind = not self._sights.isdisjoint((GPU_COUNTED, GPU_UNSEEN))
        return paragraph("Pace", f"{habit} {BLIND_TO_GPUS if is_blind else ''}")


def _say_wait(wait: dict[str, Any]) -> str:
    target = f"for {name_ranks(wait['for'])}" if wait["for"] else f"in {wait['op']}"
    limit = f" (timeout {format_duration(wait['timeout'])})" if wait["timeout"] else ""
    waited = format_duration(wait["seconds"])
    return f"{name_ranks(wait['ranks'], 'has', 'have')} waited {waited} {target}{limit}."
