"""should_stop, and the moments that it chooses for a checkpoint too."""

from __future__ import annotations

import math
import weakref
from time import monotonic

import torch.distributed as dist

from ..._base.log import log
from ..._record.signals.stop_signals import NUMBERS, stop_signals
from ..._system.torch import groups
from .. import sessions
from ..session import Session
from ..sinks.agent_files import TIME_LIMIT
from ..sync.barrier import gather_numbers, own_group
from .agreement import Agreement
from .time_limit import TimeLimit

_SAVE = "a save"
_REASONS = (TIME_LIMIT, *(number.name for number in NUMBERS))

_latest: Moments | None = None


def should_stop() -> bool:
    """Whether the job should save and end. Every rank calls it once a step, or equally often.

    It is true on all ranks at the same call, and from then on, after any rank has had SIGTERM or
    SIGUSR1, or when SLURM's time limit is near. From the first call those signals no longer end
    the rank or its loader's workers. A handler of the script's still runs.
    """
    return current_moments().should_stop()


def current_moments() -> Moments:
    """Those of the job that this process is in. After its end, they still know of a stop."""
    global _latest
    world = groups.world()
    if _latest is None or (world is not None and _latest.world() is not world):
        if _latest is not None:
            _latest.close()
        _latest = Moments(sessions.watching(), world)
    return _latest


class Moments:
    """Owns this rank's wishes, and what the ranks have agreed on. The trainer calls it."""

    def __init__(self, session: Session | None, world: object) -> None:
        self._session = session
        self.world = weakref.ref(world) if world is not None else lambda: None
        rank, size = (dist.get_rank(), dist.get_world_size()) if world is not None else (0, 1)
        #: Why the job stops, once that is agreed.
        self.reason = ""
        #: When this rank wants a checkpoint, and whether all have agreed on one.
        self.save_at, self.is_save_due = math.inf, False
        self.time_limit = TimeLimit()
        self._is_first, self._has_begun = rank == 0, False
        self._agreement: Agreement | None = None
        if session is not None:
            session.on_leaving.append(self.close)
            if size > 1 and session.connection is not None and session.connection.is_private:
                timeout = session.settings.timeout
                self._agreement = Agreement(session.client, rank, size, timeout, self._wishes)

    @property
    def is_cut_off(self) -> bool:
        """Whether the ranks cannot agree on anything."""
        return self._agreement is not None and self._agreement.is_stalled

    @property
    def is_stop_pending(self) -> bool:
        """Whether this rank has been asked to stop, and has not come to the call for it."""
        return not self.reason and bool(self._own_reason())

    def should_stop(self) -> bool:
        if not self._has_begun:
            self._begin()
        try:
            stop_signals.take()
            if self._session is not None:
                self._session.shields.raise_all()
        except Exception as error:
            log.trouble("take SIGTERM and SIGUSR1", error)
        self.time_limit.note_call()
        if not self.reason and (granted := self._count_call()):
            if _SAVE in granted:
                self.save_at, self.is_save_due = math.inf, True
            if reason := next((reason for reason in _REASONS if reason in granted), ""):
                self._stop(reason)
        elif self.is_cut_off and self._own_reason():
            log.warn_once("stop", "the store does not answer, so the ranks cannot agree to stop")
        return bool(self.reason)

    def close(self) -> None:
        self.time_limit.close()
        agreement, self._agreement, self._session = self._agreement, None, None
        if agreement is not None:
            agreement.close()

    def _begin(self) -> None:
        self._has_begun = True
        if self._is_first:
            self.time_limit.watch()
        if self._session is not None:
            self._session.publisher.agent_files.announce_stopping_in_order()

    def _own_reason(self) -> str:
        return TIME_LIMIT if self.time_limit.is_near else stop_signals.received()

    def _wishes(self) -> list[str]:
        if self.reason:
            return []
        wishes = [self._own_reason(), _SAVE if monotonic() >= self.save_at else ""]
        return [wish for wish in wishes if wish]

    def _count_call(self) -> list[str]:
        if self._agreement is not None:
            return list(self._agreement.count_call())
        wishes, world = self._wishes(), own_group(None)
        if world is None or dist.get_world_size() == 1:
            return wishes
        # safedist does not watch this job, or has no connection of its own to the store.
        votes = gather_numbers([wish in wishes for wish in (*_REASONS, _SAVE)], world)
        return [wish for wish, *by_rank in zip((*_REASONS, _SAVE), *votes) if any(by_rank)]

    def _stop(self, reason: str) -> None:
        self.reason, stop_signals.is_stopping = reason, True
        if self._session is not None:
            publisher = self._session.publisher
            publisher.agent_files.announce_stop(reason)
            publisher.say_once("stop", "stop", f"all ranks stop at this step, because of {reason}")
