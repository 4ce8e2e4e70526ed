"""Following a saved file to its final name, since careful scripts write under another one first."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import replace
from itertools import islice
from time import monotonic
from typing import Callable, NamedTuple

from ..._base.background import start_thread
from ..._base.secrets.redaction import redact
from ..._core.evidence.training import Saved

#: Seconds in which a rename is awaited. A script may sync the file first.
_PATIENCE = 30.0
_MOST_FILES = 10_000


class _Followed(NamedTuple):
    path: str
    #: The inode alone would not do: the next new file may get that of a removed one.
    identity: tuple[int, int]
    saved: Saved
    until: float


class Renames:
    """Owns the latest finished save. It keeps no file open, which on NFS would block a removal."""

    def __init__(self, note_save: Callable[[Saved], None]) -> None:
        self._note_save = note_save
        self._followed: _Followed | None = None
        self._looking: threading.Thread | None = None

    def follow(self, path: str, saved: Saved) -> None:
        with contextlib.suppress(OSError):
            self._followed = _Followed(path, _identity_of(path), saved, monotonic() + _PATIENCE)

    def forget(self) -> None:
        self._followed = None

    def look(self) -> None:
        """It returns at once, also if the disk hangs."""
        followed, is_busy = self._followed, self._looking and self._looking.is_alive()
        if followed is not None and monotonic() < followed.until and not is_busy:
            self._looking = start_thread("renames", lambda: self._search(followed))

    def _search(self, followed: _Followed) -> None:
        if os.path.lexists(followed.path):
            return
        found = None
        with contextlib.suppress(OSError), os.scandir(os.path.dirname(followed.path)) as entries:
            paths = (entry.path for entry in islice(entries, _MOST_FILES))
            found = next((path for path in paths if _identity_of(path) == followed.identity), None)
        if self._followed is followed:
            self._followed = None
            if found is not None:
                self._note_save(replace(followed.saved, path=redact(found)))


def _identity_of(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_ino, status.st_mtime_ns
