"""Putting a report where people look: the console, the report folder and torchrun's error file."""

from __future__ import annotations

import dataclasses
import os
import time

from .._diagnose.snapshot import Snapshot
from .._log import log
from .._report.files import write_private, write_report, write_state
from .._report.report import Report
from .._torch.elastic import error_file_text
from .mailbox import Mailbox
from .node import NodeFolder


class Publisher:
    def __init__(self, rank: int, folder: str, node: NodeFolder, agent: int | None) -> None:
        self._rank, self._folder, self._node, self._agent = rank, folder, node, agent
        self.error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
        self.mailbox = Mailbox.of_this_process()
        self._published_at = 0.0

    def say_once(self, task: str, event: str, message: str, **fields: object) -> bool:
        """Warn, if no other rank of this node has. Returns whether this one did."""
        with self._node.first_to(f"{self._agent} {task}") as first:
            if first:
                log.warning(event, message, **fields)
            return first

    def publish(self, report: Report, occasion: str = "") -> Report:
        """Returns the report with its path. Without an `occasion`, a repeat is not printed."""
        self._published_at = time.time()
        report = dataclasses.replace(report, path=os.path.join(self._folder, "report.txt"))
        task = f"{self._agent} report {report.kind} {report.culprits} {occasion}"
        with self._node.first_to(task) as first:
            if first:
                # The console comes first: a file system can hang.
                fields = {name: getattr(report, name) for name in ("kind", "culprits", "path")}
                log.error(
                    "report", str(report), summary=report.summary, advice=report.advice, **fields
                )
                self.mailbox.put_report(report)
                with log.guard(f"write to {self._folder}"):
                    write_report(report)
        self.write_error_file(report, self._rank, self.error_file)
        return report

    def dump(self, snapshot: Snapshot) -> None:
        with log.guard(f"write to {self._folder}"):
            write_state(self._folder, snapshot)

    def keep_trace(self, trace: bytes) -> None:
        if trace:
            write_private(os.path.join(self._folder, f"torch-trace-{self._rank}"), trace)

    def write_error_file(self, report: Report, rank: int, path: str) -> None:
        if path and not path.startswith(os.devnull):
            # torchrun calls the earliest failure the root cause, and counts whole seconds.
            when = self._published_at - (5 if rank in report.culprits else 2)
            with log.guard("write torchrun's error file"):
                write_private(path, error_file_text(report.summary, f"safedist: {report}", when))
