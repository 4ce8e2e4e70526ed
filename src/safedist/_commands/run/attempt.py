"""One run of this node's workers, and the report on it if it fails."""

from __future__ import annotations

import dataclasses
import os
import secrets
import signal
import time
from typing import Any, Callable, Collection, Mapping, Sequence

from ..._base.codec import decode
from ..._base.durations import format_duration
from ..._base.log import log
from ..._base.ranks import name_ranks
from ..._base.settings import Settings
from ..._base.text import file_name, name_signal
from ..._base.timing import CLOCK
from ..._core.snapshot import Presence, Snapshot
from ..._findings import causes, kinds
from ..._findings.case import LostStore
from ..._findings.judge import judge
from ..._findings.machine.cause import blaming
from ..._findings.offline import (
    add_box_evidence,
    diagnose_death_in_exit,
    diagnose_from_boxes,
    diagnose_killed_job,
    fill_in,
)
from ..._findings.report import Report
from ..._job.sinks.agent_files import STOPPED_CODE
from ..._job.sinks.files import write_state
from .peers import AgentFlag, Peer, Peers
from .workers import Workers

#: An agent that has been silent for this long is not waited for.
_SILENT_AGENT = 3.0
#: The time that ranks on other nodes need for a verdict of their own.
_PATIENCE = 6.0
_MOST_STATES_SENT = 8
_ASKED_FOR_RETRY = "outside the job, as the script says by exiting with the retry code"


def report_folder(settings: Settings, run_id: str, restarts: int) -> str:
    """A new report folder, for a job whose ranks never agreed on one."""
    job = os.environ.get("SLURM_JOB_ID") or ("" if run_id == "none" else run_id)
    name = file_name(job or time.strftime("%Y%m%d-%H%M%S"))
    return os.path.join(settings.report_root, name, f"attempt-{restarts}-{secrets.token_hex(2)}")


