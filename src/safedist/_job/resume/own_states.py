"""Each rank's own small states at its latest steps, where they outlive it.

Each rank writes a ring in a file that has no name. The other ranks of its host hold that file open.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import struct
import tempfile
import zlib
from typing import Any, Collection, Iterator

from .team import Team

with contextlib.suppress(ImportError):  # without it, `resume` refuses
    import fcntl

#: The file is sparse, so a slot takes only the room that is used.
_SLOTS, _SLOT_SIZE = 64, 1 << 20
#: The step, the length of the data, and their sum.
_HEADER = struct.Struct("QII")


class OwnStates:
    """Owns the open files. The trainer writes, and a rescue reads."""

    def __init__(self, team: Team, neighbours: Collection[int]) -> None:
        """Every rank makes one at the same time. `neighbours` includes this rank."""
        self._own: Any = None
        self._files: dict[int, Any] = {}
        #: For each slot, the bytes that the disk has given it.
        self._room = [0] * _SLOTS
        address = None
        with contextlib.suppress(OSError):
            own = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            own.truncate(_SLOTS * _SLOT_SIZE)
            self._map, self._own = mmap.mmap(own.fileno(), 0), own
            address = os.getpid(), self._own.fileno(), os.fstat(self._own.fileno()).st_ino
        addresses = team.share(address)
        for rank in (rank for rank in sorted(neighbours) if addresses[rank]):
            pid, descriptor, inode = addresses[rank]
            path = f"/proc/{pid}/fd/{descriptor}"
            with contextlib.suppress(OSError):
                if os.stat(path).st_ino == inode:  # a neighbour may be in another container
                    self._files[rank] = open(path, "rb", buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        for file in filter(None, [self._own, *self._files.values()]):
            file.close()

    def put(self, step: int, states: dict[str, Any]) -> None:
        data = pickle.dumps(states, pickle.HIGHEST_PROTOCOL)
        record = _HEADER.pack(step, len(data), zlib.adler32(data)) + data
        slot, size = step % _SLOTS, len(record)
        if size <= self._room[slot]:
            self._map[slot * _SLOT_SIZE : slot * _SLOT_SIZE + size] = record
        elif self._own is not None and size <= _SLOT_SIZE:
            # This is slower, but a mapped page that the disk cannot hold is a SIGBUS.
            with contextlib.suppress(OSError):
                self._room[slot] = os.pwrite(self._own.fileno(), record, slot * _SLOT_SIZE)

    def read(self, step: int) -> dict[int, dict[str, Any]]:
        """By rank, the states of those ranks of this host that have ended that step."""
        found = {}
        for rank, file in self._files.items():
            record = os.pread(file.fileno(), _SLOT_SIZE, step % _SLOTS * _SLOT_SIZE)
            written, size, checksum = _HEADER.unpack_from(record.ljust(_HEADER.size, b"\0"))
            data = record[_HEADER.size : _HEADER.size + size]
            if written == step and size and zlib.adler32(data) == checksum:
                found[rank] = pickle.loads(data)
        return found

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """One rank of the host at a time is in this block."""
        first = next(iter(self._files.values()), None)
        if first is not None:
            fcntl.flock(first, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if first is not None:
                fcntl.flock(first, fcntl.LOCK_UN)
