"""Comparing the ranks' pace over the store. Each posts its own, and the last rank reads them."""

from __future__ import annotations

import math
from typing import Callable

from ..._base.codec import decode
from ..._base.store import StoreClient
from ..._base.timing import EVENT_PERIOD
from ..._core.evidence.pace import BLOCKS, RankPace
from ..._core.snapshot import Announcement
from ..._findings.pace import slowdown, stragglers
from ..._findings.pace.probe import OwnPace
from ..._findings.pace.slowdown import Past
from ..._findings.pace.stragglers import Stragglers, find_stragglers, largest_excess, largest_pause

#: The time between comparisons, for each rank. Reading its pace takes a few thousandths of this.
_SECONDS_PER_RANK = 0.1
#: The most paces that the judge reads in one step, so that it is never late for a round.
_READ_AT_ONCE = 128
#: The same ranks are named again only if their share of the job's time has risen by this much.
_CLEARLY_WORSE = 0.2
_MOST_NOTICES = 5


class PaceCheck:
    """Owns what has been read and what has been said. It runs on the exchange's thread."""

    def __init__(
        self,
        client: StoreClient,
        rank: int,
        world_size: int,
        own: OwnPace,
        announce: Callable[[Announcement], None],
    ) -> None:
        self._client, self._rank, self._world_size = client, rank, world_size
        self._own, self._announce = own, announce
        # The last rank judges, since rank 0 has enough to do.
        self._is_judge = rank == world_size - 1
        self._slices_apart = math.ceil(world_size * _SECONDS_PER_RANK / own.timeline.slice_seconds)
        self._due, self._posts = BLOCKS, 0
        self._have_all_posted = False
        #: When the comparison that is under way may read, and what it has so far.
        self._read_from = math.inf
        self._read: list[RankPace] = []
        self._past, self._has_said_slowdown = Past(), False
        self._said: list[Stragglers] = []

    def step(self) -> None:
        if self._is_judge and (stretch := self._own.next_stretch()):
            self._past.add(stretch)
        if self._client.clock.now() >= self._read_from:
            self._read_on()
        if self._own.timeline.count >= self._due:
            self._post()

    def _post(self) -> None:
        client = self._client
        while self._due <= self._own.timeline.count:
            # A file grows with each call, so there the period does too.
            self._due += max(self._slices_apart, self._due // 4 if client.is_append_only else 0)
        client.set(f"pace/{self._rank}", self._own.summary())
        self._posts += 1
        if self._posts == 1:
            client.add("pace/posted")
        if self._is_judge:
            # By then the others have come to post theirs.
            self._read_from = min(self._read_from, client.clock.now() + EVENT_PERIOD)

    def _read_on(self) -> None:
        client, size = self._client, self._world_size
        self._have_all_posted = self._have_all_posted or client.read_counter("pace/posted") >= size
        if not self._have_all_posted:
            self._read_from = math.inf
            return
        keys = [f"pace/{rank}" for rank in range(len(self._read), size)[:_READ_AT_ONCE]]
        self._read += [decode(RankPace, posted) for posted in client.get_many(keys)]
        if len(self._read) == size:
            ranks, self._read, self._read_from = self._read, [], math.inf
            # A rank may have left, or lost the store. Clocks drift, too.
            oldest = 0.999 * max(rank.slices for rank in ranks) - 2
            self._judge([rank for rank in ranks if rank.slices >= oldest])

    def _judge(self, ranks: list[RankPace]) -> None:
        found = find_stragglers(ranks, comparisons=self._posts)
        if found is not None and self._is_news(found):
            self._said.append(found)
            self._announce(stragglers.announcement(found, f"straggler {len(self._said)}"))
        slower = None if found or self._has_said_slowdown else self._past.slowdown()
        # This rank may wait for a straggler that will be named soon, or for an evaluation.
        if slower and max(largest_excess(ranks), largest_pause(ranks)) < slower.loss / 2:
            self._has_said_slowdown = True
            sight = ranks[-1].sight
            self._announce(slowdown.announcement(slower, self._rank, self._world_size, sight))

    def _is_news(self, found: Stragglers) -> bool:
        ranks = {rank.rank for rank in found.ranks}
        said = [s for s in self._said if not ranks.isdisjoint(rank.rank for rank in s.ranks)]
        is_worse = all(found.cost >= earlier.cost + _CLEARLY_WORSE for earlier in said)
        return is_worse and len(self._said) < _MOST_NOTICES
