"""A checkpoint on a disk: written whole or not at all, with its predecessor beside it.

A checkpoint is a file of torch.save, or for a sharded model a folder that has such a file in it.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import itertools
import os
import pickletools
import re
import secrets
import zipfile
import zlib
from typing import Any, Callable, Iterator, NamedTuple

import torch

from ..._base.text import excerpt
from ..._system.torch import states

with contextlib.suppress(ImportError):  # without it, `resume` refuses
    import fcntl

#: In a folder, the file with all that is not sharded.
REST = "rest.pt"
_OWN = re.compile(rf"{re.escape(REST)}|\.metadata(\.tmp)?|__\d+_\d+\.distcp")
_BLOCK = 1 << 22
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)


class DamagedError(Exception):
    """A checkpoint's bytes are not those that were written. The text says how."""


class RefusedError(Exception):
    """A state must not be saved. The text says why."""


class Found(NamedTuple):
    #: The newest whole checkpoint, or "" if there is none.
    file: str
    step: int
    #: Those that would have come before it, each with what is wrong.
    damaged: list[tuple[str, str]]


def previous_of(path: str) -> str:
    return f"{path}.previous"


def partial_of(path: str) -> str:
    return f"{path}.partial"


def new_draft(path: str) -> str:
    return hidden(path, f"draft-{secrets.token_hex(4)}")


def hidden(path: str, suffix: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{suffix}")


def write(path: str, content: dict[str, Any]) -> None:
    """`content` begins with its step."""
    with _drafted(path, content) as draft:
        put_in_place(draft, path)


def write_partial(path: str, content: dict[str, Any]) -> None:
    """Keep what is no whole checkpoint beside those that are. `find` never takes it."""
    with _drafted(path, content) as draft:
        os.replace(draft, partial_of(path))


@contextlib.contextmanager
def _drafted(path: str, content: dict[str, Any]) -> Iterator[str]:
    draft = new_draft(path)
    try:
        write_new(draft, content)
        yield draft
    finally:
        remove(draft)


def write_new(path: str, content: dict[str, Any]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    # A file that is opened by its descriptor has no name, so it is not noted as the script's save.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), "wb") as file:
        sink = _Sink(file)
        torch.save(content, sink)  # type: ignore[arg-type]
        if sink.error is not None:
            raise sink.error
        file.flush()
        os.fsync(file.fileno())


class _Sink:
    """Keeps a file's error until torch is through. Old torch aborts the process on meeting one."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: Any) -> None:
        try:
            if self.error is None:
                self._file.write(data)
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        """`write_new` does that."""


def put_in_place(draft: str, path: str) -> None:
    """Between its two moves there is only the predecessor, which `find` then takes."""
    previous, replaced = previous_of(path), new_draft(path)
    with _locked(os.path.dirname(path)):
        new, present = step_in(draft), step_in(path)
        if new < (latest := max(present, step_in(previous))):
            raise RefusedError(f"the checkpoint there is of the later step {latest}")
        if _is_taken(path) and (new != present or not _is_taken(previous)):
            _move_folder_aside(previous, replaced)
            os.replace(path, previous)
        else:
            _move_folder_aside(path, replaced)
        os.replace(draft, path)
        for earlier in (previous, replaced):
            _hand_on(earlier, path)
    remove(replaced)


def _is_taken(name: str) -> bool:
    """Whether there is a checkpoint, be it whole or not."""
    if os.path.isdir(name):
        return any(map(_OWN.fullmatch, os.listdir(name)))
    return os.path.lexists(name)


def find(path: str, check: Callable[[str], None]) -> Found:
    """`check` raises DamagedError. Any other error says nothing of the file, and is passed on."""
    damaged: list[tuple[str, str]] = []
    for file in filter(_is_taken, (path, previous_of(path))):
        try:
            check(file)
            return Found(file, step_in(file), damaged)
        except DamagedError as error:
            damaged.append((file, str(error)))
    return Found("", -1, damaged)


def check_file(path: str) -> None:
    """torch.load checks no sums, and would take a file with a hole in it."""
    try:
        with zipfile.ZipFile(path) as archive:
            # A script can tell torch to compute no sums.
            for member in (member for member in archive.infolist() if member.CRC):
                with archive.open(member) as data:
                    while data.read(_BLOCK):
                        pass
        states.read_each_record(path)
    except (*_DAMAGE, OSError) as error:
        # A damaged table of contents can lead to a place before the file's start.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise DamagedError(excerpt(str(error), 200) or "it is cut short") from None


def step_in(path: str) -> int:
    """A checkpoint's step, read without its tensors. -1 if there is no such file or no step."""
    file = os.path.join(path, REST) if os.path.isdir(path) else path
    damage = (*_DAMAGE, FileNotFoundError, StopIteration)
    with contextlib.suppress(*damage), zipfile.ZipFile(file) as archive:
        with archive.open(next(n for n in archive.namelist() if n.endswith("/data.pkl"))) as data:
            operations = pickletools.genops(data)
            values = (v for op, v, _ in operations if op.stack_after and v is not None)
            key, step = next(values), next(values)
        return step if key == "step" and isinstance(step, int) else -1
    return -1


def set_aside(unwanted: str, path: str, name: str) -> str:
    """Take a checkpoint out of the succession at `path`. Returns its new name, one like `name`."""
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    free = next(itertools.filterfalse(os.path.lexists, names))
    os.replace(unwanted, free)
    _hand_on(free, path)
    return free


def tidy_up(path: str) -> None:
    """After writers that were killed."""
    _hand_on(previous_of(path), path)
    for draft in glob.glob(glob.escape(hidden(path, "draft-")) + "*"):
        _hand_on(draft, path)
        remove(draft)


def remove(path: str) -> None:
    """Of a folder it leaves what a script or a person has put beside the shards."""
    with contextlib.suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        for name in filter(_OWN.fullmatch, os.listdir(path)):
            os.unlink(os.path.join(path, name))
        os.rmdir(path)


def _hand_on(earlier: str, path: str) -> None:
    """Others' files stay where they were put, although the folder around them has been moved."""
    for name in os.listdir(earlier) if os.path.isdir(earlier) else ():
        if not _OWN.fullmatch(name) and not os.path.lexists(target := os.path.join(path, name)):
            os.makedirs(path, exist_ok=True)
            os.rename(os.path.join(earlier, name), target)


def _move_folder_aside(path: str, aside: str) -> None:
    """A move replaces a file, but not a folder."""
    if os.path.isdir(path):
        os.replace(path, aside)


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Keep other writers out, and have the moves reach the disk. Some mounts can do neither."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        # A worker that was forked meanwhile would keep the lock alive.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
