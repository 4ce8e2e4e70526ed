"""The job's set of nodes: who is lost, whether enough are left, and who may join."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any, Callable, Sequence

from ..._base.durations import format_duration
from ..._base.log import log
from ..._base.ranks import name_ranks
from ..._base.settings import Settings
from ..._base.store import StoreClient
from ..._base.text import plural
from ..._base.timing import CLOCK, margin_for
from ..._findings import causes, kinds
from ..._findings.machine.cause import blaming
from ..._findings.report import Report
from ..._job.report_context import USE_ELASTIC_RANGE
from ..._job.sinks.agent_files import WorkerInfo
from ..._system.torch.rendezvous import Rendezvous
from ..._system.torch.torchrun import Action
from .peers import AgentFlag, LostNode, Peer, Peers
from .workers import Workers

LONGEST_SILENCE = 120.0
#: How long a node's agent is silent before the node is lost, once the workers have failed: with
#: an echo of a lost node, and otherwise.
_SILENCE_AFTER_ECHO, _SILENCE_AFTER_FAILURE = 3.0, 8.0

#: The time for torch's exit barrier when every agent is known to be on its way there.
_SHORT_EXIT_BARRIER = 10.0
#: An agent reads the messages right after each sign of life, and then its peers' flags.
_TIME_TO_READ = 0.7
#: For nodes whose end cannot be seen: as long as torch's agents wait for each other.
_TIME_TO_SAVE_UNSEEN = 300.0
_WHY_SILENT = (
    "The out-of-memory killer can end a whole container, and a host or its network can fail. The "
    "scheduler's log and `dmesg` there tell which."
)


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
    """Owns `Peers`, and reads them in the light of the rendezvous, on the agent's main thread.

    It sends the two messages that concern whole nodes: the call to regroup, and a final report.
    """

    def __init__(self, client: StoreClient, rendezvous: Rendezvous, settings: Settings) -> None:
        self.peers = Peers(client, rendezvous.name)
        self._rendezvous, self._settings = rendezvous, settings
        #: The nodes whose loss has made the agents regroup, until the next attempt.
        self.lost: list[Peer] = []
        self._warning_sent = ""

    def find_lost(self, is_echo: bool) -> list[Peer]:
        return self.peers.find_lost(_SILENCE_AFTER_ECHO if is_echo else _SILENCE_AFTER_FAILURE)

    def has_enough_without(self, lost: Sequence[Peer]) -> bool:
        return self._rendezvous.has_enough_without([peer.name for peer in lost])

    def follow_changes(self, workers: Workers) -> Action:
        """Regroup if another agent calls for it, a node has fallen silent, or one waits to join.

        Workers learn of a closed connection themselves, and the supervisor then drops that node.
        """
        peers = self.peers
        # Workers that have a report may be saving in a handler, which torchrun would let them do.
        know_of_failure = workers.files.report() is not None
        if calls := self.calls_to_regroup():
            names = {name for call in calls for name in call["lost"]}
            lost = [peer for peer in peers.others if peer.name in names]
            if lost and know_of_failure:
                return Action.CARRY_ON
            return self.regroup(workers, lost)
        allowed = silence_allowed(self._settings, workers.info)
        lost = [peer for peer in peers.others if peer.is_lost(allowed)]
        if lost and not know_of_failure:
            # Only the agent may have gone silent, so a job that still makes progress is left alone.
            stood_still = min(workers.idle_for, max(peer.silence for peer in lost))
            are_held_up = stood_still >= allowed or workers.all_wait_in_roll_call()
            if are_held_up and self.has_enough_without(lost):
                return self.regroup(workers, self.find_lost(is_echo=False))
        if not peers.store.hangs(1.0) and self._rendezvous.nodes_waiting():
            return self.regroup(workers, lost)
        return Action.CARRY_ON

    def regroup(self, workers: Workers, lost: list[Peer]) -> Action:
        """Ask all agents to meet again without the `lost` ones, and say so in the log."""
        self.lost = lost
        workers.files.announce_regrouping()
        number, gone = self._rendezvous.round, [peer.as_lost() for peer in lost]
        message = {"regroup": number, "lost": [peer.name for peer in lost]}
        self.peers.send(message, once=f"regroup/{number}")
        cause = _name_loss(gone) if gone else "the nodes have changed"
        if self.has_enough_without(lost):
            plan = "restarting the workers, which does not count against --max_restarts"
        else:
            plan = (
                f"the job is below the minimum of {self._rendezvous.min_nodes}, "
                "so it waits for another node"
            )
        log.warning("regroup", f"{cause}: {plan}", lost=[node.host for node in gone])
        return Action.REGROUP

    def calls_to_regroup(self) -> list[dict[str, Any]]:
        return [m for m in self.peers.messages if m.get("regroup") == self._rendezvous.round]

    def report_on_loss(self, seen: Report | None, lost: Sequence[Peer]) -> Report:
        """The report on the lost nodes. `seen` is this node's workers' own report, if any."""
        gone = [peer.as_lost() for peer in lost]
        silent = [node for node in gone if not node.left]
        summary, advice = _name_loss(gone), f"A signal stopped the agent on {gone[0].host}."
        if silent:
            first = next(peer for peer in lost if not peer.has(AgentFlag.LEAVING))
            advice = _advice_on_silence(silent[0].host, self._memory_warning_of(first))
        if not self._rendezvous.is_elastic:
            advice += f" A job that is started with {USE_ELASTIC_RANGE} survives this."
        elif self.has_enough_without(lost):
            advice = f"The job goes on without it, and it can join again. {advice}"
        else:
            remaining = plural(len(self.peers.others) + 1 - len(lost), "node")
            summary += (
                f", and the job cannot survive that: with {remaining} it is below the minimum of "
                f"{self._rendezvous.min_nodes}"
            )
            advice = (
                "Lower the minimum in --nnodes=MIN:MAX, or start spare nodes. With --max_restarts "
                f"above 0, the job waits for a replacement. {advice}"
            )
        kind = kinds.RANK_DIED if silent else kinds.TERMINATED
        culprits = sorted(rank for node in silent for rank in node.ranks)
        known = seen or Report(kind, [], "", "")
        report = replace(known, kind=kind, culprits=culprits, summary=summary, advice=advice)
        cause = causes.UNKNOWN if silent else causes.OUTSIDE
        report = replace(report, node_was_lost=bool(silent))
        return blaming(report, cause, [node.host for node in silent])

    def host_of_lost_store(self) -> list[Peer]:
        """The first node of a static job, if its store has gone and it never said that it would."""
        if not self._rendezvous.is_static or not self.peers.store.is_lost:
            return []
        if any(peer.has(AgentFlag.ENDED) for peer in self.peers.others):
            return []
        return [peer for peer in self.peers.others if peer.name == "0" and peer.count]

    def has_one_vanished(self) -> bool:
        lost = self.find_lost(is_echo=True) or self.host_of_lost_store()
        return any(not peer.has(AgentFlag.LEAVING) for peer in lost)

    def pass_on_memory_warning(self, workers: Workers) -> None:
        """Tell the others now, since a container that runs out of memory takes its agent along."""
        warning = workers.files.memory_warning()
        if warning and warning != self._warning_sent:
            self._warning_sent = warning
            self.peers.send({"memory": warning, "of": self._rendezvous.name, "at": time.time()})

    def _memory_warning_of(self, peer: Peer) -> str:
        """A sentence on the last warning of memory that the peer has passed on, if there is one."""
        for message in reversed(self.peers.messages):
            if message.get("of") == peer.name:
                age = format_duration(max(round(time.time() - message["at"]), 1))
                return f"{age} ago it warned: {message['memory']}."
        return ""

    def send_final_report(self, report: Report) -> None:
        number = self._rendezvous.round
        message = {"final_report": report, "round": number}
        self.peers.send(message, once=f"final report/{number}/{report.kind}")

    def wait_until_heard(self) -> None:
        """Let the others read this agent's messages and flags. The store may end with it."""
        self.find_lost(is_echo=True)
        CLOCK.sleep(_TIME_TO_READ)

    def final_reports(self) -> list[Report]:
        """The reports with which agents have ended this round."""
        return [
            replace(Report.from_dict(message["final_report"]), path="")
            for message in self.peers.messages
            if "final_report" in message and message["round"] == self._rendezvous.round
        ]

    def why_roll_call_cannot_complete(self, workers: Workers) -> Report | None:
        """The final report of another node's agent, if this node's workers wait for its ranks."""
        if self._settings.abort != "proof":
            return None
        for report in self.final_reports():
            others_go_on = report.kind == kinds.TERMINATED and self._rendezvous.is_elastic
            if not others_go_on and workers.all_wait_in_roll_call():
                return report
        return None

    def wait_until_all_ended(self, gives_up: Callable[[], bool]) -> None:
        """Wait until no other node has workers left. Without the store, allow them a fixed time."""
        peers = self.peers
        peers.is_alert = True

        def is_over() -> bool:
            # The agent that has taken the store along is one of those not seen to end.
            return gives_up() or len(self._unfinished()) <= peers.store.is_lost

        if not CLOCK.wait_until(is_over, _SILENCE_AFTER_FAILURE, 0.1):
            log.warning("requeue", "the requeue waits for the other nodes, which may be saving")
            CLOCK.wait_until(lambda: is_over() or peers.store.is_cut_off(), math.inf, 0.1)
            CLOCK.wait_until(is_over, _TIME_TO_SAVE_UNSEEN, 0.1)

    def have_finished_without_us(self) -> bool:
        has_one_finished = any(peer.has(AgentFlag.FINISHED) for peer in self.peers.others)
        return self._rendezvous.is_elastic and has_one_finished

    def _unfinished(self) -> list[Peer]:
        counting = (peer for peer in self.peers.others if not peer.never_counts)
        return [
            peer
            for peer in counting
            if not peer.has(AgentFlag.ENDED) and not peer.is_lost(_SILENCE_AFTER_FAILURE)
        ]

    def wait_for_others(self, timeout: float, has_failed: Callable[[], bool]) -> float | None:
        """This node has finished. Returns the time for torch's exit barrier, or None to skip it."""
        peers = self.peers
        peers.set_flag(AgentFlag.FINISHED)
        peers.is_alert = True

        def is_over() -> bool:
            return peers.store.is_lost or has_failed() or all(map(self._is_done, peers.others))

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


