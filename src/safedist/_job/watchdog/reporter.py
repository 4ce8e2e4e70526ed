"""The report that stands on this rank, and the files that follow it."""

from __future__ import annotations

import ctypes
import dataclasses
import signal
import threading
from typing import Callable, Sequence

from ..._base.background import Background
from ..._core.snapshot import REGROUPING, Evidence, Phase, Presence, Snapshot, Wait
from ..._findings import kinds
from ..._findings.report import Report
from ..._record.calls.groups import Group
from ..._record.calls.registry import GroupRegistry
from ..._record.observer import Observer
from ..._record.signals.endings import get_handler, set_handler
from ..._system.boxes.neighbours import Neighbours
from ..._system.torch import cuda, flight_recorder
from ..sinks.publisher import Publisher
from .exchange import Exchange, RoundResult
from .policy import EndingPolicy

_DUMP_PATIENCE = 1.0
_VERDICT_PATIENCE, _OTHER_REPORTS_PATIENCE = 12.0, 4.0


class Reporter:
    """Owns the standing report. The watchdog's thread and the script's both publish through it."""

    def __init__(
        self,
        publisher: Publisher,
        dumps: Dumps,
        observer: Observer,
        exchange: Exchange,
        policy: EndingPolicy,
        annotate: Callable[[Report], Report],
    ) -> None:
        """`annotate` adds to a report what only this rank knows."""
        self._publisher, self._dumps, self._observer = publisher, dumps, observer
        self._exchange, self._policy, self._annotate = exchange, policy, annotate
        self._clock = exchange.client.clock
        self.report: Report | None = None
        #: Tells a failure from those that the job has recovered from.
        self.occasion = ""
        self._result: RoundResult | None = None
        self._progress_at_report = 0
        #: The waits in the report that was withdrawn last, each as its rank and key.
        self._outlived: set[tuple[int, str]] = set()
        self._abort_delay = _AbortDelay()
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def has_failed(self) -> bool:
        """Whether a failure stands. A model mismatch is none: the script may have caught it."""
        return self.report is not None and self.report.kind != kinds.MODEL_MISMATCH

    def publish(
        self, report: Report, result: RoundResult | None = None, occasion: str = ""
    ) -> Report:
        """Make `report` known on this node, unless an earlier one stands; return the standing."""
        with self._lock:
            if self.report is None or _supersedes(report, self.report):
                if not _is_regrouping(report):
                    report = self._publisher.publish(
                        self._annotate(report), occasion or self.occasion
                    )
                    own = result.snapshot if result else self._observer.snapshot()
                    self._dumps.write_states(report, own)
                self._progress_at_report, self._result = self._observer.progress, result
                self.report = report
                self._abort_delay.end()
            return self.report

    def is_outdated(self, report: Report) -> bool:
        """Whether it rests on an error that the job has got over, as a round under way then may."""
        return report.kind not in kinds.FINAL and any(
            wait["evidence"] == Evidence.BROKEN and (state["rank"], wait["key"]) in self._outlived
            for state in report.ranks
            if state["phase"] == Phase.RUNNING
            for wait in state["waits"]
        )

    def retract_if_recovered(self, waits: Sequence[Wait]) -> None:
        """Withdraw the report if the job has gone on, so that a later failure gets its own."""
        if self.report is None or self.report.kind in kinds.FINAL or is_held(waits):
            return
        if self._observer.progress > self._progress_at_report + 2 and not self._policy.is_doomed:
            self.occasion = f"after round {self._result.number if self._result else 0}"
            self._outlived = {(s["rank"], w["key"]) for s in self.report.ranks for w in s["waits"]}
            self.report = self._result = None
            self._policy.forget()
            self._publisher.agent_files.retract_report()

    def await_verdict(self) -> None:
        """Hold the calling thread until the job has been judged and every node has the report."""
        if not self.has_failed and not self._is_closed:
            request = self._exchange.request_round()
            self._clock.wait_until(
                lambda: self.has_failed or self._exchange.handled >= request,
                _VERDICT_PATIENCE,
                longest=0.02,
            )
        self.wait_until_all_reported()

    def tell_of_end(self) -> None:
        """Hold one more round, since the ranks that are ended last wait for this one to go."""
        exchange, request = self._exchange, self._exchange.request_round()
        self._clock.wait_until(
            lambda: (
                exchange.answered >= request or exchange.is_stopped or exchange.client.is_cut_off()
            ),
            _OTHER_REPORTS_PATIENCE,
            longest=0.02,
        )

    def wait_until_all_reported(self) -> None:
        if (result := self._result) is not None and not self._exchange.client.is_cut_off():
            self._clock.wait(result.all_reported, _OTHER_REPORTS_PATIENCE)

    def hold_back_torchs_abort(self, failed: Group) -> None:
        if failed.traits.aborts_after_error and self.report is None:
            self._abort_delay.begin()

    def close(self) -> None:
        self._is_closed = True
        self._abort_delay.end()


