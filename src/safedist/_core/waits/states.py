"""From the snapshots and their waits to what the proof is told."""

from __future__ import annotations

import zlib
from typing import Collection

from ..._base.timing import QUIET_FOR
from ..snapshot import POINT_TO_POINT, Evidence, Presence, Snapshot, Wait
from ..state import Pending, State
from .graph import Graph, counts_of, must_complete


def states_of(graph: Graph, disputed: Collection[tuple[int, str]]) -> dict[int, State]:
    """Each rank's state. `disputed` pairs ranks with groups on which they are in a mismatch."""
    waits: dict[int, list[Pending]] = {rank: [] for rank in graph.ranks}
    for wait_set in graph.wait_sets:
        hopeless = wait_set.demand._replace(is_hopeless=True)
        for rank, wait in wait_set.waits.items():
            snapshot = graph.ranks[rank]
            if snapshot.can_wait and _is_still_awaited(snapshot, wait):
                holds = is_held_by(snapshot, wait)
                is_disputed = (rank, wait.group) in disputed and _is_surely_in_collective(wait)
                waits[rank].append(
                    Pending(
                        hopeless if is_disputed else wait_set.demand,
                        wait.key,
                        _digest_of_counts(snapshot) if holds else "",
                        holds,
                        is_all_it_does=is_at_rest(snapshot) and not wait.trainer_continues,
                        remaining=wait.timeout and wait.timeout - wait.seconds,
                        can_be_hurried=not wait.is_from_anyone,
                    )
                )
    return {
        rank: counts_of(snapshot)._replace(
            waits=tuple(waits[rank]), is_quiet=is_over(snapshot) or is_at_rest(snapshot)
        )
        for rank, snapshot in graph.ranks.items()
    }


def is_held_by(snapshot: Snapshot, wait: Wait) -> bool:
    """Whether the script can do nothing else, and no other thread could do what it does not."""
    return (
        wait.blocks_script
        and wait.evidence != Evidence.ISSUED
        and not snapshot.helpers
        and not snapshot.gone
    )


def is_over(snapshot: Snapshot) -> bool:
    """Whether the rank's process is gone, or has nothing left to do."""
    return snapshot.presence == Presence.DEAD or snapshot.has_ended


def _is_surely_in_collective(wait: Wait) -> bool:
    is_sure = wait.evidence == Evidence.BLOCKED or wait.cannot_be_dropped or wait.runs_on_device
    return is_sure and wait.op not in POINT_TO_POINT


def is_at_rest(snapshot: Snapshot) -> bool:
    return snapshot.seconds_at_rest >= QUIET_FOR


def _is_still_awaited(snapshot: Snapshot, wait: Wait) -> bool:
    """Whether the wait goes on. After an error of the backend a device's does, a host's not."""
    if wait.evidence == Evidence.BROKEN:
        return wait.runs_on_device
    return must_complete(snapshot, wait)


def _digest_of_counts(snapshot: Snapshot) -> str:
    counts = [at.issued for at in snapshot.positions.values()], snapshot.meetings
    return f"{zlib.crc32(repr(counts).encode()):x}"