def rendezvous_host_lost(seen: Report | None, endpoint: str) -> Report:
    summary = (
        f"the node that hosts the rendezvous at {endpoint} was lost, and a c10d job cannot survive "
        "that"
    )
    advice = (
        "Start the job again. Point --rdzv_endpoint at the node that is least likely to go, or use "
        "an etcd server, which lives outside the job."
    )
    kind = kinds.RANK_DIED if seen is None or seen.kind in kinds.WITHOUT_CAUSE else seen.kind
    report = replace(seen or Report(kind, [], "", ""), kind=kind, summary=summary, advice=advice)
    if seen is not None and seen.cause == causes.OUTSIDE:
        return blaming(report, causes.OUTSIDE, report.culprit_hosts)
    report = replace(report, advice=f"{_WHY_SILENT} {advice}", node_was_lost=True)
    return blaming(report, causes.UNKNOWN, report.culprit_hosts)


def _advice_on_silence(host: str, warning: str) -> str:
    return " ".join(filter(None, [f"The agent on {host} no longer answers.", warning, _WHY_SILENT]))


def _name_loss(lost: Sequence[LostNode]) -> str:
    hosts = ", ".join(node.host for node in lost[:4]) + (", ..." if len(lost) > 4 else "")
    ranks = [rank for node in lost for rank in node.ranks]
    noun, verb = ("node", "was") if len(lost) == 1 else ("nodes", "were")
    what = "left" if all(node.left for node in lost) else f"{verb} lost"
    return f"{noun} {hosts} ({name_ranks(ranks)}) {what}" if ranks else f"{noun} {hosts} {what}"
