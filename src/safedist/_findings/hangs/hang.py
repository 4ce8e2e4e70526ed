"""The evidence that the rules for a hang read."""

from __future__ import annotations

from typing import Mapping, Sequence

from ..._base.timing import SETTLED
from ..._core.snapshot import UNRECORDED_WAITS, Phase, Presence, Snapshot, Wait
from ..._core.waits.graph import Graph, WaitSet
from ..case import Case, waits_in


class Hang:
    """Waits that did not end in time, and the ranks to which they lead.

    An unrecorded wait is one such as for a key of the store, or on a group object that the script
    has built.
    """

    def __init__(self, case: Case, wait_sets: Sequence[WaitSet]) -> None:
        self.case, self.graph, self.wait_sets = case, case.graph, wait_sets
        self.waits = waits_in(wait_sets)
        graph = case.graph
        roots = graph.roots(wait_sets) or graph.roots(_possibly_ahead_of(graph, self.waits))
        #: The ranks that are waited for, and are in no recorded wait themselves.
        self.late = [s for rank in sorted(roots) if (s := case.ranks[rank]).phase != Phase.FAILED]
        self.only_unrecorded_waits = any(s.presence == Presence.LIVE for s in self.late) and all(
            s.activity in UNRECORDED_WAITS for s in self.late
        )
        #: A rank in an unrecorded wait is blamed only if no other could be.
        self.to_blame = [
            s for s in self.late if self.only_unrecorded_waits or s.activity not in UNRECORDED_WAITS
        ]


def live_among(ranks: Sequence[Snapshot]) -> list[Snapshot]:
    return [snapshot for snapshot in ranks if snapshot.presence == Presence.LIVE]


def _possibly_ahead_of(graph: Graph, waits: Mapping[int, Wait]) -> list[WaitSet]:
    """Unfinished calls of the same ranks and about the same age, whose order is not known."""
    return [
        wait_set
        for wait_set in graph.wait_sets
        if any(
            wait.is_unfinished and rank in waits and wait.seconds > waits[rank].seconds - SETTLED
            for rank, wait in wait_set.waits.items()
        )
    ]
