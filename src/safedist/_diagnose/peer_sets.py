"""The ranks that do the same work, and so can be compared."""

from __future__ import annotations

from collections import defaultdict
from typing import Hashable, Iterable, Sequence

from .._state.pace import RankPace


def peer_sets(ranks: Sequence[RankPace]) -> list[list[RankPace]]:
    """Peers make collectives together, and have the same place in their pipelines, if any."""
    together = _components(ranks, ((r.rank, group) for r in ranks for group in r.groups))
    pipeline = _components(ranks, ((r.rank, peer) for r in ranks for peer in r.peers))
    stages: dict[Hashable, int] = defaultdict(int)
    sets = defaultdict(list)
    for rank in sorted(ranks, key=lambda rank: rank.rank):
        stages[pipeline[rank.rank]] += 1
        stage = stages[pipeline[rank.rank]] if rank.peers else 0
        sets[together[rank.rank], stage, rank.is_training, rank.sight].append(rank)
    return [peers for peers in sets.values() if len(peers) > 1]


def _components(
    ranks: Sequence[RankPace], links: Iterable[tuple[int, Hashable]]
) -> dict[int, Hashable]:
    """For each rank, a name that all ranks share which `links` connect to it."""
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = node = parents[parent]
        return node

    for rank, other in links:
        parents[root(rank)] = root(other)
    return {rank.rank: root(rank.rank) for rank in ranks}
