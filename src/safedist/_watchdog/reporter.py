"""The report that stands on this rank. The first one does: what follows a failure is its echo."""

from __future__ import annotations

import threading
from typing import Callable, Sequence

from .._observe.observer import Observer
from .._record.groups import Group
from .._report.report import Report
from .._sinks.publisher import Publisher
from .._state import kinds
from .._state.snapshot import BROKEN, REGROUPING, Wait
from .abort_delay import AbortDelay
from .dumps import Dumps
from .exchange import Exchange, RoundResult
from .policy import EndingPolicy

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
        self._abort_delay = AbortDelay()
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def has_failed(self) -> bool:
        """A model mismatch does not count: the script may have caught it."""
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

    def retract_if_recovered(self, waits: Sequence[Wait]) -> None:
        """A later failure then gets a report of its own."""
        if self.report is None or self.report.kind in kinds.FINAL or is_held(waits):
            return
        if self._observer.progress > self._progress_at_report + 2:
            self.occasion = f"after round {self._result.number if self._result else 0}"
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


def is_held(waits: Sequence[Wait]) -> bool:
    """Where the host runs ahead, calls return although none completes."""
    return any(wait.is_unfinished or wait.evidence == BROKEN for wait in waits)


def _is_regrouping(report: Report) -> bool:
    """The job goes on, and the agent has said why its workers stop."""
    return report.kind == kinds.TERMINATED and any(s["signal"] == REGROUPING for s in report.ranks)


def _supersedes(new: Report, standing: Report) -> bool:
    return standing.kind == kinds.MODEL_MISMATCH and new.kind not in kinds.ECHOES_OF_SHARED_ERROR
