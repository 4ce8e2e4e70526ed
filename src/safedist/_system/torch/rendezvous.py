"""The state of torchrun's rendezvous, static or dynamic, as far as an agent needs it."""

from __future__ import annotations

import contextlib
import threading
from datetime import timedelta
from typing import Any, Callable, Collection, TypeVar

from ..._base.background import call_with_deadline
from ..._base.log import log
from . import stores

_Result = TypeVar("_Result")
#: How long a later round waits for a node that it expects, in place of torch's 30 s.
_LAST_CALL = timedelta(seconds=3)


class Rendezvous:
    """Wraps torch's rendezvous handler, and remembers the nodes of the current round.

    The agent's main thread calls it. Calls that use the store run on a thread with a deadline.
    """

    def __init__(self, handler: Any, endpoint: str, shortens_last_call: bool) -> None:
        self._handler, self.endpoint = handler, endpoint
        self.run_id = str(handler.get_run_id())
        self._holder: Any = getattr(handler, "_state_holder", None)
        #: torch's own, since the agent then replaces it in the handler.
        self._nodes_waiting = handler.num_nodes_waiting
        self._is_calling = threading.Lock()
        #: The number of the round that this node is in; always 0 for a static rendezvous.
        self.round = 0
        self._members: set[Any] = set()
        self._expected: set[Any] = set()
        if self.is_elastic and shortens_last_call:
            with log.guard("shorten the rendezvous after a change of nodes"):
                self._shorten_later_rounds(handler._op_executor)

    @property
    def is_elastic(self) -> bool:
        return self._holder is not None and self._handler.settings.max_nodes > 1

    @property
    def is_static(self) -> bool:
        return self._holder is None

    @property
    def is_complete(self) -> bool:
        """Whether a dynamic rendezvous has finished a round, with or without this node."""
        return self._holder is not None and bool(self._holder.state.complete)

    @property
    def static_nodes(self) -> int:
        """The number of nodes of a static rendezvous, or 0 if the handler does not say."""
        return int(getattr(self._handler, "world_size", 0))

    @property
    def name(self) -> str:
        return str(self._handler._this_node if self._holder else self._handler.rank)

    @property
    def min_nodes(self) -> int:
        return int(self._handler.settings.min_nodes)

    @property
    def patience(self) -> float:
        """A little less than the silence after which torch drops a node, 15 s by default."""
        if self._holder is None:
            return 12.0
        settings = self._handler.settings
        limit = settings.keep_alive_interval.total_seconds() * settings.keep_alive_max_attempt
        return float(0.8 * limit)

    def own_client(self, least_timeout: float) -> Any:
        """A second client of the rendezvous' store, which gives up no sooner than torch's own.

        None for a job of one node, and while a static rendezvous has no store yet.
        """
        has_peers = self.is_elastic or self.static_nodes > 1
        store = getattr(self._handler, "_store", None)
        if not has_peers or store is None:
            return None
        return stores.second_client(store, max(store.timeout, timedelta(seconds=least_timeout)))

    def others(self) -> list[str]:
        """After a rendezvous: the other nodes, from the next one on."""
        if self._holder is None:
            ring = [str(rank) for rank in range(self.static_nodes)]
        else:
            state = self._holder.state
            self.round, self._members = state.round, set(state.participants)
            ring = [str(node) for node in sorted(state.participants)]
        at = ring.index(self.name) if ring and self.name in ring else None
        return [] if at is None else ring[at + 1 :] + ring[:at]

    def nodes_waiting(self) -> int:
        return self._call_or_give_up(self._nodes_waiting) or 0

    def has_enough_without(self, lost: Collection[str]) -> bool:
        self.nodes_waiting()  # refreshes the state
        return len(self._nodes_without(lost)) >= self.min_nodes

    def prepare(self, lost: Collection[str]) -> None:
        """Before another round: do not wait for the `lost` nodes' heartbeats to run out."""
        if self.is_elastic and self._members:
            self._call_or_give_up(lambda: self._expire(lost, only_in=self.round))
            self._expected = self._nodes_without(lost)

    def withdraw(self) -> None:
        if self.is_elastic:
            self._call_or_give_up(self._handler._stop_heartbeats)
            self._call_or_give_up(lambda: self._expire([self.name], only_in=None))

    def keep_open(self) -> None:
        """Keep torchrun from closing the rendezvous for all nodes as it ends."""
        self._handler.shutdown = lambda: True

    def _nodes_without(self, lost: Collection[str]) -> set[Any]:
        """The members and the nodes that wait to join, except the `lost` ones."""
        state = self._holder.state
        nodes = {*self._members, *state.wait_list, *getattr(state, "redundancy_list", ())}
        return {node for node in nodes if str(node) not in lost}

    def _expire(self, names: Collection[str], only_in: int | None) -> None:
        holder = self._holder
        with self._handler._heartbeat_lock:
            holder.sync()
            while only_in in (None, holder.state.round):
                beats = holder.state.last_heartbeats
                expiring = [node for node in beats if str(node) in names]
                if not expiring:
                    return
                for node in expiring:
                    beats[node] -= timedelta(days=1)
                holder.mark_dirty()
                holder.sync()

    def _shorten_later_rounds(self, executor: Any) -> None:
        """Complete a later round as soon as the nodes that are known to be coming are in."""
        join, wait = executor._add_to_participants, executor._add_to_wait_list
        settings = self._handler.settings

        def add_to_wait_list() -> None:
            wait()
            if not self._members:
                self._expected = {*executor._state.participants, *executor._state.wait_list}

        def add_to_participants() -> None:
            state = executor._state
            deadline = state.deadline
            join()
            if state.complete or not state.round or len(state.participants) < settings.min_nodes:
                return
            coming = (self._expected | state.wait_list) - state.participants.keys()
            if self._expected and not coming:
                executor._mark_rendezvous_complete()
            elif state.deadline != deadline:
                state.deadline -= settings.timeout.last_call - _LAST_CALL

        executor._add_to_wait_list = add_to_wait_list
        executor._add_to_participants = add_to_participants

    def _call_or_give_up(self, call: Callable[[], _Result]) -> _Result | None:
        """The call's result, or None if it fails or hangs, as when the store's host is gone."""

        def run() -> _Result | None:
            try:
                return call()
            except Exception:
                return None
            finally:
                self._is_calling.release()

        # Nothing else is caught on this thread, where a signal arrives as an exception.
        with contextlib.suppress(TimeoutError):
            if self._is_calling.acquire(blocking=False):
                return call_with_deadline("rendezvous", run, 3.0)
        return None
