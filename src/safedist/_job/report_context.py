"""What a report says of how the job was started, which no snapshot holds."""

from __future__ import annotations

import dataclasses
import os

from .._report import wording_nodes
from .._report.report import Report
from .._sinks.agent_files import AgentFiles
from .._store.client import StoreClient
from .._torch import cuda
from .._torch.nccl_log import NcclLog
from .membership import Membership


class ReportContext:
    """Owns the reader of NCCL's log. Any thread may call it."""

    def __init__(
        self, rank: int, member: Membership, client: StoreClient, agent_files: AgentFiles
    ) -> None:
        self._rank, self._member = rank, member
        self._client, self._agent_files = client, agent_files
        self._nccl_log = NcclLog(cuda.nccl_library())

    def warnings(self) -> list[str]:
        said = [f"NCCL has warned on rank {self._rank}: {w}" for w in self._nccl_log.warnings()]
        return [*said, *self._member.suspects]

    def annotate(self, report: Report) -> Report:
        member = self._member
        report = dataclasses.replace(report, warnings=self.warnings())
        if report.culprits == [0] and not report.culprit_hosts:
            report.culprit_hosts = [member.first_host]  # it has gone with the store
        if not member.several_agents or self._agent_files.folder:
            return report
        store_host = member.first_host if self._client.is_lost else ""
        restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")
        return wording_nodes.under_stock_torchrun(report, store_host, restarts)
