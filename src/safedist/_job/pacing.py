"""The parts that follow a rank's pace and its idleness, put together."""

from __future__ import annotations

from typing import Callable, Collection

from .._observe.idleness import Idleness
from .._observe.observer import Observer
from .._observe.pace.own_pace import OwnPace
from .._observe.pace.sampler import Sampler
from .._record.recorder import Recorder
from .._record.steps import Steps
from .._settings import Settings
from .._state.announcement import Announcement
from .._timing import SHORTEST_WINDOW, notice_after
from .._watchdog.exchange import Exchange
from .._watchdog.pace import PaceCheck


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
        observer.timeline = self._sampler.timeline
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
