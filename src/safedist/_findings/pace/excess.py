"""Where some ranks spend more time than others, or than they used to."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Collection, Iterable, Sequence

from ..._base.durations import format_duration
from ..._base.frames import Frame, frame_line
from ..._core.evidence import pace
from ..._core.evidence.pace import RankPace, Spent, StepTime
from ..._core.snapshot import Snapshot

_MOST_ROWS = 16


def step_table(ranks: Sequence[Snapshot], first: Collection[int]) -> list[str]:
    """The rows. Of a large job they show the `first` ranks, and those that wait least and most."""
    timed = {s.rank: s.step_time for s in ranks if s.step_time and s.step_time.seconds}
    if not timed:
        return []
    order = sorted(timed, key=lambda rank: (rank not in first, share(timed[rank], pace.WAITING)))
    shown = sorted({*order[: _MOST_ROWS - 4], *order[-4:]})
    phases = [phase for phase in pace.PHASES if any(share(timed[rank], phase) for rank in shown)]
    unit = "step" if any(timing.is_training for timing in timed.values()) else "call"
    rows = [["rank", unit, *phases]]
    for rank in shown:
        shares = (f"{share(timed[rank], phase):.0%}" for phase in phases)
        rows.append([str(rank), short_time(timed[rank].seconds), *shares])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    rest = len(timed) - len(shown)
    return [*lines, f"... and {rest} more, all in --json"] if rest else lines


def share(timing: StepTime, phase: str) -> float:
    return timing.split.get(phase, 0.0) / timing.seconds


#: A smaller share of the time is noise.
_NOISE = 0.03
_MOST_LINES = 2
#: So many ranks are enough to know where the usual rank spends its time.
_MOST_RANKS = 64

PHASE_NAMES = {
    pace.DATA: "data",
    pace.FORWARD: "forward",
    pace.BACKWARD: "backward",
    pace.OPTIMIZER: "optimizer",
    pace.GC: "garbage collection",
    pace.OTHER: "other",
    pace.PAUSE: "pauses",
    pace.WAITING: "waiting",
}
_WHERE = {
    pace.DATA: "in {its} DataLoader",
    pace.FORWARD: "in {its} forward pass",
    pace.BACKWARD: "in {its} backward pass",
    pace.OPTIMIZER: "in {its} optimizer",
    pace.GC: "in garbage collection",
    pace.OTHER: "in other code of {its} loop",
    pace.WAITING: "in waits for collectives",
}


@dataclass(frozen=True)
class Excess:
    """The share of the time that one side spends beyond the other, and where."""

    total: float
    #: The part of it in which the host cannot have been waiting for its GPU.
    of_host: float
    #: The phase that has most of it. Empty if it is spread over several.
    phase: str
    lines: Sequence[Frame]
    #: Whether the GPU was ever seen with no collective left, while the host was there.
    has_starved_gpu: bool


def excess_of(slow: Sequence[RankPace], others: Sequence[RankPace]) -> Excess:
    return difference(_work(slow), _work(others))


def excess_by_phase(
    slow: Sequence[RankPace], others: Sequence[RankPace]
) -> list[tuple[list[int], Excess]]:
    """The ranks that lose their time in each phase. Empty unless some clearly differ."""
    usual, alike = _work(others), defaultdict(list)
    for rank in slow:
        alike[difference(_work([rank]), usual).phase].append(rank)
    if len(alike.keys() - {""}) < 2:
        return []
    return [([r.rank for r in ranks], difference(_work(ranks), usual)) for ranks in alike.values()]


def _work(ranks: Sequence[RankPace]) -> list[Spent]:
    """Where these ranks spend their time on average, without waits and pauses."""
    spent = average([[*rank.phases, *rank.lines] for rank in ranks[:_MOST_RANKS]])
    return [part for part in spent if part.phase not in (pace.WAITING, pace.PAUSE)]


def average(profiles: Sequence[Iterable[Spent]], scale: float = 1.0) -> list[Spent]:
    sums: dict[tuple[str, Frame | None], Spent] = {}
    weight = scale / len(profiles)
    for spent in (spent for profile in profiles for spent in profile):
        found = sums.setdefault(
            (spent.phase, spent.frame), Spent(spent.phase, spent.frame, 0, 0, 0)
        )
        found.total += spent.total * weight
        found.own += spent.own * weight
        found.host += spent.host * weight
    return list(sums.values())


def difference(more: Sequence[Spent], less: Sequence[Spent]) -> Excess:
    """Where `more` spends time that `less` does not."""
    usual = {(spent.phase, spent.frame): spent for spent in less}
    extra = []
    for spent in more:
        other = usual.get((spent.phase, spent.frame)) or Spent("", None, 0, 0, 0)
        total, host = spent.total - other.total, max(spent.host - other.host, 0.0)
        if total >= _NOISE:
            extra.append(Spent(spent.phase, spent.frame, total, spent.own, min(host, total)))
    extra.sort(key=lambda spent: -spent.total)
    # Each phase has two sums, of its lines and of its whole, and the larger one counts.
    # Within a phase, a wait for the GPU on one side can cancel work at another line on the other.
    by_phase: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    of_host: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for spent in extra:
        by_phase[spent.phase][spent.frame is None] += spent.total
        of_host[spent.phase][spent.frame is None] += spent.host
    totals = {phase: max(sums) for phase, sums in by_phase.items()}
    total = sum(totals.values())
    lines = [spent for spent in extra if spent.frame and spent.total >= total / 4][:_MOST_LINES]
    return Excess(
        total,
        sum(map(max, of_host.values())),
        next((phase for phase, share in totals.items() if share > total / 2), ""),
        [spent.frame for spent in lines if spent.frame],
        any(spent.own for spent in lines or extra),
    )


def short_time(seconds: float) -> str:
    if seconds >= 10:
        return format_duration(seconds)
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"


def lines_of_excess(excess: Excess) -> list[str]:
    return [f"      {frame_line(frame)}" for frame in excess.lines]


def name_excess(excess: Excess, its: str) -> str:
    return _WHERE.get(excess.phase, "all through the step").format(its=its)
