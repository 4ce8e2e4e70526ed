"""Showing ranks that wait for each other as a cycle."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

from ..._base.timing import LIKELY_AFTER
from ..proof import endless
from ..snapshot import Evidence, Snapshot, Wait
from ..state import Demand, Pending, State
from .graph import Graph, WaitSet
from .mismatch import TIE_PATIENCE
from .states import is_held_by


@dataclass
class Deadlock:
    """Ranks whose waits can end only after each other."""

    #: One cycle: each step is the ranks of a wait set, which wait for some rank of the next.
    cycle: list[dict[int, Wait]]
    #: Every rank that is caught, also those that only wait for the cycle.
    caught: dict[int, Wait]


def certain_deadlock(graph: Graph) -> Deadlock | None:
    """A cycle that the counts prove."""
    return _find(graph, is_held_by, lambda wait_set: (wait_set.missing, wait_set.demand.spare))


def likely_deadlock(graph: Graph) -> Deadlock | None:
    """A cycle that also trusts where ranks are, and the order of a GPU's calls."""
    return _find(graph, _is_likely, lambda s: (s.awaited & s.demand.peers, _surely_spared(s)))


def possible_deadlock(graph: Graph) -> Deadlock | None:
    """A cycle of waits that have timed out, and so did need every rank that they lack."""
    return _find(graph, _is_possible, lambda s: (s.awaited, _surely_spared(s)))


def _surely_spared(wait_set: WaitSet) -> int:
    """How many peers a recv from any rank can do without. A collective may need any it lacks."""
    return wait_set.demand.spare if wait_set.longest.op == "recv" else 0


def _is_likely(snapshot: Snapshot, wait: Wait) -> bool:
    if snapshot.positions[wait.group].semantics.wait_means_done or wait.meeting:
        return wait.blocks_script
    is_long = wait.blocks_script or wait.seconds >= LIKELY_AFTER
    return wait.evidence != Evidence.ISSUED and is_long and not wait.is_queued


def _is_possible(snapshot: Snapshot, wait: Wait) -> bool:
    # A GPU is held by its oldest call, and not by those that are queued behind it.
    return (wait.evidence != Evidence.ISSUED or wait.runs_on_device) and not wait.is_queued


def _find(
    graph: Graph,
    holds: Callable[[Snapshot, Wait], bool],
    lacks: Callable[[WaitSet], tuple[frozenset[int], int]],
) -> Deadlock | None:
    """Run the proof's search on looser evidence, and follow what it catches round one cycle.

    `holds` says whether a wait is taken to hold its rank. `lacks` gives the ranks that a wait set
    lacks, and how many of them it can spare.
    """
    wait_sets: dict[Demand, WaitSet] = {}
    waits: dict[int, list[Pending]] = {rank: [] for rank in graph.ranks}
    for number, wait_set in enumerate(graph.wait_sets):
        lacking, spare = lacks(wait_set)
        demand = Demand(str(number), lacking, (), spare)
        wait_sets[demand] = wait_set
        for rank, wait in wait_set.waits.items():
            if holds(graph.ranks[rank], wait):
                waits[rank].append(Pending(demand, wait.key, holds=True))
    job = {rank: State(s.issued, tuple(waits[rank])) for rank, s in graph.ranks.items()}
    caught = {r: own[0].demand for r, own in endless(job, lambda demand: demand.peers).items()}
    if not caught:
        return None
    path: dict[Demand, int] = {}
    demand = caught[min(caught)]
    while demand not in path:
        path[demand] = len(path)
        demand = caught[min(demand.peers & caught.keys())]
    return Deadlock(
        [
            {r: w for r, w in wait_sets[step].waits.items() if caught.get(r) is step}
            for step in list(path)[path[demand] :]
        ],
        {rank: wait_sets[demand].waits[rank] for rank, demand in caught.items()},
    )


def is_tied(deadlock: Deadlock, graph: Graph) -> bool:
    """Whether it has no majority yet, while a member that would make one may be about to come."""
    sizes = sorted(map(len, deadlock.cycle))
    waits = {rank: wait for step in deadlock.cycle for rank, wait in step.items()}
    if sizes[-2:] != [sizes[-1]] * 2 or min(w.seconds for w in waits.values()) >= TIE_PATIENCE:
        return False
    awaited = {r for q in graph.wait_sets if not waits.keys().isdisjoint(q.waits) for r in q.absent}
    free = (graph.ranks[rank] for rank in awaited - deadlock.caught.keys())
    return any(not snapshot.gone for snapshot in free)
