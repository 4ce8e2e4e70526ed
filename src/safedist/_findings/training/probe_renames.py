"""Following a saved file to its final name, since careful scripts write under another one first."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Callable

from ..._base.background import start_thread
from ..._base.log import log
from ..._base.secrets.redaction import redact
from ..._core.evidence.training import Saved

#: Seconds before each look, about 30 in all. A script may sync the file before it renames it.
_PAUSES = [0.005 * 1.3**number for number in range(29)]
_MOST_FILES = 10_000


class Renames:
    """Owns the thread that looks. It keeps no file open, which on NFS would block a removal."""

    def __init__(self, note_save: Callable[[Saved], None]) -> None:
        self._note_save = note_save
        self._is_outdated = threading.Event()

    def follow(self, path: str, saved: Saved) -> None:
        self.forget()
        is_outdated = self._is_outdated = threading.Event()
        # Python starts no thread while it shuts down.
        with contextlib.suppress(OSError, RuntimeError):
            file, identity = Path(path), _identity_of(Path(path))
            start_thread("renames", lambda: self._run(file, identity, saved, is_outdated))

    def forget(self) -> None:
        self._is_outdated.set()

    def _run(
        self, file: Path, identity: object, saved: Saved, is_outdated: threading.Event
    ) -> None:
        with log.guard("follow a saved file"), contextlib.suppress(OSError):
            for pause in _PAUSES:
                if is_outdated.wait(pause):
                    return
                if not os.path.lexists(file):
                    if (found := _search(file, identity)) is None or is_outdated.is_set():
                        return
                    file = found
                    self._note_save(replace(saved, path=redact(str(file))))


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
