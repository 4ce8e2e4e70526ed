"""The ranks that cost the job time: they are at work while their peers wait.

Shares of time are estimated from samples, and steps differ by chance. So an excess counts only if
it is large, far beyond its standard error, and there in nearly every part of the span.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean
from typing import Callable, Iterator, Sequence

from .._state import pace
from .._state.pace import BLOCKS, RankPace, Share, Span
from .excess import Excess, excess_by_phase, excess_of
from .peer_sets import peer_sets

LEAST_COST = 0.10
#: What is slow: the host, the GPU, or one of the two.
HOST, GPU, HOST_OR_GPU = "host", "gpu", "unknown"
#: The odds against chance at the first comparison. They grow, so that long jobs are safe too.
_ODDS = 2000
#: Ranks that are this close to the slowest are named with it, or not yet at all.
_ALIKE = 0.7

_Measure = Callable[[Span], "Share | None"]


@dataclass(frozen=True)
class Stragglers:
    """Ranks that are slow, and what they spend the time on."""

    ranks: Sequence[RankPace]
    #: The share of the job's time, over the last `seconds`.
    cost: float
    seconds: float
    #: True if their GPUs may have had work meanwhile, so that the cost may be less.
    is_upper_bound: bool
    part: str
    excess: Excess
    #: The hosts that have several ranks, all of them slow.
    hosts: Sequence[str]
    #: Where the ranks lose their time in different phases: each set of ranks, and its excess.
    apart: Sequence[tuple[list[int], Excess]] = ()


@dataclass(frozen=True)
class _Slow:
    ranks: Sequence[RankPace]
    others: Sequence[RankPace]
    cost: float
    seconds: float


def find_stragglers(ranks: Sequence[RankPace], comparisons: int = 1) -> Stragglers | None:
    """`comparisons` counts how often the job has been looked at, each a chance to be fooled."""
    errors = -NormalDist().inv_cdf(1 / (_ODDS * comparisons * max(len(ranks), 1)))
    found = (_among(peers, ranks, errors) for peers in peer_sets(ranks))
    return max(filter(None, found), key=lambda slow: slow.cost, default=None)


def largest_excess(ranks: Sequence[RankPace]) -> float:
    """In the latest window, whether or not it is more than chance."""
    sets = ([r.spans[0] for r in peers if r.spans] for peers in peer_sets(ranks))
    columns = (
        [share.value for share in map(measure, spans) if share]
        for spans in sets
        for measure in (_own, _host)
    )
    return max((max(values) - _floor(values) for values in columns if values), default=0.0)


def largest_pause(ranks: Sequence[RankPace]) -> float:
    """In the latest window: by how much more a rank has paused than the one that has least."""
    shares = [rank.spans[0].paused for rank in ranks if rank.spans]
    return max(shares) - min(shares) if shares else 0.0


def _among(peers: Sequence[RankPace], job: Sequence[RankPace], errors: float) -> Stragglers | None:
    sight = peers[0].sight
    for slow in _slow_in_any_span(peers, _own, errors):
        excess, cost = excess_of(slow.ranks, slow.others), slow.cost
        if sight == pace.GPU_COUNTED:
            # torch notes completions late, and on each rank at another moment.
            cost = min(cost, excess.total)
        if cost >= LEAST_COST:
            part = _slow_part(sight, cost, excess)
            # The samples just after a completion are lost to the first measure.
            most = excess.of_host if part == HOST and sight == pace.GPU_COUNTED else 0.0
            return _describe(slow, job, max(cost, most), False, part, excess)
    for slow in _slow_in_any_span(peers, _host, errors):
        excess = excess_of(slow.ranks, slow.others)
        # A host that never lets its GPU run dry costs nothing.
        if sight == pace.GPU_UNSEEN or (sight == pace.GPU_COUNTED and excess.has_starved_gpu):
            return _describe(slow, job, slow.cost, True, HOST, excess)
    return None


def _own(span: Span) -> Share:
    return span.own


def _host(span: Span) -> Share | None:
    return span.host


def _slow_in_any_span(
    peers: Sequence[RankPace], measure: _Measure, errors: float
) -> Iterator[_Slow]:
    for number in range(min(len(rank.spans) for rank in peers)):
        shares = [measure(rank.spans[number]) for rank in peers]
        if all(shares) and (slow := _slow_in(peers, number, list(filter(None, shares)), errors)):
            is_own = measure is _own
            cost = min(slow.cost, _extra_waiting(slow, number)) if is_own else slow.cost
            if cost >= LEAST_COST:
                ranks = _without_followers(slow.ranks, number, cost)
                yield _Slow(ranks, slow.others, cost, slow.seconds)


def _without_followers(slow: Sequence[RankPace], number: int, cost: float) -> list[RankPace]:
    """A rank that loses its time on a queue or a lock may only wait for a slow one beside it."""
    at_work = {rank.rank for rank in slow if rank.spans[number].on_process < cost / 2}
    hosts = {rank.host for rank in slow if rank.rank in at_work}
    return [rank for rank in slow if rank.rank in at_work or rank.host not in hosts]


def _slow_in(
    peers: Sequence[RankPace], number: int, shares: Sequence[Share], errors: float
) -> _Slow | None:
    values = [share.value for share in shares]
    floor, top = _floor(values), max(values)
    if top - floor < LEAST_COST:
        return None
    others = [at for at, value in enumerate(values) if value < (floor + top) / 2]
    usual = fmean(values[at] for at in others)
    usual_blocks = [fmean(shares[at].blocks[b] or 0.0 for at in others) for b in range(BLOCKS)]
    slow = [at for at, value in enumerate(values) if value - usual >= _ALIKE * (top - usual)]
    # The quickest ranks may be so by chance, so the test is against all the rest.
    rest = len(values) - len(slow)
    of_rest = (sum(values) - sum(values[at] for at in slow)) / rest
    # If no rank were slow, each would scatter as they all do.
    error = math.sqrt(fmean(share.variance for share in shares) * (1 + 1 / max(len(slow), rest)))
    # Few steps say little of that scatter: this approximates Student's t.
    freedom = max(sum(rank.spans[number].steps - 1 for rank in peers), 1)
    margin = error * errors * (1 + (errors**2 + 1) / (4 * freedom))

    def is_slow(share: Share) -> bool:
        excess = share.value - usual
        in_blocks = [(own or 0.0) - of for own, of in zip(share.blocks, usual_blocks)]
        holds = [part > excess / 3 for part in in_blocks]
        # Or a slow start would do, with a little chance in the blocks after it.
        lasts = fmean(in_blocks[BLOCKS // 2 :]) >= max(LEAST_COST, excess / 2)
        return share.value - of_rest > margin and lasts and holds[-1] and sum(holds) >= BLOCKS - 1

    if not all(is_slow(shares[at]) for at in slow):
        return None
    lesser = (at for at, value in enumerate(values) if value - usual >= LEAST_COST)
    named = sorted({*slow, *(at for at in lesser if is_slow(shares[at]))})
    return _Slow(
        [peers[at] for at in named],
        [peers[at] for at in others if at not in named],
        fmean(values[at] for at in slow) - usual,
        peers[named[0]].spans[number].seconds,
    )


def _floor(values: Sequence[float]) -> float:
    """Most ranks may be slow. But of many, one that is quick makes no stragglers of the rest."""
    return sorted(values)[(len(values) - 1) // 4]


def _extra_waiting(slow: _Slow, number: int) -> float:
    """Work costs the job only as much as the others wait longer."""
    least = min(rank.spans[number].waiting for rank in slow.ranks)
    return fmean(rank.spans[number].waiting for rank in slow.others) - least


def _slow_part(sight: str, cost: float, excess: Excess) -> str:
    if sight == pace.ON_HOST or excess.of_host >= cost / 2:
        return HOST
    # Where the hosts all spend their time alike, only the GPUs can differ.
    return GPU if sight == pace.GPU_TIMED and excess.total < cost / 2 else HOST_OR_GPU


def _describe(
    slow: _Slow,
    job: Sequence[RankPace],
    cost: float,
    is_upper_bound: bool,
    part: str,
    excess: Excess,
) -> Stragglers:
    named, on_hosts = {rank.rank for rank in slow.ranks}, [rank.host for rank in slow.ranks]
    shared = {rank.host for rank in job if rank.rank not in named}
    hosts = sorted(host for host in set(on_hosts) - shared if on_hosts.count(host) > 1)
    apart = excess_by_phase(slow.ranks, slow.others) if part == HOST else []
    if apart:
        excess = replace(excess, phase="", lines=[line for _, e in apart for line in e.lines])
    return Stragglers(slow.ranks, cost, slow.seconds, is_upper_bound, part, excess, hosts, apart)
