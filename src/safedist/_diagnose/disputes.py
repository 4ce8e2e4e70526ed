"""Rules for ranks that took different paths, so that no wait could help."""

from __future__ import annotations

from typing import Collection, Sequence

from .._timing import SETTLED
from .case import Case
from .deadlock import Deadlock, likely_deadlock
from .divergence import explain_absence, explain_mismatch
from .findings import BlockedInHandler, Deadlocked, Finding, Mismatched
from .mismatch import Mismatch
from .mistakes import mistake_in_cycle
from .path_mistakes import Parted


def proven_dispute(case: Case) -> Finding | None:
    for mismatch in case.mismatches:
        if mismatch.proven:
            return mismatched(case, mismatch)
    return deadlocked(case, case.deadlock) if case.deadlock else None


def likely_dispute(case: Case) -> Finding | None:
    for mismatch in case.mismatches:
        if mismatch.is_complete and max(w.seconds for w in mismatch.waits.values()) >= SETTLED:
            return mismatched(case, mismatch)
    likely = likely_deadlock(case.graph)
    if likely is None or case.has_tied_deadlock:
        return None
    involved = (case.ranks[rank] for step in likely.cycle for rank in step)
    helper = next(((s.rank, s.helpers[0]) for s in involved if s.helpers), None)
    return deadlocked(case, likely, helper)


def mismatched(case: Case, mismatch: Mismatch) -> Finding:
    sides = [ranks for _, ranks in mismatch.smallest_first()]
    why = explain_mismatch(case.graph, mismatch)
    return in_handler(case, sides) or Mismatched(sides, why, mismatch, case.ranks)


def deadlocked(case: Case, deadlock: Deadlock, helper: tuple[int, str] | None = None) -> Finding:
    sides = [list(step) for step in deadlock.cycle]
    waits = {rank: wait for step in deadlock.cycle for rank, wait in step.items()}
    wait_sets = [
        wait_set
        for wait_set in case.graph.wait_sets
        if any(wait_set.waits.get(rank) is wait for rank, wait in waits.items())
    ]
    late = [rank for rank, s in case.ranks.items() if not s.gone and not case.graph.wait_of(rank)]
    why = explain_absence(case.graph, wait_sets, waits, late)
    is_hidden = isinstance(why.mistake, Parted) and why.mistake.hidden is not None
    if not is_hidden and (mistake := mistake_in_cycle({wait.op for wait in waits.values()})):
        why = why._replace(mistake=mistake)
    if why.parting is None or why.parting.enclosed is None:
        why = why._replace(set_apart=())  # the cycle knows better who is only a bystander
    return in_handler(case, sides) or Deadlocked(sides, why, deadlock.cycle, case.ranks, helper)


def in_handler(case: Case, sides: Sequence[Collection[int]]) -> Finding | None:
    """An exception comes first, unless every rank is handling one."""
    involved = [case.ranks[rank] for side in sides for rank in side]
    handling = [snapshot for snapshot in involved if snapshot.handling and not snapshot.gone]
    return BlockedInHandler(handling) if 0 < len(handling) < len(involved) else None
