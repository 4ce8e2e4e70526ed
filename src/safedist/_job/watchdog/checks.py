"""The checks of a job that has not failed, and how this rank tells what it finds itself."""

from __future__ import annotations

from ..._core.evidence.signs import Sign
from ..._core.snapshot import Announcement, Phase, Snapshot
from ..._findings.pace.probe import OwnPace
from ..._record.calls.recorder import Recorder
from .digests import DigestCheck
from .exchange import Exchange
from .notices import Notices
from .pace import PaceCheck
from .reporter import Reporter
from .sign_off import SignOff


class Checks:
    """Owns the checks of digests and of pace, which run on the exchange's thread.

    What they find goes into this rank's `status`, and a verdict then carries it to every node.
    """

    def __init__(
        self,
        *,
        exchange: Exchange,
        status: Snapshot,
        recorder: Recorder,
        own_pace: OwnPace,
        sign_off: SignOff,
        notices: Notices,
        reporter: Reporter,
    ) -> None:
        self._exchange, self._status, self._sign_off = exchange, status, sign_off
        self._notices, self._reporter = notices, reporter
        client, rank = exchange.client, exchange.rank
        self.digests = DigestCheck(client, rank, recorder, self._warn_of_mismatch)
        self._pace = PaceCheck(client, rank, exchange.world_size, own_pace, self._announce_pace)

    def step(self) -> None:
        """Make the periodic store calls, whenever the exchange has nothing else to do."""
        if self._status.phase == Phase.RUNNING:
            self.digests.step()
        self._sign_off.step()
        if self._status.phase == Phase.RUNNING and not self._reporter.has_failed:
            self._pace.step()

    def warn_of_shortage(self, sign: Sign) -> None:
        """Tell this node alone. Any thread may call this."""
        if not self._reporter.has_failed:
            self._notices.announce_shortage(self._status.host, sign)

    def _warn_of_mismatch(self, group: str, message: str) -> None:
        if not self._reporter.has_failed:
            self._notices.announce_completed_mismatch(group, message)
            self._status.warnings = {**self._status.warnings, group: message}
            self._exchange.request_round()

    def _announce_pace(self, announcement: Announcement) -> None:
        self._status.announcements = [*self._status.announcements, announcement]
        self._exchange.request_round()
