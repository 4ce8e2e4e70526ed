"""Telling a leak from a cache that levels off, a spike, or a job that is merely large."""

from __future__ import annotations

import math
from collections import deque
from typing import Sequence

#: Below this share of the limit, a cache that is still filling looks the same as a leak.
NEARLY_FULL = 0.9
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 2048
#: A trend is trusted for this many times as long as it has been seen.
_REACH = 4


class Trend:
    """Owns the recent samples of one resource. Only the thread that takes them calls it."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._used: deque[int] = deque(maxlen=_MOST_SAMPLES)

    def add(self, now: float, used: int) -> None:
        self._times.append(now)
        self._used.append(used)

    def rate_towards(self, limit: int) -> float:
        """The growth in a second, if that will soon reach `limit`. Otherwise 0."""
        if not self._used or not 0 < NEARLY_FULL * limit <= self._used[-1]:
            return 0.0
        times, used, count = list(self._times), list(self._used), _FEWEST_SAMPLES
        # A leak at each step shows in the last few samples, and one at each epoch only in many.
        while count <= len(used):
            is_new_high = used[-1] > max(used[: -count // 4])
            if is_new_high and (rate := _steady_rate(times[-count:], used[-count:], limit)):
                return rate
            count *= 2
        return 0.0


def _steady_rate(times: Sequence[float], used: Sequence[int], limit: int) -> float:
    """The growth in a second, if it is steady and will soon reach `limit`. Otherwise 0.

    It compares the lowest points of four quarters, which no spike can move.
    """
    quarter, left = len(used) // 4, limit - used[-1]
    floors = [min(used[start : start + quarter]) for start in range(0, len(used), quarter)]
    rises = [later - earlier for earlier, later in zip(floors, floors[1:])]
    # One jump is an allocation, and no trend.
    if min(rises) <= 0 or max(rises) > 3 * min(rises):
        return 0.0
    # Where each rise is smaller than the last, all that are still to come have a finite sum.
    ratio = math.sqrt(rises[-1] / rises[0])
    if ratio < 1 and rises[-1] * ratio / (1 - ratio) < left + used[-1] - floors[-1]:
        return 0.0
    seconds = times[-quarter] - times[0]
    rate = sum(rises) / seconds
    return rate if left <= rate * _REACH * seconds else 0.0
