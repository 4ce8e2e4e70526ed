"""Following a saved file to its final name, since careful scripts write under another one first."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import replace
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Callable, NamedTuple

from ..._base.background import start_thread
from ..._base.log import log
from ..._base.secrets.redaction import redact
from ..._base.timing import CLOCK
from ..._core.evidence.training import Saved

#: Seconds in which a rename is awaited, since a script may sync the file first, and between looks.
_PATIENCE, _PAUSE = 30.0, 0.05
#: A search reads at most so many names, and takes at most this share of the time.
_MOST_FILES, _SHARE = 10_000, 0.02


class _Followed(NamedTuple):
    file: Path
    identity: tuple[int, int]
    saved: Saved
    until: float


class Renames:
    """Owns the thread that looks. It keeps no file open, which on NFS would block a removal.

    It takes no lock either: a signal handler may save in the middle of another save.
    """

    def __init__(self, note_save: Callable[[Saved], None]) -> None:
        self._note_save = note_save
        self._followed: _Followed | None = None
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def follow(self, path: str, saved: Saved) -> None:
        # Python starts no thread while it shuts down.
        with contextlib.suppress(OSError, RuntimeError):
            file = Path(path)
            self._followed = _Followed(file, _identity_of(file), saved, monotonic() + _PATIENCE)
            if self._thread is None or not self._thread.is_alive():
                self._thread = start_thread("renames", self._run)

    def forget(self) -> None:
        self._followed = None

    def close(self) -> None:
        self._followed, self._is_closed = None, True

    def _run(self) -> None:
        until, pause = monotonic() + _PATIENCE, _PAUSE
        with log.guard("follow a saved file"):
            while monotonic() < until and not self._is_closed:
                followed = self._followed
                CLOCK.sleep(pause)
                began = monotonic()
                # Of saves in quick succession, only the last is looked for.
                if followed is not None and followed is self._followed:
                    self._look(followed)
                until = max(until, followed.until if followed else 0.0)
                pause = max(_PAUSE, (monotonic() - began) / _SHARE)

    def _look(self, followed: _Followed) -> None:
        if os.path.lexists(followed.file):
            return
        found = None
        with contextlib.suppress(OSError):
            found = _search(followed.file, followed.identity)
        if followed is self._followed:
            self._followed = followed._replace(file=found) if found else None
            if found is not None:
                self._note_save(replace(followed.saved, path=redact(str(found))))


def _search(file: Path, identity: object) -> Path | None:
    """Where the file is, if it or one folder around it has got another name."""
    folder = next(filter(os.path.isdir, file.parents))
    inside = file.relative_to(folder).parts[1:]
    with os.scandir(folder) as entries:
        candidates = (Path(entry.path, *inside) for entry in islice(entries, _MOST_FILES))
        existing = filter(os.path.lexists, candidates)
        return next((path for path in existing if _identity_of(path) == identity), None)


def _identity_of(path: Path) -> tuple[int, int]:
    """The inode alone would not do: the next new file may get that of a removed one."""
    status = path.lstat()
    return status.st_ino, status.st_mtime_ns
