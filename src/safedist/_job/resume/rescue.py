"""Saving the last whole step of a job that has failed, from a rank that still holds it."""

from __future__ import annotations

import threading
import weakref
from time import monotonic
from typing import Any, Callable

from ..._base.background import start_thread
from ..._base.text import excerpt
from ..._base.timing import CLOCK
from ..._findings import causes
from ..._findings.report import Report
from ..._record.signals.held_abort import abort_held
from ..session import Session
from . import storage
from .contents import BY_RANK, STEP
from .follower import Follower, weakly
from .kept import Kept
from .marks import Mark, Marks
from .ownership import Ownership
from .saving import note_saved
from .stop import current_moments
from .storage import RefusedError
from .survivors import Survivors
from .team import Team

#: A rescue's time: so many seconds, and more for its bytes at this rate.
_SECONDS, _BYTES_A_SECOND = 20.0, 50e6
#: Rank 0 goes first since its buffers count. A culprit goes last since its state may be spoilt.
_OTHERS_DELAY, _CULPRITS_DELAY = 0.2, 1.0
#: A GPU that has not moved for `_AT_REST` is taken to wait. An update gets `_PATIENCE` to end.
_AT_REST, _PATIENCE, _TRIES = 0.25, 2.0, 3
#: A job that is to stop, and ends no step for this long, may be killed before it does.
_LATE_STOP = 8.0


class _MovedError(RefusedError):
    """The GPU has gone on while it was read."""


class Rescue:
    """Owns the thread that awaits a reason to save. The trainer marks, and another thread saves.

    The session holds it, and with it the script's objects, only while there is a step to lose.
    """

    def __init__(
        self, path: str, kept: Kept, team: Team, ownership: Ownership, session: Session
    ) -> None:
        """Every rank makes one at the same time."""
        self._path, self._kept, self._rank = path, kept, team.rank
        self._session, self._moments, self._ownership = session, current_moments(), ownership
        self._follower = Follower(kept, team, ownership, session)
        self._own_states, self.trust = self._follower.own_states, self._follower.trust
        self._survivors = Survivors(team, session)
        self.seconds = _SECONDS + kept.size() / _BYTES_A_SECOND
        self._step, self._at_ease_until = 0, monotonic()
        self._is_late = False
        self._offered: int | None = None
        if self._follower.marks is not None:
            session.publisher.agent_files.announce_time_to_save(self.seconds)
            self._watch()

    def mark(self, step: int) -> None:
        self._step, self._at_ease_until, self._is_late = step, monotonic(), False
        self._session.hooks.rescue = self
        self._follower.end_step(step)

    def disarm(self) -> None:
        """Nothing is left to lose."""
        if self._session.hooks.rescue is self:
            self._session.hooks.rescue = None

    def run(self, report: Report | None) -> None:
        """There is no report when a stop is late."""
        is_culprit = report is not None and self._rank in report.culprits
        CLOCK.sleep(_CULPRITS_DELAY if is_culprit else _OTHERS_DELAY * bool(self._rank))
        with abort_held(), self._own_states.turn():
            try:
                if report is not None and is_culprit and report.cause == causes.MACHINE:
                    raise RefusedError("its machine is faulty")
                self._save()
            except Exception as error:
                reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
                if storage.step_in(self._path) < self._step:
                    message = (
                        f"rank {self._rank} cannot rescue the last step: {excerpt(reason, 300)}"
                    )
                    self._session.publisher.say_once("no rescue", "not-saved", message)

    def _save(self) -> None:
        reason = self.trust.why_not_rank() or self._ownership.why_not_alone()
        if reason or (marks := self._follower.marks) is None:
            raise RefusedError(reason)
        with self._survivors.claims() as claim:
            for tries_left in reversed(range(_TRIES)):
                try:
                    content = self._copy(marks, claim)
                    break
                except _MovedError:
                    if not tries_left:
                        raise
            if content is not None:
                on_host = self._own_states.read(content[STEP])
                latest = self._survivors.collect(content[STEP], on_host)
                # A rank that has failed within this step has a record of the one before.
                for by_rank in (latest, self._own_states.read(content[STEP] - 1)):
                    if reason := self._ownership.why_not_changed_alike(by_rank):
                        raise RefusedError(reason)
                content[BY_RANK] = self._ownership.by_rank(latest)
                storage.write(self._path, content)
                note_saved(self._path, content[STEP])
                message = f"rank {self._rank} has rescued step {content[STEP]} to {self._path}"
                self._session.publisher.warn("rescue", message, step=content[STEP])

    def _copy(self, marks: Marks, claim: Callable[[int], bool]) -> dict[str, Any] | None:
        """None if that step is saved already, or another rank is saving it."""
        if not marks.lock.acquire(timeout=_PATIENCE):
            raise RefusedError("an update of the weights was under way")
        try:
            mark = self._mark_at_rest(marks)
            self._survivors.offer(mark.step, self._own_states.read(mark.step))
            if storage.step_in(self._path) >= mark.step or not claim(mark.step):
                return None
            with marks.position.beside_the_queue():
                copies = marks.state_at(mark)
            has_moved = marks.position.on_device() != mark.position
        finally:
            marks.lock.release()
        if reason := self.trust.why_not_position(marks.position.on_device()):
            raise RefusedError(reason)
        if has_moved:
            raise _MovedError("its GPU did not stand still")
        reason = self._kept.why_not_finite(copies.parameters)
        if reason := reason or self._ownership.why_not_for_all(mark, copies):
            raise RefusedError(reason)
        return {STEP: mark.step, **copies.states}

    def _mark_at_rest(self, marks: Marks) -> Mark:
        position, began = marks.position, monotonic()
        seen, since = position.on_device(), began
        while seen % 2 or (seen != position.on_host and monotonic() - since < _AT_REST):
            if monotonic() - began > _PATIENCE:
                break
            CLOCK.sleep(0.01)
            if position.on_device() != seen:
                seen, since = position.on_device(), monotonic()
        if reason := self.trust.why_not_position(seen):
            raise RefusedError(reason)
        return marks.at(seen)

    def _watch(self) -> None:
        look, pin, is_over = weakly(self._look), weakly(self._follower.pin), threading.Event()

        def watch() -> None:
            while not is_over.wait(_AT_REST):
                look()

        def end() -> None:
            pin()
            is_over.set()
            CLOCK.join(thread, 1.0)

        weakref.finalize(self, is_over.set).atexit = False
        thread = start_thread("rescue", watch)
        self._session.on_leaving.append(end)

    def _look(self) -> None:
        marks, is_armed = self._follower.marks, self._session.hooks.rescue is self
        if self.trust.has_device_error():
            self._follower.pin()
        # Another host may rescue long before this rank ends.
        if marks is not None and self._session.reporter.has_failed:
            step = marks.step_on_device()
            if step is not None and step != self._offered:
                self._offered = step
                self._survivors.offer(step, self._own_states.read(step))
        if not (is_armed and self._moments.is_stop_pending):
            self._at_ease_until = monotonic()
        elif not self._is_late and monotonic() - self._at_ease_until > _LATE_STOP:
            self._is_late = True
            self.run(None)
