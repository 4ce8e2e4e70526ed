"""Which report stands, once a job has gone on after an error."""

from unittest.mock import Mock

import pytest

from harness.made_up_states import position_after, wait_at
from safedist._core.snapshot import WORLD, Error, Evidence, Snapshot
from safedist._findings.judge import judge
from safedist._job.watchdog.policy import EndingPolicy
from safedist._job.watchdog.reporter import Reporter


def report_on_timeout_in(number):
    wait = wait_at(number, "barrier", Evidence.BROKEN, 61, 60)
    wait.key = f"world/barrier/{number}"
    error = Error("Timed out", "", [], echo="timeout")
    waiter = Snapshot(
        0, positions={WORLD: position_after(number, "0-1")}, waits=[wait], error=error
    )
    return judge([waiter, Snapshot(1, positions={WORLD: position_after(number - 1, "0-1")})]).report


@pytest.mark.parametrize(("number", "is_outdated"), [(6, True), (9, False)])
def test_a_late_verdict_on_an_error_that_the_job_got_over_is_outdated(number, is_outdated):
    observer, publisher = Mock(progress=0), Mock(publish=lambda report, occasion: report)
    policy = EndingPolicy("proof")
    reporter = Reporter(publisher, Mock(), observer, Mock(), policy, lambda report: report)
    reporter.publish(report_on_timeout_in(6))
    observer.progress = 3
    reporter.retract_if_recovered([])
    assert reporter.report is None
    assert reporter.is_outdated(report_on_timeout_in(number)) == is_outdated


def test_a_report_stands_while_torch_is_going_to_abort_a_rank():
    observer, publisher = Mock(progress=0), Mock(publish=lambda report, occasion: report)
    policy, own = EndingPolicy("proof"), Snapshot(0)
    reporter = Reporter(publisher, Mock(), observer, Mock(), policy, lambda report: report)
    report = reporter.publish(report_on_timeout_in(6))
    policy.note_verdict(0.0, judge([own, Snapshot(1, is_to_be_aborted=True)]), own)
    observer.progress = 3
    reporter.retract_if_recovered([])
    assert reporter.report is report
