"""`--requeue`: whether a failed job goes back into SLURM's queue, and which agent puts it there."""

from __future__ import annotations

import signal
import threading

from ..._base.background import start_thread
from ..._base.log import log
from ..._base.timing import CLOCK
from ..._findings import causes, kinds
from ..._findings.machine.cause import MOST_HOSTS
from ..._findings.report import Report
from ..._system.launchers.scontrol import JobState, SlurmError, SlurmJob
from .nodes import Nodes

#: The seconds by which the agents of sound hosts come first, since a faulty one may not manage.
_HEAD_START = 2.0


class Requeuer:
    """Owns this agent's part in a requeue. The agent's main thread calls it.

    A signal alone never leads to one, since `scancel` and a launcher's clean-up send the same.
    """

    def __init__(self, job: SlurmJob, most: int, host: str) -> None:
        self._job, self._most, self._host = job, most, host
        self._on_signal: threading.Thread | None = None
        self._has_signal = self._is_ended = False

    def on_signal(self, report: Report | None, nodes: Nodes | None) -> None:
        """Requeue at once if SLURM is ending the job: SIGKILL may come while the ranks still save.

        That takes no time from them. `report` is one that the job had before the signal.
        """

        def requeue_if_ending() -> None:
            with log.guard("ask SLURM why the job is stopped"):
                state = self._job.state()
                if state.is_ending and state.ended_by and not _has_bug(report, nodes):
                    self._requeue(state, state.ended_by, _faulty_hosts(report), nodes)

        self.outlast_sigterm()
        self._on_signal = start_thread("requeue", requeue_if_ending)

    def after_failure(self, report: Report, has_asked: bool, nodes: Nodes | None) -> None:
        """`has_asked` says that the script has exited with the retry code."""
        if self._on_signal is not None:
            self._on_signal.join()
        if not report.is_worth_a_retry and self._on_signal is None:
            _tell("the job is not requeued: nothing shows that a machine or SLURM is the cause")
            return
        try:
            state = self._job.state()
            if not state.is_requeued and not _reason(report, has_asked, state, nodes):
                _tell("the job is not requeued: it has met no fault, preemption or time limit")
                return
            # A requeue stops every node, and another's ranks may still be saving.
            if nodes is not None and not state.is_ending:
                nodes.wait_until_all_ended(self._has_slurm_ended_job)
            hosts = _faulty_hosts(report)
            CLOCK.sleep(_HEAD_START * (self._host in hosts))
            state = self._job.state()
            if reason := _reason(report, has_asked, state, nodes):
                self._requeue(state, reason, hosts, nodes)
        except SlurmError as error:
            _tell(f"the job may not be requeued: {error}")

    def outlast_sigterm(self) -> None:
        """SLURM sends that signal several times, and also when another agent requeues the job."""

        def note(number: int, frame: object) -> None:
            self._has_signal = True

        signal.signal(signal.SIGTERM, note)

    def _has_slurm_ended_job(self) -> bool:
        """SLURM is asked only after a signal, which it sends whenever it ends a job."""
        has_signal, self._has_signal = self._has_signal, False
        self._is_ended = self._is_ended or (has_signal and self._job.state().is_ending)
        return self._is_ended

    def _requeue(self, state: JobState, reason: str, hosts: list[str], nodes: Nodes | None) -> None:
        # The count is 0 without the store. All may then try: SLURM requeues a job only once.
        if state.is_requeued or (nodes is not None and nodes.peers.add("requeue", 1) > 1):
            return
        number = self._job.restarts + 1
        if number > self._most:
            _tell(f"the job is not requeued after {reason}: --requeue={self._most} is used up")
        elif self._job.requeue():
            _tell(f"the job is requeued after {reason} ({number} of {self._most})")
            self._exclude(hosts, state)

    def _exclude(self, hosts: list[str], state: JobState) -> None:
        try:
            if nodes := self._job.exclude(hosts, state):
                _tell(f"the job will run without {', '.join(nodes)}")
            elif hosts:
                _tell(f"{', '.join(hosts)} cannot be left out: SLURM has no node of that name")
        except SlurmError as error:
            _tell(f"{', '.join(hosts)} could not be left out: {error}")


def _reason(report: Report, has_asked: bool, state: JobState, nodes: Nodes | None) -> str:
    """Why the job is to run again. Empty if it is not."""
    if _has_bug(report, nodes) or (nodes is not None and nodes.have_finished_without_us()):
        return ""
    if state.ended_by or state.is_ending:
        return state.ended_by  # empty after scancel
    if report.cause == causes.MACHINE:
        return "a machine's fault"
    if has_asked:
        return "the script asked for it"
    # With --kill-on-bad-exit, srun stops this agent before its ranks can notice the loss.
    is_lost = report.node_was_lost or (nodes is not None and nodes.has_one_vanished())
    return "the loss of a node" if is_lost else ""


def _has_bug(report: Report | None, nodes: Nodes | None) -> bool:
    """Whether the script is at fault on any node, or has exited there by itself."""
    reports = filter(None, [report, *(nodes.final_reports() if nodes else ())])
    return any(
        found.cause == causes.CODE
        or (found.cause == causes.UNKNOWN and found.kind == kinds.RANK_EXITED)
        for found in reports
    )


def _faulty_hosts(report: Report | None) -> list[str]:
    """It is empty if so many fail at once that the fault lies elsewhere."""
    hosts = report.culprit_hosts if report is not None and report.cause == causes.MACHINE else []
    return hosts if len(hosts) <= MOST_HOSTS else []


def _tell(message: str) -> None:
    log.warning("requeue", message)
