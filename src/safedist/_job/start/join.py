"""Reaching the store and attending the roll call, on a deadline that holds if the store hangs."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import zlib
from typing import NoReturn

import tenacity

from ..._base.background import Background, start_thread
from ..._base.errors import ConfigError, SafedistError
from ..._base.settings import Settings
from ..._base.store import StoreClient, StoreLostError
from ..._base.text import file_name
from ..._findings import kinds
from ..._findings.report import Report
from ..._findings.startup import roll_call
from ..._findings.startup.checkin import CheckIn
from ..._findings.startup.compare import find_problems, refusal
from ..._findings.startup.probe_network import impossible_master, unresolved_master
from ..._findings.startup.probe_resources import can_serve
from ..._system.boxes.folder import NodeFolder
from ..sinks.agent_files import AgentFiles
from ..sinks.alerts import Election
from ..sinks.publisher import Publisher
from ..sinks.webhook import Webhook
from .connect import Connection, Connector, UnreachableError
from .plan import Plan
from .rollcall import ANSWER_GRACE, RollCall, RollCallResult, wait_for_readers

#: How long a rank 0 whose port is taken looks there for a roll call, before it blames the port.
_PORT_PATIENCE = 4.0
#: How long a rank that cannot work waits for the others to come and hear of it.
_REFUSAL_PATIENCE = 10.0


class Joiner:
    """Owns the thread that connects and attends the roll call.

    The script's thread calls `join`, keeps the deadline, and prints what holds things up.
    """

    def __init__(
        self,
        plan: Plan,
        me: CheckIn,
        connector: Connector,
        settings: Settings,
        keeps_report: bool = True,
    ) -> None:
        self._keeps_report = keeps_report
        self._own_refusal = refusal(find_problems([me], crowded=False), me.line)
        self._plan, self._me, self._connector, self._settings = plan, me, connector, settings
        self._roll_call = RollCall(me, plan.placement.job_id, settings.timeout, self._client_for)
        self._connection: Connection | None = None
        self._answer: RollCallResult | None = None
        self._error: Exception | None = None
        self._unreachable = "no answer"
        # Until rank 0 has given out a token, ranks of one node know each other by their parent.
        key = f"{plan.store_address} {me.restarts} {os.getppid()}"
        self._token = f"{zlib.crc32(key.encode(errors='replace')):08x}"
        self._node = NodeFolder(self._token, me.host, since=time.time())

    def join(self) -> tuple[Connection, RollCallResult]:
        """Return once every rank has checked in. Otherwise report, and raise."""
        AgentFiles.of_this_process().announce_roll_call(self._me.rank, self._me.world_size)
        self._refuse_the_impossible()
        # Not call_with_deadline: after giving up, this thread has to be stopped and waited for.
        thread = start_thread("roll-call", self._attend)
        try:
            self._wait_for(thread)
            if self._error is not None:
                raise self._error
            answer, connection = self._answer, self._connection
            if answer is None or connection is None:
                self._fail(self._own_report(), None)
            if answer.report is not None:
                self._fail(answer.report, answer)
            attempt = self._connector.for_attempt(connection, answer.token)
            self._connector.leave_roll_call(connection, attempt)
            return attempt, answer
        finally:
            self._roll_call.is_abandoned = True
            thread.join(1.5)
            self._node.leave(self._me.rank)

    def _refuse_the_impossible(self) -> None:
        master = self._plan.store_address
        if master.kind == "tcp" and (problem := impossible_master(master.address, master.source)):
            self._fail(roll_call.impossible_address(self._me, problem), None)
        if self._own_refusal and self._connector.serves and not can_serve(self._me.world_size):
            self._fail(self._own_refusal, None)

    def _wait_for(self, thread: threading.Thread) -> None:
        call, timeout = self._roll_call, self._settings.timeout
        notice_at, has_warned = min(10.0, timeout / 3), False
        while thread.is_alive() and call.waited < timeout + ANSWER_GRACE + 1:
            thread.join(0.25)
            if self._is_waiting_in_vain():
                return
            if self._connector.is_unresolved and call.waited > 2 and not has_warned:
                has_warned = True
                self._say_once("master", "suspect", self._unresolved_master())
            if thread.is_alive() and notice_at <= call.waited < timeout:
                text = roll_call.still_waiting(self._obstacle(), call.waited, timeout)
                self._say_once(f"waiting {notice_at}", "roll-call", text)
                notice_at *= 3

    def _is_waiting_in_vain(self) -> bool:
        waited = self._roll_call.waited
        is_port_taken = self._connector.port_trouble and not self._roll_call.is_checked_in
        if is_port_taken and waited > _PORT_PATIENCE:
            return True
        return self._own_refusal is not None and waited > _REFUSAL_PATIENCE

    def _say_once(self, topic: str, event: str, text: str) -> None:
        self._publisher(self._node, "").say_once(topic, event, text)

    def _unresolved_master(self) -> str:
        master = self._plan.store_address
        return str(unresolved_master(master.address, master.source))

    def _attend(self) -> None:
        call = self._roll_call
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((UnreachableError, StoreLostError)),
            wait=tenacity.wait_exponential(multiplier=0.01, max=0.5),
            stop=lambda _: call.is_abandoned or call.waited >= self._settings.timeout,
            reraise=True,
        )
        try:
            retrying(self._try_once)
        except (UnreachableError, StoreLostError):
            pass
        except Exception as error:
            self._error = error

    def _client_for(self, token: str) -> StoreClient:
        assert self._connection is not None
        return self._connector.for_attempt(self._connection, token).client

    def _try_once(self) -> None:
        try:
            connection = self._connection = self._connector.connect()
            self._answer = self._roll_call.attend(
                connection.client, not self._connector.port_trouble
            )
        except (UnreachableError, StoreLostError) as error:
            self._connection, self._unreachable = None, str(error).partition("\n")[0]
            raise

    def _obstacle(self) -> str:
        if self._connection is None or not self._roll_call.obstacle:
            address = str(self._plan.store_address)
            return roll_call.store_unreachable(address, self._unreachable)
        return self._roll_call.obstacle

    def _own_report(self) -> Report:
        """This rank's own report, for when no answer has come from rank 0."""
        me, trouble = self._me, self._connector.port_trouble
        if trouble:
            return roll_call.cannot_listen(me, self._plan.store_address.port, trouble)
        if self._own_refusal is not None:
            return self._own_refusal
        # A refused connection means that the host is there and rank 0 is not.
        refused = "refused" in self._unreachable and not self._connector.agent_hosts
        blames_rank_0 = refused or self._connection is not None
        report = roll_call.no_roll_call(me, self._obstacle(), blames_rank_0, self._roll_call.waited)
        report.warnings = [str(problem) for problem in find_problems([me], crowded=False)]
        if self._connector.is_unresolved:
            report.warnings.insert(0, self._unresolved_master())
        return report

    def _fail(self, report: Report, answer: RollCallResult | None) -> NoReturn:
        if answer is not None and answer.token:
            node, folder = NodeFolder(answer.token, self._me.host), answer.folder
        else:
            job = file_name(self._plan.placement.job_id or f"job-{os.getppid()}")
            node, folder = self._node, f"{job}/attempt-{self._me.restarts}-{self._token[:4]}"
        if self._keeps_report:
            report = self._publisher(node, folder).publish(report)
            self._post(report, node, answer)
        if answer is not None and self._connection is not None:
            with contextlib.suppress(StoreLostError):
                wait_for_readers(self._connection.client, answer)
        time.sleep(0.5)  # for the other ranks of this node to find that it has been printed
        node.leave(self._me.rank)
        error_type = ConfigError if report.kind == kinds.BAD_CONFIG else SafedistError
        raise error_type(f"{report.summary}. {report.advice}")

    def _post(self, report: Report, node: NodeFolder, answer: RollCallResult | None) -> None:
        if not self._settings.webhook or AgentFiles.of_this_process().has_webhook():
            return
        # The roll call's keys outlive an attempt, so only a token tells this failure from the last.
        token = answer.token if answer else ""
        client = self._connection.client if token and self._connection else None
        background = Background()
        if Election(node, client, background).wins(f"post roll call {token}"):
            webhook = Webhook(self._settings.webhook, background)
            webhook.post_report(report, os.path.dirname(report.path))
            webhook.wait()
        background.stop()

    def _publisher(self, node: NodeFolder, folder: str) -> Publisher:
        with contextlib.suppress(OSError):
            node.create()
        path = os.path.join(self._settings.report_root, folder)
        return Publisher(self._me.rank, path, node, self._me.agent)
