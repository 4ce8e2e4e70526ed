"""The comparisons that the ranks make through the store while a job runs well."""

from __future__ import annotations

from typing import Callable, Collection

from ..._base.store import StoreClient
from ..._core.snapshot import Announcement, Phase, Snapshot
from ..._findings.pace.probe import OwnPace
from ..._findings.training.probe import TrainingProbe
from ..._findings.training.probe_exchange import TrainingCheck
from ..._record.calls.recorder import Recorder
from .digests import DigestCheck
from .notices import Notices
from .pace import PaceCheck
from .reporter import Reporter


class Checks:
    """Owns the checks of calls, training and pace, and passes on what they find."""

    def __init__(
        self,
        client: StoreClient,
        recorder: Recorder,
        status: Snapshot,
        own_pace: OwnPace,
        training: TrainingProbe,
        quiet: Collection[str],
        notices: Notices,
        reporter: Reporter,
        request_round: Callable[[], object],
    ) -> None:
        rank, size = recorder.rank, recorder.world_size
        self._status, self._notices, self._reporter = status, notices, reporter
        self._request_round = request_round
        self._compares_calls = "completed-mismatch" not in quiet
        self._compares_pace = not {"straggler", "slowdown"}.issubset(quiet)
        self._digests = DigestCheck(client, rank, recorder, self._tell_at_once)
        self._pace = PaceCheck(client, rank, size, own_pace, self._tell_job)
        self._training = TrainingCheck(
            client, rank, size, training, self._tell_at_once, notices.is_told
        )

    def step(self) -> None:
        if self._status.phase != Phase.RUNNING:
            return
        if self._compares_calls:
            self._digests.step()
        if not self._reporter.has_failed:
            self._training.step()
            if self._compares_pace:
                self._pace.step()

    def finish(self) -> None:
        """A script may end before the next `step`."""
        self._training.finish()
        if self._compares_calls:
            self._digests.finish()

    def _tell_job(self, said: Announcement) -> None:
        """Put a notice into this rank's state, from which a verdict carries it to every node."""
        self._status.announcements = [*self._status.announcements, said]
        self._request_round()

    def _tell_at_once(self, said: Announcement) -> None:
        if not self._reporter.has_failed:
            self._notices.tell(said)  # at once, since the script may end before a round
            self._tell_job(said)
