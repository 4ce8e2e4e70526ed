"""Which rank is habitually last, from the times at which the ranks came to the same calls.

The times are those of each rank's last 64 calls, and of the ends of its last 64 forward passes, as
Python saw them.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Mapping, Sequence, Tuple

from ..._base.durations import format_duration
from ..._core.snapshot import DDP_STEP, END_OF_FORWARD

#: Group, operation, line, number, and the time on that rank's host.
CallTime = Tuple[str, str, str, int, float]

_FEWEST = 4
#: The share of the calls from one line at which a rank must come last.
_HABIT = 0.75
#: Less than this is noise. Between hosts it is also what their clocks may differ by unnoticed.
_NOISE, _CLOCK_ERROR = 0.003, 0.02


@dataclass
class Habit:
    """A rank that is habitually the last to reach one call."""

    rank: int
    #: At which call, how often it came last, and of how many times.
    call: str
    times: int
    of: int
    #: The median of its distance from the middle of the other ranks.
    seconds: float


@dataclass
class Arrivals:
    """The result of comparing when the ranks reached their calls."""

    habit: Habit | None
    #: The most calls from one line that the ranks could be compared on.
    compared: int

    def words(self, hosts: Mapping[int, str]) -> str:
        late = self.habit
        if late is None:
            if self.compared < _FEWEST:
                return "too few calls to compare the ranks."
            return "no rank is habitually last."
        by = f"{late.seconds * 1000:.0f} ms" if late.seconds < 1 else format_duration(late.seconds)
        return (
            f"rank {late.rank} ({hosts[late.rank]}) is habitually last, by {by}: "
            f"{late.times} of the last {late.of} times at {late.call}."
        )


def compare_arrivals(
    arrivals: Mapping[int, Sequence[CallTime]],
    hosts: Mapping[int, str],
    lags: Mapping[int, float | None],
) -> Arrivals:
    """`lags` hold the least by which each rank's clock is behind one common clock."""
    shifts = _clock_shifts(hosts, lags)
    by_call: dict[tuple[str, str, int], dict[int, float]] = defaultdict(dict)
    lines: dict[tuple[str, str, int], str] = {}
    ranks_in: dict[str, set[int]] = defaultdict(set)
    for rank, marks in arrivals.items():
        for group, op, line, number, at in marks:
            by_call[group, op, number][rank] = at + shifts.get(hosts[rank], 0.0)
            lines.setdefault((group, op, number), line)
            ranks_in[group].add(rank)
    by_line: dict[tuple[str, str, str], list[tuple[int, float]]] = defaultdict(list)
    for (group, op, number), times in by_call.items():
        if len(times) == len(ranks_in[group]) > 1:
            last = max(times, key=times.__getitem__)
            others = median(at for rank, at in times.items() if rank != last)
            by_line[group, op, lines[group, op, number]].append((last, times[last] - others))
    noise = _CLOCK_ERROR if len(set(hosts.values())) > 1 else _NOISE
    habits = [_habit(op, line, lasts) for (_, op, line), lasts in by_line.items()]
    late = [habit for habit in habits if habit and habit.seconds >= noise]
    return Arrivals(
        max(late, key=lambda habit: habit.seconds, default=None),
        max(map(len, by_line.values()), default=0),
    )


def _clock_shifts(hosts: Mapping[int, str], lags: Mapping[int, float | None]) -> dict[str, float]:
    """A reading is always a little stale, so a clock that it does not contradict is trusted."""
    least: dict[str, float] = {}
    for rank, lag in lags.items():
        if lag is not None:
            least[hosts[rank]] = max(lag, least.get(hosts[rank], lag))
    return {host: 0.0 if -_CLOCK_ERROR <= lag <= 0 else lag for host, lag in least.items()}


def _habit(op: str, line: str, lasts: Sequence[tuple[int, float]]) -> Habit | None:
    delays = defaultdict(list)
    for rank, seconds in lasts:
        delays[rank].append(seconds)
    rank = max(delays, key=lambda rank: len(delays[rank]))
    if len(lasts) < _FEWEST or len(delays[rank]) < _HABIT * len(lasts):
        return None
    what = "DDP's forward" if op == DDP_STEP else op
    call = f"{what} ({line})" if line and op != END_OF_FORWARD else what
    return Habit(rank, call, len(delays[rank]), len(lasts), round(median(delays[rank]), 4))
