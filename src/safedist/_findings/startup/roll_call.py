"""The reports and messages of a roll call that cannot complete, or has not completed yet."""

from __future__ import annotations

from collections import defaultdict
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
    """The check-ins of earlier attempts. Only the restart counts of one agent can be compared."""
    newest: dict[tuple[str, int | None], int] = defaultdict(int)
    for c in check_ins:
        newest[c.host, c.agent] = max(newest[c.host, c.agent], c.restarts)
    return {c for c in check_ins if c.agent is not None and c.restarts < newest[c.host, c.agent]}


def contradiction(check_ins: Sequence[CheckIn]) -> Report | None:
    """The report on processes that disagree on the world size, or claim the same rank."""
    by_size: dict[int, list[CheckIn]] = defaultdict(list)
    by_rank: dict[int, list[CheckIn]] = defaultdict(list)
    for check_in in check_ins:
        by_size[check_in.world_size].append(check_in)
        by_rank[check_in.rank].append(check_in)
    if len(by_size) > 1:
        return _sizes_differ(by_size)
    claimants = [c for rank in sorted(by_rank) for c in by_rank[rank] if len(by_rank[rank]) > 1]
    return _duplicates(claimants) if claimants else None


def _sizes_differ(by_size: Mapping[int, Sequence[CheckIn]]) -> Report:
    sizes, evidence = sorted(by_size), []
    for size in sizes:
        side = by_size[size]
        evidence.append(f"{name_ranks([c.rank for c in side], 'says', 'say')} world_size={size}")
        evidence.append(f"    {side[0].line}")
    return Report(
        kinds.BAD_CONFIG,
        minority([[c.rank for c in side] for side in by_size.values()]),
        f"the ranks disagree on the world size: {' or '.join(map(str, sizes))}",
        "Give every node the same WORLD_SIZE: the number of processes on all nodes together, "
        "not the number of GPUs on one. Under a launcher, leave out world_size=.",
        evidence[: 2 * _MOST_LINES],
        ranks=_states([c for side in by_size.values() for c in side]),
    )


def _duplicates(claimants: Sequence[CheckIn]) -> Report:
    ranks = sorted({c.rank for c in claimants})
    # The script of each of these gave another rank than its launcher.
    overridden = [c for c in claimants if c.launcher_rank not in (None, c.rank)]
    evidence = []
    for c in sorted(claimants, key=lambda c: (c.rank, c.host))[:_MOST_LINES]:
        given = f", though its {c.rank_variable} is {c.launcher_rank}" if c in overridden else ""
        evidence.append(f"pid {c.pid} on {c.host} says rank {c.rank}{given}")
    evidence.append(f"    {claimants[-1].line}")
    if overridden:
        advice = f"Leave out rank=, and safedist reads {overridden[0].rank_variable}."
        if all(c.rank == c.local_rank for c in overridden):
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
    """The report on ranks that never checked in."""
    here = {c.rank for c in present}
    missing = sorted(set(range(world_size)) - here)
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
    """The report of `me`, which gave up without ever hearing from rank 0."""
    return Report(
        kinds.INIT_INCOMPLETE,
        [0] if blame_rank_0 and me.rank != 0 else [],
        f"the job never started: {obstacle} (waited {format_duration(waited)})",
        "Read rank 0's log. If rank 0 is running, check that MASTER_ADDR and MASTER_PORT are the "
        "same on every node, and that no firewall blocks them.",
        _own_lines(me),
        ranks=_states([me]),
    )


def left_over(me: CheckIn) -> Report:
    return _refused(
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
    return _refused(
        me,
        f"a job with world size {world_size} is already running at this address, and {conflict}",
        "If that is this job, give every process its own RANK and the same WORLD_SIZE. If it "
        "is another, choose another MASTER_PORT.",
    )


def cannot_listen(me: CheckIn, port: int, reason: str) -> Report:
    return _refused(
        me,
        f"rank 0 cannot listen on port {port}: {reason}",
        "Another program has that port, or another process is rank 0 too. Choose another "
        "MASTER_PORT.",
    )


def impossible_address(me: CheckIn, problem: Problem) -> Report:
    return _refused(me, problem.found, f"{problem.why} {problem.fix}")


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


def _refused(me: CheckIn, summary: str, advice: str) -> Report:
    """The report of `me`, which cannot be part of the job that it found."""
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
