"""resume, and the checkpoint that it returns."""

from __future__ import annotations

import math
import os
import sys
import weakref
from datetime import timedelta
from time import monotonic
from typing import Any

from ..._base.durations import parse_duration
from ..._base.errors import ConfigError
from ..._base.log import log
from ..._base.platform import missing_interfaces
from .. import sessions
from ..sinks.agent_files import STOPPED_CODE
from . import loading, sharded
from .kept import Kept
from .likeness import Likeness
from .ownership import Ownership
from .rescue import Rescue
from .saving import Saver, note_saved
from .stop import current_moments
from .team import Team

_latest: weakref.ref[Checkpoint] | None = None


def resume(
    path: str | os.PathLike[str], *, every: float | timedelta | str | None = "30m", **objects: Any
) -> Checkpoint:
    """Load the newest whole checkpoint on any node into the objects, and keep saving them.

    Every rank calls it, after `init`. Each object needs `state_dict` and `load_state_dict`.
    `every` is the time between two saves, or None for no periodic ones.
    """
    global _latest
    if missing := missing_interfaces():
        raise ConfigError(f"resume needs Linux: this system has no {', '.join(missing)}.")
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path) or "\0" in str(path):
        raise ConfigError(f"resume({path!r}) needs the path of a file first, such as 'last.pt'.")
    seconds = math.inf if every is None else parse_duration(every, "every", "time between saves")
    kept, team = Kept(objects), Team()
    if not kept.objects:
        raise ConfigError("resume has got nothing to keep. Add model=model, optimizer=optimizer.")
    if team.size == 1 and os.environ.get("WORLD_SIZE", "1") != "1" and sessions.current() is None:
        raise ConfigError("resume needs the other ranks. Call it after safedist.init().")
    if (earlier := _latest() if _latest else None) is not None:
        earlier._retire()
    checkpoint = Checkpoint(os.path.realpath(os.path.expanduser(path)), seconds, kept, team)
    _latest = weakref.ref(checkpoint)
    return checkpoint


class Checkpoint:
    """What `resume` returns. Only the thread that trains may call it."""

    def __init__(self, path: str, every: float, kept: Kept, team: Team) -> None:
        self._path, self._every, self._team = path, every, team
        team.meet(loading.RESUME)
        team.find_writers(path)
        if kept.sharded:
            sharded.check_support(kept, team, path)
        session, self._likeness = sessions.watching(), None
        if session is not None and team.size > 1:
            self._likeness = Likeness(team, session.client)
            session.on_leaving.append(self._likeness.close)
        ownership = Ownership(kept, team, self._likeness)
        file, step = loading.load_newest(path, kept, team, ownership.compare(kept.others))
        #: The steps that are done. It is 0 if there was no checkpoint.
        self.step: int = step
        if file and team.rank == 0:
            log.info("resume", f"resuming after step {step}, from {file}", step=step)
        kept.note_start()
        # The script may not have wrapped its model yet, and only DDP makes the weights equal.
        ownership.compare(kept.objects.keys() - kept.sharded - kept.trained_modules())
        ownership.remember(step)
        self._rescue = Rescue(path, kept, team, ownership, session) if session else None
        self._saver = Saver(
            path, kept, team, ownership, self._rescue.trust if self._rescue else None
        )
        if file and team.is_writer and os.path.exists(file):
            note_saved(file, step)
        self._is_retired = False
        self._plan_next_save()

    def step_done(self) -> None:
        """Count a step. Every rank calls it, after the step's last update.

        It saves when `every` has passed. When `should_stop()` holds, it saves and exits with 75.
        """
        if self._is_retired:
            raise ConfigError(
                f"a later call of resume has replaced the one for {self._path}. Objects that "
                "train together belong into one call."
            )
        self.step += 1
        if self._rescue is not None:
            self._rescue.mark(self.step)
        moments = current_moments()
        if moments.should_stop():
            self.save()
            sys.exit(STOPPED_CODE)
        if moments.is_save_due or (monotonic() >= self._due and moments.is_cut_off):
            save = self._saver.save if moments.is_save_due else self._saver.save_alone
            save(self.step, waits=False)
            self._plan_next_save()

    def save(self) -> bool:
        """Save now, and wait for the disk. Every rank calls it.

        Returns whether the checkpoint was written. If not, a notice says why.
        """
        save = self._saver.save if self._team.is_together else self._saver.save_alone
        is_saved = save(self.step, waits=True)
        self._plan_next_save()
        if is_saved and self._rescue is not None:
            self._rescue.disarm()
        return is_saved

    def _plan_next_save(self) -> None:
        moments, self._due = current_moments(), monotonic() + self._every
        moments.save_at = self._due if self._team.rank == 0 else math.inf
        moments.is_save_due, moments.time_limit.longest_save = False, self._saver.longest

    def _retire(self) -> None:
        self._is_retired = True
        self._saver.await_write()
        if self._likeness is not None:
            self._likeness.close()
        if self._rescue is not None:
            self._rescue.disarm()
