"""Choosing one call, the same on every rank, without a collective.

Each rank counts its calls. When some rank has a wish, each holds its script, and posts its count.
No rank has then made the call after the highest count, so the wishes come true at that one. A round
has one outcome, since only the first rank to claim it may decide. One that takes too long is called
off, and tried again later.

If the store hangs, a held script goes on after a while. A call that was chosen later would not come
true on that rank, so a rank that has just waited for the store that long chooses none.
"""

from __future__ import annotations

import threading
from typing import Callable, Collection

from ..._base.log import log
from ..._base.store import StoreClient, StoreWorker, interval_for

#: Seconds between a rank's looks at the store: at rest, and at least while its script is held.
_AT_REST, _WHILE_HELD = 0.5, 0.01
#: The longest that a round holds the scripts, and the longest pause before the next try.
_PATIENCE, _LONGEST_PAUSE = 5.0, 60.0


class Agreement:
    """Owns the count of calls, and the thread that speaks for this rank."""

    def __init__(
        self,
        client: StoreClient,
        rank: int,
        world_size: int,
        timeout: float,
        wishes: Callable[[], Collection[str]],
    ) -> None:
        """`wishes` gives what this rank wants and has not been granted. It must return at once."""
        self._client, self._rank, self._world_size = client, rank, world_size
        self._wishes, self._clock = wishes, client.clock
        # Ranks that are ahead wait in a collective for those that are held.
        self._patience = min(_PATIENCE, timeout / 4) + 3 * interval_for(world_size)
        self._lock = threading.Lock()
        self._is_free = threading.Event()
        self._is_free.set()
        self._calls, self._round = 0, 0
        #: By the number of a call, the wishes that come true at it.
        self._granted: dict[int, list[str]] = {}
        self._held_since: float | None = None
        self._next_try, self._pause = 0.0, 0.0
        self._is_closed = False
        self._worker = StoreWorker(
            "agreement", "agree on a step", self._step, self._rest, client.clock
        )
        self._worker.start()

    @property
    def is_stalled(self) -> bool:
        """Whether no wish can come true for now, or for good."""
        return self._is_closed or self._client.is_cut_off(self._patience)

    def count_call(self) -> Collection[str]:
        """Returns the wishes that come true at this call."""
        # Waits are counted, and not seconds: a job that was suspended has not waited.
        waited = 0.0
        while True:
            with self._lock:
                if waited > 2 * self._patience:
                    self._is_free.set()
                if self._is_free.is_set() or self._is_closed or self._client.is_lost:
                    self._calls += 1
                    return self._granted.pop(self._calls, ()) if self._granted else ()
            self._clock.wait(self._is_free, _AT_REST)
            waited += _AT_REST

    def close(self) -> None:
        self._is_closed = True
        self._worker.stop()

    def _rest(self) -> float:
        shortest = _AT_REST if self._held_since is None else _WHILE_HELD
        return max(shortest, interval_for(self._world_size))

    def _step(self) -> None:
        if self._is_closed:
            return
        began = self._clock.now()
        if self._held_since is None and self._is_asked():
            self._answer(began)
        if self._held_since is not None:
            if self._clock.now() - self._held_since > self._patience:
                self._decide(0, [])
            if (decision := self._client.get_if_published(self._key("decision"))) is not None:
                self._follow(*decision)

    def _is_asked(self) -> bool:
        if self._open_wishes() and self._clock.now() >= self._next_try:
            return bool(self._client.add(self._key("asked")))
        return bool(self._client.read_counter(self._key("asked")))

    def _open_wishes(self) -> list[str]:
        with self._lock:
            granted = {wish for wishes in self._granted.values() for wish in wishes}
        return sorted(set(self._wishes()) - granted)

    def _answer(self, began: float) -> None:
        with self._lock:
            self._held_since = self._clock.now()
            self._is_free.clear()
        self._client.set(f"agreement/rank-{self._rank}", [self._calls, self._open_wishes()])
        if self._client.add(self._key("answers")) == self._world_size:
            # These are of this round unless it has been called off, and then the claim fails.
            keys = [f"agreement/rank-{rank}" for rank in range(self._world_size)]
            counts, wishes = zip(*self._client.get_many(keys))
            if self._clock.now() - began < self._patience:
                self._decide(max(counts) + 1, sorted(set().union(*wishes)))
            else:
                self._decide(0, [])

    def _decide(self, call: int, wishes: list[str]) -> None:
        """Call 0 calls the round off."""
        if self._client.add(self._key("claims")) == 1:
            self._client.publish(self._key("decision"), [call, wishes])
            if not call:
                log.warn_once("agreement", _CALLED_OFF)

    def _follow(self, call: int, wishes: list[str]) -> None:
        self._pause = 0.0 if call else min(2 * self._pause + self._patience, _LONGEST_PAUSE)
        self._round, self._next_try = self._round + 1, self._clock.now() + self._pause
        with self._lock:
            if call > self._calls and not self._is_closed:
                self._granted[call] = [*self._granted.get(call, ()), *wishes]
            self._held_since = None
            self._is_free.set()

    def _key(self, name: str) -> str:
        return f"agreement/{self._round}/{name}"


_CALLED_OFF = (
    "the ranks could not yet agree on a step at which to stop or save, and will try again. If that "
    "goes on, check that every rank calls should_stop() and step_done() equally often"
)
