"""This rank's pace, as it is compared with the others' and with its own past."""

from __future__ import annotations

from functools import lru_cache
from typing import Iterator

from ..._diagnose.slowdown import Stretch
from ..._host import stacks
from ..._record.groups import Group
from ..._record.recorder import Recorder
from ..._state.pace import BLOCKS, ON_HOST, RankPace
from ..._state.snapshot import POINT_TO_POINT, Snapshot
from .sampler import Sampler
from .slices import spans_of, spent_in

_frame_at = lru_cache(maxsize=256)(stacks.frame_at)
#: Fewer steps than this differ too much by chance.
_STEPS_IN_STRETCH = 10
_FEWEST_CALLS = 6


class OwnPace:
    """Owns which slices have gone into a stretch. It runs on the exchange's thread."""

    def __init__(self, sampler: Sampler, recorder: Recorder, status: Snapshot) -> None:
        self._gpu, self.timeline = sampler.gpu, sampler.timeline
        self._recorder, self._status = recorder, status
        self._in_stretches = 0

    def summary(self) -> RankPace:
        timeline, status, sight = self.timeline, self._status, self._gpu.sight
        slices, groups = timeline.slices(), self._recorder.groups.all()
        phases, lines = spent_in([s for s in slices if s.steps][-2 * BLOCKS :], _frame_at)
        # A barrier or a send at the start says nothing of the work that a rank does.
        uses = {group.name: _uses_of(group) for group in groups}
        least = max(max(uses.values(), default=0) / 100, _FEWEST_CALLS)
        return RankPace(
            status.rank,
            status.host,
            timeline.count,
            sight,
            timeline.is_training,
            spans_of(slices, has_gpu=sight != ON_HOST),
            phases,
            lines,
            groups=[name for name, count in uses.items() if count >= least],
            peers=sorted({peer for group in groups for peer in _peers_on(group, least)}),
        )

    def next_stretch(self) -> Stretch | None:
        """The slices since the last one, once they hold enough steps."""
        count, slices = self.timeline.count, self.timeline.slices()
        fresh = slices[max(len(slices) - count + self._in_stretches, 0) :]
        steps = sum(part.steps for part in fresh)
        if steps < _STEPS_IN_STRETCH:
            return None
        self._in_stretches = count
        seconds = sum(part.seconds for part in fresh)
        return Stretch(seconds / steps, self.timeline.is_training, *spent_in(fresh, _frame_at))


def _uses_of(group: Group) -> int:
    return max(group.calls + group.steps, group.latest_counter)


def _peers_on(group: Group, least: float) -> Iterator[int]:
    for site in list(group.sites.values()):
        if site.op in POINT_TO_POINT and site.tally[0] >= least:
            yield from group.members if site.peer is None else [site.peer]
