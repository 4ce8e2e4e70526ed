"""The other nodes' agents, and the messages between them, over the agents' store.

Each agent counts up one number, so a node's life is judged without comparing clocks.
"""

from __future__ import annotations

import enum
import threading
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

from ..._base.store import StoreClient, StoreWorker

_PERIOD = 0.5
#: At rest each agent follows only the next few in a ring, so that the store's load stays linear.
#: All follow the first node too, of which nothing more can be read if the store goes with it.
_FOLLOWED = 2


class AgentFlag(enum.Flag):
    """The high bits of an agent's count. It adds each at most once."""

    #: A signal has told it to leave, and it is stopping its workers.
    LEAVING = 1 << 40
    GONE = 1 << 41
    FINISHED = 1 << 42
    FAILED = 1 << 43
    #: Either of the ways to end by itself. Silence after that is no loss.
    ENDED = FINISHED | FAILED


@dataclass(frozen=True)
class LostNode:
    """A node that is no longer in the job, and the ranks that it had."""

    host: str
    ranks: Sequence[int]
    #: Whether a signal told it to leave.
    left: bool


@dataclass
class Peer:
    """What has been read of one other agent. The thread of `Peers` writes it, and any may read."""

    name: str
    #: 0 for an agent that never counts, such as stock torchrun's.
    count: int = 0
    #: For how long its count has been seen to stand still.
    silence: float = 0.0
    #: The agent was alive at some time after this moment.
    alive_after: float = 0.0
    #: When its count was last read, or 0 before the first reading.
    read_at: float = 0.0
    #: Its host and its ranks, once it has published them.
    identity: dict[str, Any] = field(default_factory=dict)

    @property
    def never_counts(self) -> bool:
        return bool(self.read_at) and not self.count

    def has(self, flags: AgentFlag) -> bool:
        """Whether the agent has set any of `flags`."""
        return bool(self.count & flags.value)

    def is_lost(self, patience: float) -> bool:
        if not self.count or self.has(AgentFlag.ENDED):
            return False
        return self.has(AgentFlag.GONE) or self.silence >= patience

    def as_lost(self) -> LostNode:
        host, ranks = self.identity.get("host", self.name), self.identity.get("ranks", [])
        return LostNode(host, ranks, self.has(AgentFlag.LEAVING))