class Attempt:
    """Owns what is known of one run of the workers, and shares it with the other agents.

    It runs on the agent's main thread.
    """

    def __init__(
        self,
        workers: Workers,
        peers: Peers | None,
        settings: Settings,
        spare_folder: str,
        retry_code: int,
    ) -> None:
        self.workers, self._peers, self._settings = workers, peers, settings
        self._spare_folder, self._retry_code = spare_folder, retry_code
        self._unresponsive: dict[int, Snapshot] = {}
        self._has_answered = False
        #: Gives the codes of the workers that have ended, also after a signal to the agent.
        self.exit_codes: Callable[[], Collection[int]] = tuple
        #: The report folder, if the agents have reached a verdict of their own.
        self.agreed_folder = ""

    @property
    def folder(self) -> str:
        if self.agreed_folder:
            return self.agreed_folder
        report, info = self.workers.files.report(), self.workers.info
        if report is not None:
            return os.path.dirname(report.path)
        return info.report_folder if info else self._spare_folder

    def has_failed_elsewhere(self) -> bool:
        return bool(self._messages())

    def asks_for_retry(self, codes: Collection[int]) -> bool:
        """Whether all workers that failed by themselves have exited with the retry code."""
        # Any failure may give 1, and the agent itself ends the other workers with SIGTERM.
        return self._retry_code != 1 and set(codes) - {0, -signal.SIGTERM} == {self._retry_code}

    def look(self) -> None:
        """While the workers run: end those that cannot end themselves, and report their state."""
        workers = self.workers
        workers.look()
        if workers.frozen_for and self._settings.abort != "never" and self._is_overdue():
            frozen = {**workers.unresponsive({}), **workers.kill_frozen()}
            self._unresponsive = {**frozen, **self._unresponsive}
            self.answer(None)
        elif self.has_failed_elsewhere() and not self._has_answered:
            self.answer(None)

    def find_report(self, codes: Mapping[int, int]) -> Report | None:
        """The report, once the workers have ended. `codes` are the failed ones' exit codes."""
        self._unresponsive = {**self.workers.unresponsive(codes), **self._unresponsive}
        own = self.workers.files.report()
        self.answer(own)
        self._wait_for_answers(own)
        report = self._report_from_evidence(own, codes) or self.report_on_stop()
        if report is None and codes:
            had_joined = self.workers.info is not None
            report = _workers_failed(codes, self._settings.host, had_joined)
            if self.asks_for_retry(codes.values()):
                report = dataclasses.replace(
                    report,
                    cause=causes.OUTSIDE,
                    cause_summary=_ASKED_FOR_RETRY,
                    advice="Start the job again.",
                )
            self._send(report, [])
        with log.guard(f"write to {self.folder}"):
            for snapshot in self._unresponsive.values():
                write_state(self.folder, snapshot)
        return report

    def report_on_stop(self) -> Report | None:
        """The report on ranks that have agreed to stop, unless one has then failed."""
        reason, codes = self.workers.files.reason_for_stop(), set(self.exit_codes())
        # Once one has exited, torch sends SIGTERM to those whose Python is still shutting down.
        if not reason or not codes <= {0, STOPPED_CODE, self._retry_code, -signal.SIGTERM} - {1}:
            return None
        summary = f"all ranks stopped at the same step, because of {reason}"
        report = Report(kinds.TERMINATED, [], summary, "Start the job again to go on.")
        return dataclasses.replace(report, cause=causes.OUTSIDE, cause_summary="outside the job")

    def answer(self, report: Report | None) -> None:
        """Tell the other agents what only this one can know."""
        peers, info = self._peers, self.workers.info
        unresponsive = self._unresponsive or self.workers.unresponsive({})
        if report is not None:
            self._send(report, [])
        if peers is not None and info is not None and not self._has_answered:
            self._has_answered = True
            if unresponsive or not self.has_failed_elsewhere():
                self._send(None, list(unresponsive.values())[:_MOST_STATES_SENT])
            peers.add(f"answered/{info.token}", 1)

    def _report_from_evidence(self, own: Report | None, codes: Mapping[int, int]) -> Report | None:
        """A report of this node's workers, or else of another node, or else from black boxes."""
        sent = [decode(Snapshot, state) for m in self._messages() for state in m["unresponsive"]]
        unresponsive = {**{state.rank: state for state in sent}, **self._unresponsive}
        if (report := own or self._report_from_peers()) is not None:
            return add_box_evidence(report, unresponsive)
        if self.workers.info is None:
            return None
        size = self.workers.info.world_size
        killed = [rank for rank, code in codes.items() if code < 0]
        return (
            self._killed_while_hung(size)
            or diagnose_from_boxes(unresponsive, size)
            or diagnose_death_in_exit(self.workers.final_states(), killed, size)
        )

    def _killed_while_hung(self, world_size: int) -> Report | None:
        """The report on a hang, if every rank was killed in it. Mere waiters are not to blame."""
        states = self._unresponsive.values()
        if len(states) < world_size or any(state.presence != Presence.DEAD for state in states):
            return None
        report = diagnose_killed_job(self.workers.last_moments(), world_size)
        return report if any(group["waits_for"] for group in report.overview["scenes"]) else None

    def _is_overdue(self) -> bool:
        """Whether some wait has run out. Until then it is no fault that every worker is frozen."""
        workers, own = self.workers, self.workers.files.report()
        assert workers.info is not None
        report = own or self._report_from_peers()
        culprits = report.culprits if report and report.kind in kinds.AT_TIMEOUT else []
        if workers.frozen_ranks().intersection(culprits):
            return True
        if own is not None:
            return False  # they know of the failure, and a handler may be saving with the GIL held
        if workers.frozen_for < workers.info.timeout:
            return False
        if self.has_failed_elsewhere():
            return True
        states = fill_in(workers.unresponsive({}), workers.info.world_size)
        return judge(states, LostStore()).overdue

    def _messages(self) -> list[dict[str, Any]]:
        """The agents' messages about this attempt."""
        info = self.workers.info
        if self._peers is None or info is None:
            return []
        return [message for message in self._peers.messages if message.get("token") == info.token]

    def _report_from_peers(self) -> Report | None:
        reports = (message["report"] for message in self._messages() if message["report"])
        return next((dataclasses.replace(Report.from_dict(r), path="") for r in reports), None)

    def _send(self, report: Report | None, unresponsive: list[Snapshot]) -> None:
        """States always go out. A report, or bare news of a failure, goes out once for the job."""
        info = self.workers.info
        if self._peers is not None and info is not None:
            topic = "report" if report else "failure"
            once = "" if unresponsive else f"{topic}/{info.token}"
            self._peers.send(
                {"token": info.token, "report": report, "unresponsive": unresponsive}, once
            )

    def _wait_for_answers(self, own: Report | None) -> None:
        peers, info = self._peers, self.workers.info
        if peers is None or info is None:
            return
        peers.is_alert = True
        local = own or diagnose_from_boxes(self._unresponsive, info.world_size)
        # A worker that the backend aborted knows nothing, while the other nodes may.
        needs_report = own is None and local is not None and local.kind == kinds.UNKNOWN

        def has_all() -> bool:
            expected = sum(map(_can_answer, peers.others))
            if peers.add(f"answered/{info.token}", 0) < expected + 1:  # this agent is one more
                return False
            return not (needs_report and expected and self._report_from_peers() is None)

        CLOCK.wait_until(lambda: peers.store.is_cut_off(3.0) or has_all(), _PATIENCE, 0.125)


def _can_answer(peer: Peer) -> bool:
    return not peer.never_counts and peer.silence < _SILENT_AGENT and not peer.has(AgentFlag.ENDED)


def _workers_failed(codes: Mapping[int, int], host: str, had_joined: bool) -> Report:
    """The report when only exit codes are known.

    The agent itself ends the other workers with SIGTERM, so that code counts only if it is the only
    one.
    """
    own = {rank: code for rank, code in codes.items() if code != -signal.SIGTERM} or codes
    code = own[min(own)]
    culprits = sorted(rank for rank in own if own[rank] == code)
    how = f"exited with code {code}" if code >= 0 else f"died of {name_signal(-code)}"
    when = "" if had_joined else " without having joined a process group"
    advice = f"Rank {culprits[0]}'s own output, earlier in the log of {host}, should say why."
    if code == -signal.SIGKILL:
        advice = f"The usual cause is the out-of-memory killer: look at `dmesg` on {host}."
    kind = kinds.RANK_EXITED if code >= 0 else kinds.RANK_DIED
    report = Report(kind, culprits, f"{name_ranks(culprits)} {how}{when}", advice)
    return blaming(report, causes.UNKNOWN, [host])


def stuck_in_kernel(ranks: Sequence[int], host: str, limit: float) -> Report:
    """The report on the workers that torch's agent calls UNHEALTHY."""
    summary = (
        f"{name_ranks(ranks)} stayed in uninterruptible sleep (state D) for "
        f"{format_duration(limit)}, the limit in TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"
    )
    advice = (
        "A process in that state waits in the kernel, usually for a disk, a file server or a "
        f"driver. Look at `dmesg` on {host}. If the wait was only slow, raise that limit."
    )
    return blaming(
        Report(kinds.RANK_FROZEN, sorted(ranks), summary, advice), causes.UNKNOWN, [host]
    )
