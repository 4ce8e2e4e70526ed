"""Workers that are idle before init: the notice, and the end of the job at the stall timeout.

Each agent posts the state of its workers, and that of rank 0 judges. Before it ends the job it
asks every agent for a last look, so that no old state decides.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

from ..._base.codec import decode, to_plain
from ..._base.log import log
from ..._base.settings import Settings
from ..._base.timing import CLOCK, notice_after
from ..._findings.notice import Notice
from ..._findings.report import Report
from . import idle_rules
from .idle_rules import NodeState
from .idle_workers import IdleWorkers
from .peers import Peers
from .workers import Workers

#: The judge reads no more states than this in a second.
_READS = 100
#: A state that has not changed for this many readings' time says nothing.
_STALE_AFTER = 6.0
_LAST_LOOK_PATIENCE = 60.0
#: The time after the first notice in which there is no other. It doubles with each.
_FIRST_SILENCE = 30.0
#: The time for the other agents to read the verdict, before their ranks lose the store.
_TO_HEAR = 5.0


def stall_timeout_in(settings: Settings) -> float | None:
    """The stall timeout, if the settings let it end a job."""
    return None if settings.abort == "never" else settings.stall_timeout


class IdleStart:
    """Owns the watch over one attempt until its workers join. Runs on the agent's main thread."""

    def __init__(
        self,
        workers: Workers,
        peers: Peers | None,
        settings: Settings,
        attempt: str,
        folder: str,
        post: Callable[[Notice], None],
    ) -> None:
        """`attempt` is the same name on every node. `folder` is below SAFEDIST_DIR."""
        self._workers, self._peers, self._post = workers, peers, post
        self._topic, self._all_idle_after = f"idle/{attempt}", notice_after(settings.timeout)
        pids = dict(zip(workers.ranks, workers.pids))
        self._own = IdleWorkers(pids, workers.files, settings.host, stall_timeout_in(settings))
        self._others = [peer.name for peer in peers.others] if peers else []
        self._period = max(1.0, len(self._others) / _READS)
        #: By agent: its latest state, and when that was first seen.
        self._seen: dict[str, tuple[NodeState, float]] = {}
        self._shared_at = self._quiet_until = float("-inf")
        self._heard, self._is_over, self._has_posted = 0, False, False
        self._request, self._asked_at = 0, float("-inf")
        #: The workers in a notice since they last worked, and whether any rank waited for them.
        self._told: set[tuple[int, bool]] = set()
        self._silence = _FIRST_SILENCE
        #: Set once idleness has ended the attempt.
        self.report: Report | None = None
        #: The report's folder. With a verdict it becomes that of the agent that judges, or nodes
        #: that share a disk would seem to have made an attempt each.
        self.folder = folder

    def look(self) -> None:
        self.listen()
        if self._is_over or self.report is not None:
            return
        files = self._workers.files
        is_ending = CLOCK.now() - self._asked_at < _LAST_LOOK_PATIENCE
        # After a report, the script may have caught the roll call's error and gone on.
        if not is_ending and (files.workers() or files.report()):
            self.stop()
        elif 0 in self._workers.ranks:
            self._judge(self._collect())
        else:
            self._share()

    def listen(self) -> None:
        """Obey the new messages from the agent that judges."""
        messages = self._peers.messages[self._heard :] if self._peers else []
        self._heard += len(messages)
        for message in messages:
            if message.get("topic") == self._topic and 0 not in self._workers.ranks:
                self._obey(message)

    def stop(self) -> None:
        self._is_over = True
        self._own.stop()

    def _obey(self, message: dict[str, Any]) -> None:
        if "notice" in message:
            notice = Notice(**message["notice"])
            log.warning(notice.kind, str(notice))
        elif "last_look" in message:
            self._asked_at = CLOCK.now()
            self._own.take_last_look(message["last_look"])
        elif "verdict" in message:
            self.report, self.folder = Report.from_dict(message["verdict"]), message["folder"]
            self.stop()
            if self._peers is not None:
                self._peers.add(f"{self._topic}/heard", 1)

    def _announce(self, **message: Any) -> None:
        """Send a message to every agent, and obey it here too."""
        if self._peers is not None:
            self._peers.send({"topic": self._topic, **message})
        self._obey({key: to_plain(value) for key, value in message.items()})

    def _share(self) -> None:
        state = self._own.state
        if self._peers is None or state is None or not self._is_time_to_share():
            return
        # Workers that start briskly cost the store nothing.
        self._has_posted |= any(w.quiet_for or w.waiting for w in state.workers)
        if self._has_posted:
            self._peers.post(self._topic, state)

    def _collect(self) -> list[NodeState | None]:
        """Each node's state, or None for a node of which nothing recent is known."""
        now, states = CLOCK.now(), {"": self._own.state}
        if self._peers is not None and self._is_time_to_share():
            for name, posted in self._peers.posts(self._topic).items():
                states[name] = decode(NodeState, posted)
        for name, state in states.items():
            if state and (name not in self._seen or self._seen[name][0].serial != state.serial):
                self._seen[name] = state, now
        seen = (self._seen.get(name) for name in ("", *self._others))
        nodes = [s[0] if s and now - s[1] < _STALE_AFTER * self._period else None for s in seen]
        # With some kinds of rendezvous, the other agents are not even known.
        is_whole = sum(len(node.workers) for node in nodes if node) == self._workers.world_size
        return nodes if is_whole else [*nodes, None]

    def _is_time_to_share(self) -> bool:
        if is_time := CLOCK.now() - self._shared_at >= self._period:
            self._shared_at = CLOCK.now()
        return is_time

    def _judge(self, nodes: Sequence[NodeState | None]) -> None:
        stall, limit = idle_rules.reason_to_end(nodes), idle_rules.stall_timeout_of(nodes)
        if CLOCK.now() - self._asked_at < _LAST_LOOK_PATIENCE:
            if all(node and node.answers == self._request for node in nodes):
                self._asked_at = float("-inf")
                if stall is not None and limit is not None:
                    self._end(idle_rules.report(stall, limit))
        elif stall is not None:
            self._request += 1
            self._announce(last_look=self._request)
        else:
            self._give_notice(nodes, limit)

    def _give_notice(self, nodes: Sequence[NodeState | None], limit: float | None) -> None:
        busy = {w.rank for node in nodes if node for w in node.workers if not w.quiet_for}
        self._told = {told for told in self._told if told[0] not in busy}
        stall = idle_rules.worth_a_notice(nodes, self._all_idle_after)
        news = {(worker.rank, bool(stall.waiting)) for worker in stall.idle} if stall else set()
        if stall is None or news <= self._told or CLOCK.now() < self._quiet_until:
            return
        self._told |= news
        self._quiet_until, self._silence = CLOCK.now() + self._silence, 2 * self._silence
        notice = idle_rules.notice(stall, limit)
        self._announce(notice=notice)
        self._post(notice)

    def _end(self, report: Report) -> None:
        self._announce(verdict=report, folder=self.folder)
        if (peers := self._peers) is not None:
            key, count = f"{self._topic}/heard", len(self._others) + 1
            CLOCK.wait_until(
                lambda: peers.is_cut_off(2) or peers.add(key, 0) >= count, _TO_HEAR, 0.1
            )
