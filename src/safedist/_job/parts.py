"""The smaller parts of a session: its black box, its pace, its port and a report's context."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import threading
import time
from dataclasses import replace
from typing import Any, Callable, Collection

from .._base.log import log
from .._base.settings import Settings
from .._base.store import StoreClient
from .._base.timing import SHORTEST_WINDOW, notice_after
from .._core.snapshot import Announcement, Presence, Snapshot
from .._findings import kinds
from .._findings.idle.probe import Idleness
from .._findings.pace.probe import OwnPace, Sampler
from .._findings.report import Report
from .._record.calls.recorder import Recorder
from .._record.calls.steps import Steps
from .._record.observer import Observer
from .._record.signals.handlers import Signals
from .._system.boxes.blackbox import BlackBox
from .._system.boxes.folder import NodeFolder
from .._system.proc import procfs
from .._system.torch import cuda, stores
from .._system.torch.nccl_backend import NcclLog
from .sinks.agent_files import AgentFiles
from .start.connect import Connection
from .start.membership import Membership
from .watchdog.exchange import Exchange
from .watchdog.pace import PaceCheck
from .watchdog.sign_off import SignOff

USE_ELASTIC_RANGE = "--nnodes=MIN:MAX --rdzv_backend=c10d"

#: The script, or a child that it has forked, may keep the server open for good.
_CLOSING = 0.5
#: The server closes its port a moment after its connections.
_AFTER_CONNECTIONS = 0.05


def header_of(
    identity: Snapshot, world_size: int, report_folder: str, error_file: str
) -> dict[str, Any]:
    """What another process needs to read the box, once this one is dead."""
    return {
        "snapshot": identity,
        "world_size": world_size,
        "report_folder": report_folder,
        "pid_space": procfs.pid_space(),
        "started": procfs.started_at(),
        "oom": procfs.oom_counter(),
        "main_thread": threading.main_thread().ident,
        "error_file": error_file,
    }


def open_box(folder: NodeFolder, rank: int, header: dict[str, Any], signals: Signals) -> BlackBox:
    """The signals' files lie beside it. If the folder cannot be written, it is kept in memory."""
    try:
        folder.create()
        box = BlackBox(folder.stem(rank) + ".box", header)
        signals.install(folder.stem(rank))
    except OSError as error:
        log.trouble(f"keep a black box in {os.environ.get('TMPDIR', 'the temp folder')}", error)
        return BlackBox(None, header)
    return box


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
        return under_stock_torchrun(report, store_host, restarts)


def under_stock_torchrun(report: Report, store_host: str, max_restarts: str) -> Report:
    """Say what torchrun does about a lost node. `store_host` is given if the store has gone."""
    unheard = [
        state["host"] if state["presence"] == Presence.SILENT else store_host
        for state in report.ranks
        if state["presence"] in (Presence.SILENT, Presence.UNSEEN)
        if state["rank"] in report.culprits or not report.culprits
    ]
    hosts = sorted(set(filter(None, unheard)))
    if report.kind not in kinds.FROM_AFAR or not hosts:
        return report
    advice = (
        f" If node {', '.join(hosts[:4])} is lost: torchrun spends a restart on that, and "
        f"--max-restarts is {max_restarts}. `safedist run {USE_ELASTIC_RANGE}` goes on without "
        "spending one."
    )
    return replace(report, advice=report.advice + advice)


def free_port(connection: Connection, sign_off: SignOff, hosts_store: bool) -> None:
    """Return once the port is free, or once it is clear that some rank still needs the store."""
    address = stores.address_of(connection.store)
    if address is None or stores.agent_hosts(address[1], os.environ):
        return
    if hosts_store:
        if sign_off.let_store_close():
            connection.store = None
        return
    # This rank may go on to bind the port, or to connect to the next job's store there. A plain
    # socket hears when the server has closed; torch's client would print a stack trace.
    connection.store = None
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        try:
            probe = stack.enter_context(socket.create_connection(address, _CLOSING))
        finally:
            has_detached = sign_off.let_store_close()
        if has_detached:
            probe.recv(1)
            time.sleep(_AFTER_CONNECTIONS)


class Pacing:
    """Owns two threads, and gives the observer their findings. `check` runs on the exchange's."""

    def __init__(
        self,
        *,
        settings: Settings,
        recorder: Recorder,
        steps: Steps,
        observer: Observer,
        exchange: Exchange,
        is_gpu_busy: Callable[[], bool],
        store_ports: Collection[int],
    ) -> None:
        self._status, self._exchange = observer.status, exchange
        window = max(notice_after(settings.timeout), SHORTEST_WINDOW)
        self._sampler = Sampler(recorder, steps, window, observer.trainer)
        self._idleness = Idleness(
            recorder,
            steps,
            trainer=observer.trainer,
            is_waiting=observer.is_waiting,
            seconds_standing_still=lambda: observer.seconds_standing_still,
            is_gpu_busy=is_gpu_busy,
            store_ports=store_ports,
            window=window,
            stall_timeout=settings.stall_timeout,
        )
        observer.usual_step = lambda: round(self._sampler.timeline.usual_step(), 3)
        observer.step_time = self._sampler.timeline.step_time
        observer.seconds_idle = self._idleness.seconds
        observer.seconds_quiet = self._idleness.seconds_quiet
        self.own = OwnPace(self._sampler, recorder, observer.status)
        self.check = PaceCheck(
            exchange.client, exchange.rank, exchange.world_size, self.own, self._announce
        )

    def start(self) -> None:
        self._sampler.start()
        self._idleness.start()

    def stop(self) -> None:
        self._sampler.stop()
        self._idleness.stop()

    def _announce(self, announcement: Announcement) -> None:
        self._status.announcements = [*self._status.announcements, announcement]
        self._exchange.request_round()  # the verdict carries it to every node
