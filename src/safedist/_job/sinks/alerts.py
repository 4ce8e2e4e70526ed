"""What is told once for the whole job, and the choice of the rank that tells it."""

from __future__ import annotations

import threading

from ..._base.background import Background, start_thread
from ..._base.log import log
from ..._base.secrets.redaction import redact
from ..._base.settings import Settings
from ..._base.store import StoreClient
from ..._base.timing import CLOCK
from ..._core.snapshot import Announcement
from ..._findings.notice import Notice
from ..._findings.report import Report
from ..._system.boxes.folder import NodeFolder
from . import hooks
from .publisher import Publisher
from .webhook import DEADLINE, Webhook

_CLAIM_PATIENCE = 1.5
#: A culprit's state may be spoilt, so the other ranks get the first chance to run the hooks.
_CULPRITS_DELAY = 0.5


class Election:
    """Owns nothing: the claims lie in the node's folder and in the store. Any thread may call it.

    Each node first chooses one rank, and only that one asks the store. So however the store fails,
    no node has two winners.
    """

    def __init__(
        self, node: NodeFolder, client: StoreClient | None, background: Background
    ) -> None:
        self._node, self._client, self._background = node, client, background

    def wins(self, task: str) -> bool:
        """True for the first rank to ask. Without the store, for the first of each node."""
        with self._node.first_to(f"claim {task}") as is_first:
            if not is_first:
                return False
        client, claims = self._client, []
        if client is not None and not client.is_cut_off():
            self._background.attempt(
                "claim", lambda: claims.append(client.add(f"claim/{task}")), _CLAIM_PATIENCE
            )
        return not claims or claims[0] == 1


class Alerts:
    """Owns the hooks' runner, the webhook and the notices under way. Any thread may call it."""

    def __init__(
        self, publisher: Publisher, settings: Settings, client: StoreClient, background: Background
    ) -> None:
        self._rank, self._folder = publisher.rank, publisher.folder
        self._election = Election(publisher.node, client, background)
        self.hooks = hooks.HookRunner(settings.hook_timeout, background)
        self._webhook = Webhook(settings.webhook, background) if settings.webhook else None
        self._agent_posts_failures = publisher.agent_files.has_webhook()
        self._deliveries: list[threading.Thread] = []

    def tell_of_failure(self, report: Report, occasion: str, is_first_on_node: bool) -> None:
        """Post the report, and choose the rank for the `once` hooks while the store stands."""
        task = f"failure {occasion}"
        posts = is_first_on_node and not self._agent_posts_failures
        if self._webhook and posts and self._election.wins(f"post {task}"):
            self._webhook.post_report(report, self._folder)
        if hooks.has_once_hooks():
            if self._rank in report.culprits:
                CLOCK.sleep(_CULPRITS_DELAY)
            self.hooks.is_chosen = self._election.wins(f"hooks {task}")

    def tell_of_notice(self, said: Announcement) -> None:
        """Deliver a notice on a thread of its own. The job delivers one for each topic."""
        if self._webhook or hooks.has_notice_hooks():
            with log.guard("pass on a notice"):
                delivery = start_thread("notice", lambda: self._deliver(said))
                self._deliveries = [*(t for t in self._deliveries if t.is_alive()), delivery]

    def wait(self) -> None:
        """Wait for the deliveries that are under way, before the process ends."""
        deadline = CLOCK.now() + DEADLINE
        for delivery in self._deliveries:
            CLOCK.join(delivery, max(deadline - CLOCK.now(), 0))
        self._deliveries = []
        if self._webhook:
            self._webhook.wait()

    def _deliver(self, said: Announcement) -> None:
        with log.guard("pass on a notice"):
            summary, *details = redact(said.text).splitlines()
            notice = Notice(said.kind, summary, details)
            if self._webhook and self._election.wins(f"post {said.topic}"):
                self._webhook.post_notice(notice, self._folder)
            if hooks.has_notice_hooks() and self._election.wins(f"hooks {said.topic}"):
                hooks.run_notice_hooks(notice)
