"""Sets of ranks as short text, "0, 2-7": for people, and to keep messages small."""

from __future__ import annotations

from functools import lru_cache
from typing import Collection, Iterable

_MOST_RUNS_SHOWN = 8


def pack_ranks(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


@lru_cache(maxsize=256)
def unpack_ranks(text: str) -> frozenset[int]:
    ranks: set[int] = set()
    for run in filter(None, text.split(", ")):
        first, _, last = run.partition("-")
        ranks.update(range(int(first), int(last or first) + 1))
    return frozenset(ranks)


def name_ranks(ranks: Collection[int], singular: str = "", plural: str = "") -> str:
    """Name the ranks, with the verb that agrees: "rank 1 is", "ranks 0, 2-7 are"."""
    runs = pack_ranks(ranks).split(", ")
    listed = ", ".join(runs[:_MOST_RUNS_SHOWN])
    if len(runs) > _MOST_RUNS_SHOWN:
        listed += f", ... ({len(ranks)} in all)"
    if len(ranks) == 1:
        return f"rank {listed} {singular}".rstrip()
    return f"ranks {listed} {plural or singular}".rstrip()


def minority(variants: Collection[Collection[int]]) -> list[int]:
    """The ranks outside the largest variant; on a tie, all of them."""
    ordered = sorted(variants, key=len, reverse=True)
    tie = len(ordered) > 1 and len(ordered[0]) == len(ordered[1])
    return sorted({rank for variant in ordered[0 if tie else 1 :] for rank in variant})
