"""The ranks that cost the job time: they are at work while their peers wait.

Shares of time are estimated from samples, and steps differ by chance. So an excess counts only if
it is large, far beyond its standard error, and there in nearly every part of the span.

That is, it must show in five of the span's six blocks, and still be `LEAST_COST` in the later half.
Where the time goes in rare stalls, that takes about 16 of them with two ranks, and fewer with more.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean
from typing import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from ..._base.frames import name_place
from ..._base.ranks import name_ranks, pack_ranks, unpack_ranks
from ..._core.evidence import pace
from ..._core.evidence.pace import BLOCKS, RankPace, Share, Span
from ..._core.snapshot import Announcement, Snapshot
from ..machine.cause import slowing_signs
from ..report import paragraph
from .excess import Excess, excess_by_phase, excess_of, lines_of_excess, name_excess

#: A smaller share of the job's time is not worth a notice.
LEAST_COST = 0.10
#: What is slow: the host, the GPU, or one of the two.
HOST, GPU, HOST_OR_GPU = "host", "gpu", "unknown"
#: The odds against chance at the first comparison. They grow, so that long jobs are safe too.
_ODDS = 2000
#: Ranks that are this close to the slowest are named with it, or not yet at all.
_ALIKE = 0.7

_MOST_HOSTS = _MOST_SIGNS = 3
BLIND_TO_GPUS = (
    "A slow GPU cannot be told from the ones that wait for it. With TORCH_NCCL_ENABLE_TIMING=1, "
    "torch's classic NCCL backend records when a GPU comes to each collective, and a slow GPU is "
    "named."
)

#: Picks the share of a span by which ranks are compared.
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
    #: HOST, GPU or HOST_OR_GPU.
    part: str
    excess: Excess
    #: The hosts that have several ranks, all of them slow.
    hosts: Sequence[str]
    #: Where the ranks lose their time in different phases: each set of ranks, and its excess.
    apart: Sequence[tuple[list[int], Excess]] = ()


@dataclass(frozen=True)
class _Slow:
    """The slow ranks of one span, and the peers that they were compared with."""

    ranks: Sequence[RankPace]
    others: Sequence[RankPace]
    cost: float
    seconds: float


def find_stragglers(ranks: Sequence[RankPace], comparisons: int = 1) -> Stragglers | None:
    """The stragglers that cost the job most, if any.

    `comparisons` counts how often the job has been looked at, each a chance to be fooled.
    """
    errors = -NormalDist().inv_cdf(1 / (_ODDS * comparisons * max(len(ranks), 1)))
    found = (_among(peers, ranks, errors) for peers in _peer_sets(ranks))
    return max(filter(None, found), key=lambda slow: slow.cost, default=None)


def largest_excess(ranks: Sequence[RankPace]) -> float:
    """By how much the slowest rank stands out in the latest window, even if only by chance."""
    sets = ([r.spans[0] for r in peers if r.spans] for peers in _peer_sets(ranks))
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


def _peer_sets(ranks: Sequence[RankPace]) -> list[list[RankPace]]:
    """The sets of ranks that can be compared.

    Peers make collectives together, and have the same place in their pipelines, if any.
    """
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


def _among(peers: Sequence[RankPace], job: Sequence[RankPace], errors: float) -> Stragglers | None:
    """The stragglers among `peers`. To count, an excess must be `errors` standard errors."""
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
            return _as_stragglers(slow, job, max(cost, most), False, part, excess)
    for slow in _slow_in_any_span(peers, _host, errors):
        excess = excess_of(slow.ranks, slow.others)
        # A host that never lets its GPU run dry costs nothing.
        if sight == pace.GPU_UNSEEN or (sight == pace.GPU_COUNTED and excess.has_starved_gpu):
            return _as_stragglers(slow, job, slow.cost, True, HOST, excess)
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
    """Leave out ranks that lose their time on a queue or a lock, beside one that is slow."""
    at_work = {rank.rank for rank in slow if rank.spans[number].on_process < cost / 2}
    hosts = {rank.host for rank in slow if rank.rank in at_work}
    return [rank for rank in slow if rank.rank in at_work or rank.host not in hosts]


def _slow_in(
    peers: Sequence[RankPace], number: int, shares: Sequence[Share], errors: float
) -> _Slow | None:
    """The peers whose `shares` of the span with that `number` stand out beyond chance."""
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
    """The lower quartile: most ranks may be slow, but one quick rank makes no stragglers."""
    return sorted(values)[(len(values) - 1) // 4]


def _extra_waiting(slow: _Slow, number: int) -> float:
    """By how much longer the others wait. Work costs the job no more than that."""
    least = min(rank.spans[number].waiting for rank in slow.ranks)
    return fmean(rank.spans[number].waiting for rank in slow.others) - least


def _slow_part(sight: str, cost: float, excess: Excess) -> str:
    if sight == pace.ON_HOST or excess.of_host >= cost / 2:
        return HOST
    # Where the hosts all spend their time alike, only the GPUs can differ.
    return GPU if sight == pace.GPU_TIMED and excess.total < cost / 2 else HOST_OR_GPU


def _as_stragglers(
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


def announcement(found: Stragglers, topic: str) -> Announcement:
    lines = [straggler_summary(found)]
    for alike, excess in found.apart:
        where = name_excess(excess, "its" if len(alike) == 1 else "their")
        lines += [f"  {name_ranks(alike)}, {where}", *lines_of_excess(excess)]
    if not found.apart and found.part != GPU:
        lines += lines_of_excess(found.excess)
    lines += paragraph("Also", _on_gpus(found))
    ranks = pack_ranks(rank.rank for rank in found.ranks)
    return Announcement(topic, "straggler", "\n".join(lines), straggler_fields(found), ranks)


def straggler_fields(found: Stragglers) -> dict[str, object]:
    is_gpu = found.part == GPU
    return {
        "ranks": [rank.rank for rank in found.ranks],
        "hosts": list(found.hosts),
        "cost": round(found.cost, 2),
        "is_upper_bound": found.is_upper_bound,
        "part": found.part,
        "phase": "" if is_gpu else found.excess.phase,
        "lines": [] if is_gpu else [name_place(frame) for frame in found.excess.lines],
    }


def straggler_summary(found: Stragglers) -> str:
    is_one = len(found.ranks) == 1
    its, share = "its" if is_one else "their", f"{found.cost:.0%} of its time"
    verb = "costs" if is_one else "cost"
    loss = f"may cost the job up to {share}" if found.is_upper_bound else f"{verb} the job {share}"
    if found.part == GPU:
        where = "on its GPU" if is_one else "on their GPUs"
    else:
        where = "in different phases" if found.apart else name_excess(found.excess, its)
    return f"{name_ranks([rank.rank for rank in found.ranks])} ({_hosts(found)}) {loss}, {where}"


def with_machines(said: Announcement, ranks: Mapping[int, Snapshot]) -> Announcement:
    """Add to a notice on slow ranks what is amiss on their hosts and GPUs."""
    signs = slowing_signs(unpack_ranks(said.slow_ranks), ranks)[:_MOST_SIGNS]
    clauses = " ".join(f"On {seen.host}, {seen}." for seen in signs)
    return replace(said, text="\n".join([said.text, *paragraph("Machine", clauses)]))


def _hosts(found: Stragglers) -> str:
    hosts = sorted({rank.host for rank in found.ranks})
    names = [f"all of {host}" if host in found.hosts else host for host in hosts[:_MOST_HOSTS]]
    more = len(hosts) - len(names)
    return ", ".join(names) + (f" and {more} more" if more else "")


def _on_gpus(found: Stragglers) -> str:
    if found.is_upper_bound:
        return (
            "The host is slow. torch does not say soon enough when a GPU has finished, so some or "
            "all of that time may be hidden behind the GPU's work."
        )
    if found.part == HOST and found.ranks[0].sight != pace.ON_HOST:
        return "The host is slow, and not the GPU."
    if found.part == GPU:
        return "The hosts keep the same pace: the GPU is slow, or has more work than the others."
    if found.part == HOST_OR_GPU:
        return "It cannot be told whether the host is slow there, or waits for a slow GPU."
    return ""
