"""The job's set of nodes: who is lost, whether enough are left, and who may join."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator, Sequence

from ..._base.durations import format_duration
from ..._base.log import log
from ..._base.settings import Settings
from ..._base.timing import CLOCK, margin_for
from ..._findings.report import Report
from ..._job.sinks.agent_files import WorkerInfo
from ..._system.torch.rendezvous import Rendezvous
from . import node_reports
from .peers import AgentFlag, Peer, Peers

LONGEST_SILENCE = 120.0

#: The time for torch's exit barrier when every agent is known to be on its way there.
_SHORT_EXIT_BARRIER = 10.0


def silence_allowed(settings: Settings, info: WorkerInfo | None) -> float:
    """For how long a node may be silent before it counts as lost.

    `info` has the limits in force, once a worker has joined the job.
    """
    timeout = info.timeout if info else settings.timeout
    # Ranks that wait for the node fail by themselves at the timeout. The margin lets them do that
    # first, so that their handlers run.
    allowed = timeout + margin_for(timeout) if timeout <= LONGEST_SILENCE else LONGEST_SILENCE
    stall_timeout = (info and info.stall_timeout) or settings.stall_timeout
    return min(allowed, stall_timeout) if stall_timeout and settings.abort != "never" else allowed


class Nodes:
    """Reads `Peers` in the light of the current rendezvous, on the agent's main thread.

    It owns the two messages that concern whole nodes: the call to regroup, and a final report.
    """

    def __init__(self, peers: Peers, rendezvous: Rendezvous) -> None:
        self.peers, self._rendezvous = peers, rendezvous

    def has_enough_without(self, lost: Sequence[Peer]) -> bool:
        return self._rendezvous.has_enough_without([peer.name for peer in lost])

    def report_on_loss(self, seen: Report | None, lost: Sequence[Peer]) -> Report:
        """The report on the lost nodes. `seen` is this node's workers' own report, if any."""
        gone, left = [peer.as_lost() for peer in lost], len(self.peers.others) + 1 - len(lost)
        if self.has_enough_without(lost):
            return node_reports.survived(seen, gone)
        return node_reports.below_minimum(seen, gone, left, self._rendezvous.min_nodes)

    def call_to_regroup(self, lost: Sequence[Peer]) -> None:
        """Ask all agents to meet again without the `lost` ones, and say so in the log."""
        number, gone = self._rendezvous.round, [peer.as_lost() for peer in lost]
        message = {"regroup": number, "lost": [peer.name for peer in lost]}
        self.peers.send(message, once=f"regroup/{number}")
        cause = node_reports.name_loss(gone) if gone else "the nodes have changed"
        if self.has_enough_without(lost):
            plan = "restarting the workers, which does not count against --max_restarts"
        else:
            plan = (
                f"the job is below the minimum of {self._rendezvous.min_nodes}, "
                "so it waits for another node"
            )
        log.warning("regroup", f"{cause}: {plan}", lost=[node.host for node in gone])

    def is_called_to_regroup(self) -> bool:
        return bool(self._calls_to_regroup())

    def named_as_lost(self) -> list[Peer]:
        """The peers that a call to regroup has named as lost."""
        names = {name for call in self._calls_to_regroup() for name in call["lost"]}
        return [peer for peer in self.peers.others if peer.name in names]

    def send_final_report(self, report: Report) -> None:
        number = self._rendezvous.round
        message = {"final_report": report, "round": number}
        self.peers.send(message, once=f"final report/{number}/{report.kind}")

    def final_reports(self) -> Iterator[Report]:
        """The reports of the agents that have ended for good since the last rendezvous."""
        for message in self.peers.messages:
            if "final_report" in message and message["round"] == self._rendezvous.round:
                yield Report.from_dict(message["final_report"])

    def wait_for_others(self, timeout: float, has_failed: Callable[[], bool]) -> float | None:
        """This node has finished. Returns the time for torch's exit barrier, or None to skip it."""
        peers = self.peers
        peers.set_flag(AgentFlag.FINISHED)
        peers.is_alert = True

        def is_over() -> bool:
            return peers.store_is_gone or has_failed() or all(map(self._is_done, peers.others))

        if not CLOCK.wait_until(is_over, timeout, 0.05):
            message = (
                "this node has finished, and stops waiting for the others, which are still "
                f"working after {format_duration(timeout)}"
            )
            log.warning("exit-barrier", message)
        unfinished = [peer for peer in peers.others if not peer.has(AgentFlag.FINISHED)]
        if not unfinished:
            return _SHORT_EXIT_BARRIER
        # An agent that never counts is stock torchrun's, and expects this one in the barrier.
        return None if any(peer.count for peer in unfinished) else timeout

    def _is_done(self, peer: Peer) -> bool:
        # A node that has only paused may still need the store, which can end with this agent.
        patience = LONGEST_SILENCE if self._rendezvous.is_elastic else math.inf
        return peer.has(AgentFlag.ENDED) or peer.is_lost(patience) or peer.never_counts

    def _calls_to_regroup(self) -> list[dict[str, Any]]:
        return [m for m in self.peers.messages if m.get("regroup") == self._rendezvous.round]
