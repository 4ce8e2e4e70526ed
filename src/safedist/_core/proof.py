"""The proof that some waits can never end.

A wait is *endless* if it lacks more peers than it can spare, and those peers are *lost*: gone, or
held by an endless wait of their own.

The argument. Suppose that X is the first rank to leave an endless wait. It needed a call that some
lost rank Y had not issued when Y was seen, whichever value within Y's bounds is true. So Y has
issued it since. But Y was gone, which is final, or held, so that it left its own endless wait
before X did. Both are impossible. No step assumes that the ranks were seen at one moment, and no
step asks where a rank is.

That a rank is held, and the bounds themselves, are inferred by a source and can be wrong for a
moment. So one look only makes a *claim*. The proof is what still holds of it at a look that began
afterwards, and finds the same ranks in the same waits with the same counts.

A false proof is mended in the source that gave a wrong bound, and never by a branch here.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Callable, FrozenSet, Mapping, NamedTuple, Tuple

from .state import Demand, Job, Pending, State

#: The ranks in endless waits, each with the mark of such a wait.
Claim = FrozenSet[Tuple[int, str]]
Missing = Callable[[Demand], FrozenSet[int]]


class Proof(NamedTuple):
    """The waits that two looks have shown to be endless, by rank. Only `prove` makes one."""

    waits: Mapping[int, list[Pending]]


def has_issued(state: State, rank: int, demand: Demand) -> bool | None:
    """Whether a peer has issued its part of a call. None if its bounds do not decide that."""
    for need in demand.needs:
        if need.peer in (None, rank):
            count = state.issued(demand.group, need.channel)
            if count.is_below(need.place):
                return False
            if need.suffices and count.least >= need.place:
                return True
    return None


def missing_from(job: Job, demand: Demand) -> frozenset[int]:
    """The peers that certainly have not done their part."""
    return frozenset(
        rank
        for rank in demand.peers
        if has_issued(job[rank], rank, demand) is False
        or (demand.is_unfinished and job[rank].has_died)
    )


def claim(job: Job) -> Claim:
    return frozenset((rank, wait.mark) for rank, waits in endless(job).items() for wait in waits)


def prove(job: Job, earlier: Claim) -> Proof | None:
    """`earlier` is the claim of a look that had ended before any state of `job` was taken."""
    unchanged = {
        rank: state._replace(waits=tuple(w for w in state.waits if (rank, w.mark) in earlier))
        for rank, state in job.items()
    }
    waits = endless(unchanged)
    return Proof(waits) if waits else None


def endless(job: Job, missing: Missing | None = None) -> dict[int, list[Pending]]:
    """The endless waits at one look. With another `missing`, the result is only a suspicion."""
    waiters: dict[Demand, list[tuple[int, Pending]]] = defaultdict(list)
    for rank, state in job.items():
        for wait in state.waits:
            waiters[wait.demand].append((rank, wait))
    # Ranks share their demands, which keeps the work linear in the size of the job.
    missed_in: dict[int, list[Demand]] = defaultdict(list)
    for demand in waiters:
        for rank in missing(demand) if missing else missing_from(job, demand):
            missed_in[rank].append(demand)

    # Take every held rank to be lost, and free each one whose waits could all end.
    holds = Counter(rank for pairs in waiters.values() for rank, wait in pairs if wait.holds)
    lost = {rank for rank, state in job.items() if state.is_gone or holds[rank]}
    lacks = Counter(demand for rank in lost for demand in missed_in[rank])

    def is_endless(demand: Demand) -> bool:
        return demand.is_hopeless or lacks[demand] > demand.spare

    may_end = [demand for demand in waiters if not is_endless(demand)]
    for demand in may_end:
        for rank, wait in waiters[demand]:
            holds[rank] -= wait.holds
            if wait.holds and not holds[rank] and not job[rank].is_gone:
                lost.remove(rank)
                before = list(filter(is_endless, missed_in[rank]))
                lacks.subtract(missed_in[rank])
                may_end += [other for other in before if not is_endless(other)]

    # A rank that only waits is lost too once its wait is endless. It never closes a cycle.
    found: dict[int, list[Pending]] = defaultdict(list)
    never_end = list(filter(is_endless, waiters))
    for demand in never_end:
        for rank, wait in waiters[demand]:
            found[rank].append(wait)
            if wait.is_all_it_does and rank not in lost:
                lost.add(rank)
                before = [other for other in missed_in[rank] if not is_endless(other)]
                lacks.update(missed_in[rank])
                never_end += filter(is_endless, before)
    return dict(found)
