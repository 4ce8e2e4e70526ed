"""Files that are whole or absent, and that only the user can read unless a umask says otherwise."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile

PRIVATE = 0o077


def make_private_folder(path: str, umask: int = PRIVATE) -> None:
    """Like os.makedirs, whose mode reaches only the last folder."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        if parent != path:
            make_private_folder(parent, umask)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o777 & ~umask)
            if umask != PRIVATE:
                _override_own_umask(path, 0o777 & ~umask)


def write_private(path: str, content: str | bytes, umask: int = PRIVATE) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    folder, name = os.path.split(os.path.abspath(path))
    make_private_folder(folder, umask)
    descriptor, draft = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        if umask != PRIVATE:
            _override_own_umask(draft, 0o666 & ~umask)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def _override_own_umask(path: str, mode: int) -> None:
    """Set the mode if the mount has modes. The setgid bit stays: it hands down a team's group."""
    with contextlib.suppress(OSError):
        os.chmod(path, mode | os.stat(path).st_mode & stat.S_ISGID)