class Peers:
    """Owns this agent's count, its view of the others, and the messages between them.

    The agent's main thread calls it. Every store call runs on its own worker, so no method hangs.
    """

    def __init__(self, client: StoreClient, name: str) -> None:
        #: Others may ask it only whether it is lost or hangs, which makes no call.
        self.store = client
        self._clock, self._name = client.clock, name
        self.others: list[Peer] = []
        #: What agents have sent to all, in the order of arrival.
        self.messages: list[dict[str, Any]] = []
        #: Set to follow every peer, and more often.
        self.is_alert = False
        self._flags = AgentFlag(0)
        self._newest_number = 0
        #: The numbers that agents have drawn for messages which have not been read yet.
        self._unread: list[int] = []
        #: What the others have posted, by topic and name, and the post or the reading under way.
        self._posts: dict[str, dict[str, Any]] = {}
        self._errand: threading.Event | None = None
        self._worker = StoreWorker(
            "peers", "exchange news with the other agents", self._cycle, self._pause, self._clock
        )
        self._worker.submit(self._begin)
        self._worker.start()

    def wait_for_store(self, patience: float) -> None:
        """Wait until the store answers or is lost, or its call has lasted for `patience`."""
        self._clock.wait_until(
            lambda: not self.store.hangs(1.0) or self.store.is_cut_off(patience), patience, 0.1
        )

    def meet(self, ring: Sequence[str], host: str, ranks: Sequence[int]) -> None:
        """A rendezvous has completed. `ring` are the other agents, from the next one on."""
        self.others, self.is_alert = [Peer(name) for name in ring], False
        identity = {"host": host, "ranks": ranks}
        self._worker.submit(lambda: self.store.publish(f"who/{self._name}", identity))

    def set_flag(self, flag: AgentFlag) -> None:
        if not self._flags & flag:
            self._flags |= flag
            self._run(lambda: self.store.add(f"beat/{self._name}", flag.value))

    def send(self, message: dict[str, Any], once: str = "") -> None:
        """Send a message to all agents. Of those with the same `once`, only the first goes out."""

        def task() -> None:
            if not once or self.store.add(f"sent/{once}") == 1:
                self.store.publish(f"message/{self.store.add('messages')}", message)

        self._run(task)

    def post(self, topic: str, value: object) -> None:
        """Replace what this agent says on `topic`. It does not wait, and may be skipped."""
        self._run_unless_busy(lambda: self.store.publish(f"{topic}/of/{self._name}", value))

    def posts(self, topic: str) -> dict[str, Any]:
        """What the others had posted at the last reading, by name. It begins the next reading."""

        def task() -> None:
            get = self.store.get_if_published
            read = {peer.name: get(f"{topic}/of/{peer.name}") for peer in self.others}
            self._posts = {topic: {name: value for name, value in read.items() if value}}

        self._run_unless_busy(task)
        return self._posts.get(topic, {})

    def add(self, key: str, amount: int) -> int:
        """Add to a number that all agents share. Returns the total, or 0 if the store is cut off.

        Messages that were sent before that total was reached have been read when this returns.
        """
        total = 0

        def task() -> None:
            nonlocal total
            total = self.store.add(key, amount)
            self._read_messages()

        self._run(task)
        return total

    def find_lost(self, patience: float) -> list[Peer]:
        """Wait until each peer has shown life, or has been silent for `patience`."""
        began, self.is_alert = self._clock.now(), True

        def is_settled(peer: Peer) -> bool:
            if peer.has(AgentFlag.LEAVING | AgentFlag.ENDED) or peer.never_counts:
                return True
            return peer.alive_after >= began or peer.silence >= patience

        self._clock.wait_until(
            lambda: self.store.is_lost or all(map(is_settled, self.others)), patience + 2, 0.05
        )
        return [p for p in self.others if p.is_lost(patience) or p.has(AgentFlag.LEAVING)]

    def stop(self) -> None:
        self._worker.stop()

    def _run(self, task: Callable[[], object]) -> None:
        """Run `task` on the worker, and wait for it unless the store is lost or hangs."""
        done = self._worker.submit(task)
        self._clock.wait_until(
            lambda: self._clock.wait(done, 0.02) or self.store.is_cut_off(2.0), 3.0
        )

    def _run_unless_busy(self, task: Callable[[], object]) -> None:
        if self._errand is None or self._errand.is_set():
            self._errand = self._worker.submit(task)

    def _begin(self) -> None:
        # A container that is started again can have the name of its predecessor.
        key = f"beat/{self._name}"
        self.store.add(key, 1 - self.store.read_counter(key))
        self._newest_number = self.store.read_counter("messages")

    def _pause(self) -> float:
        return _PERIOD / 2 if self.is_alert else _PERIOD

    def _cycle(self) -> None:
        self.store.add(f"beat/{self._name}")
        self._read_messages()
        first = min((peer.name for peer in self.others), default="")
        for place, peer in enumerate(self.others):
            if self.is_alert or place < _FOLLOWED or peer.name == first:
                self._read(peer)

    def _read(self, peer: Peer) -> None:
        now = self._clock.now()
        count = self.store.read_counter(f"beat/{peer.name}")
        if not peer.identity and count:
            peer.identity = self.store.get_if_published(f"who/{peer.name}") or {}
        if count != peer.count:
            peer.silence, peer.alive_after = 0.0, peer.read_at
        else:
            # A gap between readings may be a suspension of the whole job.
            peer.silence += min(now - peer.read_at, 2 * _PERIOD)
        peer.count, peer.read_at = count, now

    def _read_messages(self) -> None:
        newest = self.store.read_counter("messages")
        self._unread += range(self._newest_number + 1, newest + 1)
        self._newest_number = newest
        # One that is still being written, or never will be, must not hold up the later ones.
        for number in list(self._unread):
            if (message := self.store.get_if_published(f"message/{number}")) is not None:
                self.messages.append(message)
                self._unread.remove(number)
