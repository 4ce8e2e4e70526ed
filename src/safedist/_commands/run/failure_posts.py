"""Posting to the webhook: once for each failure of the job, by whichever agent is first."""

from __future__ import annotations

import os

from ..._base.background import Background
from ..._findings.notice import Notice
from ..._findings.report import Report
from ..._job.sinks.webhook import Webhook
from .peers import Peers


class FailurePosts:
    """Owns the webhook, and which failure is the current one. Runs on the agent's main thread."""

    def __init__(self, url: str) -> None:
        self._webhook = Webhook(url, Background()) if url else None
        self._attempt, self._recoveries, self._is_told = "", 0, False

    def begin_attempt(self, name: str) -> None:
        """`name` identifies the attempt, and is the same on every node."""
        self._attempt, self._recoveries, self._is_told = name, 0, False

    def note_recovery(self) -> None:
        """The workers have no report now, so their next failure is a new one."""
        self._recoveries, self._is_told = self._recoveries + self._is_told, False

    def tell(self, report: Report, peers: Peers | None, token: str) -> None:
        """Post the report, unless this or another agent has posted this failure.

        `token` is the workers' own name for the attempt, if they have got that far.
        """
        if self._webhook is None or self._is_told:
            return
        self._is_told = True
        key = f"posted/{token or self._attempt}/{self._recoveries}"
        # The count is 0 without the store, and then each node speaks for itself.
        if peers is None or peers.add(key, 1) <= 1:
            self._webhook.post_report(report, os.path.dirname(report.path))

    def tell_of_notice(self, notice: Notice, folder: str) -> None:
        """Post a notice that only this agent gives."""
        if self._webhook is not None:
            self._webhook.post_notice(notice, folder)

    def wait(self) -> None:
        if self._webhook is not None:
            self._webhook.wait()
