"""Whether any collective of this rank is with its GPU, cheaply enough for every sample."""

from __future__ import annotations

from typing import Sequence

from ..._record.groups import Group
from ..._state.pace import GPU_COUNTED, GPU_TIMED, GPU_UNSEEN, ON_HOST
from ..._torch import cuda, flight_recorder, nccl_backend


class GpuGlance:
    """Owns which recorders there are to ask. It makes no CUDA call."""

    def __init__(self) -> None:
        self.sight = ON_HOST
        self._recorders: set[str] = set()
        self._is_timed = nccl_backend.times_collectives()

    def follow(self, groups: Sequence[Group]) -> None:
        traits = [group.traits for group in groups if not group.waits_on_host]
        self._recorders = {trait.recorder for trait in traits if trait.records_completions}
        if not traits or not cuda.is_in_use():
            self.sight = ON_HOST
        elif not self._recorders or not self._rows():
            self.sight = GPU_UNSEEN
        else:
            is_timed = self._is_timed and self._recorders == {flight_recorder.CLASSIC}
            self.sight = GPU_TIMED if is_timed else GPU_COUNTED

    def may_be_waiting(self) -> bool:
        """torch notes a completion late, so only False is certain."""
        if self.sight == GPU_TIMED:
            return any(row.started > row.completed for row in self._rows())
        return self.sight == GPU_UNSEEN or any(r.enqueued != r.completed for r in self._rows())

    def _rows(self) -> list[flight_recorder.Counters]:
        return [row for name in self._recorders for row in flight_recorder.counters(name).values()]
