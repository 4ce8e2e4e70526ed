"""Whom a member needs in gloo's broadcast, which flows down a binomial tree from its root."""

from __future__ import annotations

from typing import Sequence

#: In a larger group only the root says whom it needs, since equal waits are judged as one.
_MOST_MEMBERS = 64


def needed_by(rank: int, root: int, members: Sequence[int]) -> list[int]:
    """The root, and those that the rank receives from or sends to. `members` are in group order."""
    size, start = len(members), members.index(root)
    place = (members.index(rank) - start) % size
    if place and size > _MOST_MEMBERS:
        return []
    children = (place + (1 << bit) for bit in range(place.bit_length(), size.bit_length()))
    parent = place - (1 << place.bit_length() >> 1)
    places = {0, parent, *(child for child in children if child < size)} - {place}
    return sorted(members[(start + other) % size] for other in places)
