"""A rank's latest collectives on one group. As one string, equal histories are read only once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Mapping, Sequence

from .snapshot import DDP_BACKWARD, DDP_STEP, Call, Position

_LONGEST = 32


@dataclass(frozen=True, eq=False)
class History:
    """Places are positions, or where ranks cannot compare those, the numbers of calls."""

    signatures: Mapping[int, str]
    #: The places between the recorded ones that DDP must have filled.
    of_ddp: range

    def at(self, place: int) -> str | None:
        """None if the rank has not come that far, or the record does not reach back to it."""
        return self.signatures.get(place) or (DDP_BACKWARD if place in self.of_ddp else None)


def pack(calls: Sequence[Call]) -> str:
    """`calls` are one group's, oldest first. The oldest DDP step marks where the record begins."""
    counted = [call for call in calls if call.signature or call.op == DDP_STEP][-_LONGEST:]
    kept = counted[:1] + [call for call in counted[1:] if call.signature]
    return "|".join(f"{call.number} {call.position} {call.signature}" for call in kept)


def read(at: Position, by_position: bool, with_ddp: bool) -> History:
    reached = (at.counter or at.reached) if by_position and with_ddp and at.steps else 0
    return _read(at.recent, by_position, reached)


@lru_cache(maxsize=1024)
def _read(text: str, by_position: bool, reached: int) -> History:
    signatures: dict[int, str] = {}
    places = []
    for entry in filter(None, text.split("|")):
        number, position, signature = entry.split(" ", 2)
        places.append(int(position if by_position else number))
        if signature:
            signatures.setdefault(places[-1], signature)  # a coalesced group shares a position
    return History(signatures, range(places[0], reached + 1) if places else range(0))
