"""Which dead ranks the backend has aborted because of a fault elsewhere."""

from __future__ import annotations

from functools import cached_property
from typing import Mapping

from ..channels import is_of_transfers
from ..snapshot import Evidence, Phase, Presence, Snapshot, Wait


def find_aborted_victims(ranks: Mapping[int, Snapshot]) -> frozenset[int]:
    """The dead ranks whose death only echoes a fault elsewhere."""
    witnesses = _Witnesses(ranks)
    return frozenset(
        rank for rank, s in ranks.items() if s.presence == Presence.DEAD and witnesses.excuse(s)
    )


class _Witnesses:
    """What the other ranks show about the reason for one rank's abort."""

    def __init__(self, ranks: Mapping[int, Snapshot]) -> None:
        self._ranks = ranks

    def excuse(self, dead: Snapshot) -> bool:
        if dead.has_faulty_gpu:
            return False
        if dead.error and dead.error.echo:
            return True
        if dead.signal != "SIGABRT":
            return False
        on_device = []
        for wait in dead.waits:
            backend = dead.positions[wait.group].semantics
            if backend.aborts_on_mismatch and wait.evidence != Evidence.ISSUED:
                return True
            if not backend.wait_means_done:
                on_device.append(wait)
        # torch's watchdog aborts at the timeout and after the loss of a peer, but also the rank
        # whose own kernel has failed.
        return bool(on_device) and (self._may_have_lost_a_rank or self._timed_out(dead, on_device))

    @cached_property
    def _may_have_lost_a_rank(self) -> bool:
        return any(_may_be_lost(snapshot) for snapshot in self._ranks.values())

    @cached_property
    def _live(self) -> list[Snapshot]:
        return [s for s in self._ranks.values() if s.presence == Presence.LIVE]

    def _timed_out(self, dead: Snapshot, waits: list[Wait]) -> bool:
        if min(waits, key=lambda wait: wait.seconds).has_expired:
            return True
        # A host that ran ahead has a young latest call. The members that it left behind have not.
        return any(
            wait.has_expired
            and wait.group in dead.positions
            and (wait.is_unfinished or _is_ahead(dead, s, wait.group))
            for s in self._live
            for wait in s.waits
        )


def _is_ahead(one: Snapshot, other: Snapshot, group: str) -> bool:
    counts = one.positions[group].issued.items()
    collectives = (pair for pair in counts if not is_of_transfers(pair[0]))
    return any(other.issued(group, channel).is_below(count.least) for channel, count in collectives)


def _may_be_lost(snapshot: Snapshot) -> bool:
    if snapshot.presence == Presence.DEAD:
        return snapshot.signal != "SIGABRT" and snapshot.phase != Phase.TERMINATED
    if snapshot.presence == Presence.LIVE:
        return snapshot.has_left
    return snapshot.phase == Phase.RUNNING and not snapshot.positions
