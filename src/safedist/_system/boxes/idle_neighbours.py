"""For how long another rank of this host has done nothing, without waiting for any rank's call."""

from __future__ import annotations

from time import monotonic
from typing import Collection

from ..._core.snapshot import Evidence, Phase, Presence
from ..proc.activity import Activity
from .neighbours import Neighbour, Neighbours

_PERIOD = 0.5


class IdleNeighbours:
    """Owns the readings of the other ranks' processes. One thread calls it, again and again."""

    def __init__(self, neighbours: Neighbours, store_ports: Collection[int]) -> None:
        self._neighbours, self._store_ports = neighbours, store_ports
        self._activities: dict[int, Activity] = {}
        self._idle_since: dict[int, float] = {}
        self._looked_at = 0.0

    def longest_idleness(self) -> float:
        now = monotonic()
        if now - self._looked_at >= _PERIOD:
            self._looked_at = now
            alive = self._neighbours.with_presence(Presence.LIVE, Presence.SILENT).values()
            idle = [n.pid for n in alive if n.pid and self._is_idle(n, n.pid)]
            self._idle_since = {pid: self._idle_since.get(pid, now) for pid in idle}
        return now - min(self._idle_since.values(), default=now)

    def _is_idle(self, neighbour: Neighbour, pid: int) -> bool:
        snapshot = neighbour.snapshot(Presence.LIVE)
        waits = any(wait.evidence != Evidence.ISSUED for wait in snapshot.waits)
        if waits or snapshot.phase not in (Phase.RUNNING, Phase.LEFT):
            return False
        if pid not in self._activities:
            self._activities[pid] = Activity(pid, neighbour.own_threads, self._store_ports)
        return not self._activities[pid].has_worked()