class Dumps:
    """Writes the files that follow a report. It runs on the thread that reports or aborts."""

    def __init__(
        self,
        publisher: Publisher,
        neighbours: Neighbours,
        groups: GroupRegistry,
        background: Background,
    ) -> None:
        self._publisher, self._neighbours = publisher, neighbours
        self._groups, self._background = groups, background
        self._own: Snapshot | None = None

    def write_states(self, report: Report, own: Snapshot) -> None:
        """Write this rank's state, and those of the neighbours that cannot write their own."""
        self._publisher.dump(own)
        self._own = own
        for rank, neighbour in self._neighbours.with_presence(
            Presence.DEAD, Presence.SILENT
        ).items():
            if not neighbour.left_in_order():
                self._publisher.dump(neighbour.snapshot())
                self._publisher.write_error_file(report, rank, neighbour.error_file)
        if not self._groups.has_device_group():
            self._write_flight_recorder()

    def write_devices(self) -> None:
        """Write the devices' traces and memory.

        Reading those can hang with the GIL held, so call this only under the last-resort exit.
        """
        if self._groups.has_device_group():
            self._write_flight_recorder()
        own, gpu = self._own, self._groups.gpu_in_use()
        if own is not None and gpu is not None:
            self._background.attempt("memory", lambda: self._write_memory(own, gpu), _DUMP_PATIENCE)

    def _write_flight_recorder(self) -> None:
        recorded = [group for group in self._groups.all() if group.traits.recorder]
        if recorded:
            # On a job that uses both, torchfrtrace is wanted for the device's backend.
            name = min(recorded, key=lambda group: group.waits_on_host).traits.recorder
            self._background.attempt(
                "trace",
                lambda: self._publisher.keep_trace(flight_recorder.dump(name)),
                _DUMP_PATIENCE,
            )

    def _write_memory(self, own: Snapshot, gpu: int) -> None:
        facts = {**own.facts, "device_memory": cuda.device_memory(gpu)}
        self._publisher.dump(dataclasses.replace(own, facts=facts))


class _AbortDelay:
    """Puts off the abort that torch begins once a backend has failed, so that the report is made.

    torch's hook for that takes the GIL, so with the GIL held the abort would never come. libc's
    sleep(), as the handler of SIGABRT, is called with the signal's number and sleeps for 6 s.
    """

    def __init__(self) -> None:
        self._sleep = ctypes.cast(ctypes.CDLL(None).sleep, ctypes.c_void_p).value
        self._replaced: int | None = None

    def begin(self) -> None:
        if get_handler(signal.SIGABRT) != self._sleep:
            self._replaced = set_handler(signal.SIGABRT, self._sleep)

    def end(self) -> None:
        if get_handler(signal.SIGABRT) == self._sleep:
            set_handler(signal.SIGABRT, self._replaced)


def is_held(waits: Sequence[Wait]) -> bool:
    """Whether a call is unfinished or broken. On a GPU, calls return although none completes."""
    return any(wait.is_unfinished or wait.evidence == Evidence.BROKEN for wait in waits)


def _is_regrouping(report: Report) -> bool:
    """Whether the agent stops its workers only to start them again, and has said so itself."""
    return report.kind == kinds.TERMINATED and any(s["signal"] == REGROUPING for s in report.ranks)


def _supersedes(new: Report, standing: Report) -> bool:
    return standing.kind == kinds.MODEL_MISMATCH and new.kind not in kinds.ECHOES_OF_SHARED_ERROR
