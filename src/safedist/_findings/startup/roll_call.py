"""What the check-ins of a roll call show: missing ranks, and contradictions."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Collection, Mapping, Sequence

from ..._base.durations import format_duration
from ..._base.ranks import minority, name_ranks
from ..._core.snapshot import Snapshot
from .. import kinds
from ..report import Report
from .checkin import CheckIn, Problem

_MOST_LINES = 8

NOT_OPENED = "rank 0 has not opened the roll call"


def outdated(check_ins: Sequence[CheckIn]) -> set[CheckIn]:
    """Leftovers of an earlier attempt. Only counts from one agent can be compared."""
    newest: dict[tuple[str, int | None], int] = defaultdict(int)
    for c in check_ins:
        newest[c.host, c.agent] = max(newest[c.host, c.agent], c.restarts)
    return {c for c in check_ins if c.agent is not None and c.restarts < newest[c.host, c.agent]}


@dataclass(frozen=True)
class WorldSizesDiffer:
    """The processes do not agree on how many they are."""

    by_size: Mapping[int, Sequence[CheckIn]]

    @property
    def culprits(self) -> list[int]:
        return minority([[c.rank for c in side] for side in self.by_size.values()])


@dataclass(frozen=True)
class DuplicateRanks:
    """Several processes claim the same rank."""

    claimants: Sequence[CheckIn]
    #: Those whose script gave another rank than their launcher.
    overridden: Sequence[CheckIn]

    @property
    def culprits(self) -> list[int]:
        return sorted({c.rank for c in self.claimants})

    @property
    def passes_local_rank(self) -> bool:
        return bool(self.overridden) and all(c.rank == c.local_rank for c in self.overridden)


def find_contradiction(check_ins: Sequence[CheckIn]) -> WorldSizesDiffer | DuplicateRanks | None:
    by_size: dict[int, list[CheckIn]] = defaultdict(list)
    by_rank: dict[int, list[CheckIn]] = defaultdict(list)
    for check_in in check_ins:
        by_size[check_in.world_size].append(check_in)
        by_rank[check_in.rank].append(check_in)
    if len(by_size) > 1:
        return WorldSizesDiffer(dict(by_size))
    claimants = [c for rank in sorted(by_rank) for c in by_rank[rank] if len(by_rank[rank]) > 1]
    overridden = [c for c in claimants if c.launcher_rank not in (None, c.rank)]
    return DuplicateRanks(claimants, overridden) if claimants else None


def missing_ranks(present: Sequence[CheckIn], world_size: int) -> list[int]:
    return sorted(set(range(world_size)) - {c.rank for c in present})


def contradiction(check_ins: Sequence[CheckIn]) -> Report | None:
    found = find_contradiction(check_ins)
    if found is None:
        return None
    return _sizes_differ(found) if isinstance(found, WorldSizesDiffer) else _duplicates(found)


def _sizes_differ(found: WorldSizesDiffer) -> Report:
    sizes, evidence = sorted(found.by_size), []
    for size in sizes:
        side = found.by_size[size]
        evidence.append(f"{name_ranks([c.rank for c in side], 'says', 'say')} world_size={size}")
        evidence.append(f"    {side[0].line}")
    return Report(
        kinds.BAD_CONFIG,
        found.culprits,
        f"the ranks disagree on the world size: {' or '.join(map(str, sizes))}",
        "Give every node the same WORLD_SIZE: the number of processes on all nodes together, "
        "not the number of GPUs on one. Under a launcher, leave out world_size=.",
        evidence[: 2 * _MOST_LINES],
        ranks=_states([c for side in found.by_size.values() for c in side]),
    )


def _duplicates(found: DuplicateRanks) -> Report:
    ranks, claimants, overridden = found.culprits, found.claimants, found.overridden
    evidence = []
    for c in sorted(claimants, key=lambda c: (c.rank, c.host))[:_MOST_LINES]:
        given = f", though its {c.rank_variable} is {c.launcher_rank}" if c in overridden else ""
        evidence.append(f"pid {c.pid} on {c.host} says rank {c.rank}{given}")
    evidence.append(f"    {claimants[-1].line}")
    if overridden:
        advice = f"Leave out rank=, and safedist reads {overridden[0].rank_variable}."
        if found.passes_local_rank:
            cause = "The script passes its local rank as rank=, which repeats on every node."
            advice = f"{cause} {advice}"
    else:
        advice = (
            "Give each process its own RANK, and each node its own --node_rank. If these are two "
            "jobs, give each its own MASTER_PORT."
        )
    summary = f"{name_ranks(ranks, 'is', 'are each')} claimed by more than one process"
    return Report(kinds.BAD_CONFIG, ranks, summary, advice, evidence, ranks=_states(claimants))


def incomplete(present: Sequence[CheckIn], world_size: int, waited: float) -> Report:
    here = {c.rank for c in present}
    missing = missing_ranks(present, world_size)
    hosts = sorted({c.host for c in present})
    return Report(
        kinds.INIT_INCOMPLETE,
        missing,
        f"{name_ranks(missing)} never joined the job (waited {format_duration(waited)})",
        f"Read the log of {name_ranks(missing)}. If there is none, fewer than {world_size} "
        "processes were started: check the launcher's node and task counts against the world size.",
        [
            f"{name_ranks(here)} checked in, from {', '.join(hosts[:_MOST_LINES])}",
            f"    {present[0].line}",
        ],
        ranks=_states(present),
    )


def no_roll_call(me: CheckIn, obstacle: str, blame_rank_0: bool, waited: float) -> Report:
    """`me` gave up without ever hearing from rank 0."""
    return Report(
        kinds.INIT_INCOMPLETE,
        [0] if blame_rank_0 and me.rank != 0 else [],
        f"the job never started: {obstacle} (waited {format_duration(waited)})",
        "Read rank 0's log. If rank 0 is running, check that MASTER_ADDR and MASTER_PORT are the "
        "same on every node, and that no firewall blocks them.",
        _own_lines(me),
        ranks=_states([me]),
    )


def refused(me: CheckIn, summary: str, advice: str) -> Report:
    """`me` cannot be part of the job that it found."""
    return Report(kinds.BAD_CONFIG, [me.rank], summary, advice, _own_lines(me), ranks=_states([me]))


def _own_lines(me: CheckIn) -> list[str]:
    return [f"rank {me.rank} of {me.world_size} ({me.host}, pid {me.pid})", f"    {me.line}"]


def _states(check_ins: Sequence[CheckIn]) -> list[dict[str, object]]:
    return [
        Snapshot(
            c.rank, c.host, c.pid, facts={"world_size": c.world_size, "init": c.line}
        ).to_dict()
        for c in sorted(check_ins, key=lambda c: c.rank)[:32]
    ]


def not_checked_in(missing: Collection[int]) -> str:
    return f"{name_ranks(missing, 'has', 'have')} not checked in"


def not_opened_again(earlier_failure: Report | None) -> str:
    ending = f" ({earlier_failure.summary})" if earlier_failure else ""
    return (
        f"an earlier roll call at this address closed without this rank{ending}, and rank 0 has "
        "not opened a new one"
    )


def store_unreachable(address: str, reason: str) -> str:
    return f"the store at {address} cannot be reached ({reason})"


def still_waiting(obstacle: str, waited: float, timeout: float) -> str:
    return (
        f"waiting for the job to start: {obstacle} (waited {format_duration(waited)}, "
        f"timeout {format_duration(timeout)})"
    )


def left_over(me: CheckIn) -> Report:
    return refused(
        me,
        f"this rank {me.rank} is left over from an earlier attempt of the job",
        "The job goes on without it. If a shell script starts the workers, let it use "
        "`exec python ...`, so that a restart ends them.",
    )


def job_already_running(me: CheckIn, world_size: int) -> Report:
    if me.rank < world_size:
        conflict = f"another process is its rank {me.rank}"
    else:
        conflict = f"it has no rank {me.rank}"
    return refused(
        me,
        f"a job with world size {world_size} is already running at this address, and {conflict}",
        "If that is this job, give every process its own RANK and the same WORLD_SIZE. If it "
        "is another, choose another MASTER_PORT.",
    )


def cannot_listen(me: CheckIn, port: int, reason: str) -> Report:
    return refused(
        me,
        f"rank 0 cannot listen on port {port}: {reason}",
        "Another program has that port, or another process is rank 0 too. Choose another "
        "MASTER_PORT.",
    )


def impossible_address(me: CheckIn, problem: Problem) -> Report:
    return refused(me, problem.found, f"{problem.why} {problem.fix}")
