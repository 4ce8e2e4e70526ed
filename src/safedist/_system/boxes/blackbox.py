"""A rank's last collectives and state, in a mapped file that outlives it.

docs/reference/reports.md describes the format.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import struct
import threading
import zlib
from dataclasses import dataclass
from time import monotonic
from typing import Any, Callable, NamedTuple

from ..._base.codec import decode, to_json

with contextlib.suppress(ImportError):  # without it, no job is watched
    import fcntl

VERSION = 1
SLOTS, SLOT_SIZE = 64, 1024
ISSUING, ISSUED, WAITING, RETURNED, RAISED = range(1, 6)
STATE_NAMES = ("?", "issuing", "issued", "waiting", "returned", "raised")

_MAGIC = b"safedist"
_HEADER = struct.Struct("<8sI4xd")  # magic, version, heartbeat
_HEARTBEAT, _HEARTBEAT_AT = struct.Struct("<d"), 16
# state, length of the JSON, count, index, number, position, time
_CALL = struct.Struct("<BxHIQQqd")
_POSITION, _POSITION_AT = struct.Struct("<q"), struct.calcsize("<BxHIQQ")
_ISSUED_AT = 1
_PAGE = struct.Struct("<QII")  # serial number, length of the JSON, its CRC-32
_RING_AT = 64
_PAGE_SIZE = 128 * 1024
_IDENTITY_AT = _RING_AT + SLOTS * SLOT_SIZE
# The state alternates between two pages, so that a kill in mid-write leaves the older one whole.
_STATE_AT = (_IDENTITY_AT + _PAGE_SIZE // 4, _IDENTITY_AT + _PAGE_SIZE // 4 + _PAGE_SIZE)
_STACKS_AT = _STATE_AT[1] + _PAGE_SIZE
SIZE = _STACKS_AT + 256 * 1024
LONGEST_DESCRIPTION = SLOT_SIZE - _CALL.size
#: A slot's first byte is its state.
SLOT_STARTS = tuple(range(_RING_AT, _IDENTITY_AT, SLOT_SIZE))


@dataclass
class Entry:
    """One slot of the ring."""

    index: int
    number: int
    position: int
    state: int
    at: float
    description: dict[str, Any]
    #: How often the rank has made a call from that stack, on that group.
    count: int = 0
    #: For a backward pass that has ended, the collectives that it has issued, up to 255.
    issued: int = 0


class StackLine(NamedTuple):
    """One line of the table of stacks. A stack has the number of its innermost line, from 1."""

    outer: int
    file: str
    line: int
    function: str
    owner: str


@dataclass
class Contents:
    """All that a black box holds."""

    heartbeat: float
    identity: dict[str, Any]
    state: dict[str, Any]
    entries: list[Entry]
    _stacks: bytes

    def stack_lines(self) -> list[StackLine]:
        """The table of stacks, up to the first line that is damaged."""
        lines = []
        with contextlib.suppress(ValueError):
            for text in self._stacks.splitlines():
                lines.append(decode(StackLine, json.loads(text)))
        return lines


class BlackBox:
    """Owns the mapped file. The script's threads write its ring, and the observer its state."""

    def __init__(self, path: str | None, identity: dict[str, Any]) -> None:
        """Create the file at `path`, or with None keep the same record in memory."""
        self._path, self._serial = path, 0
        # A signal handler that saves may interrupt the noting of another save.
        self._lock = threading.RLock()
        self._descriptor, self._stacks_end = -1, _STACKS_AT
        self.stack_lines: list[StackLine] = []
        if path is None:
            self.map = mmap.mmap(-1, SIZE)
        else:
            self._descriptor = os.open(path + ".new", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            # The kernel drops this lock when the process dies, and children do not inherit it.
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Take the space now: a mapped page that the disk cannot hold is a SIGBUS.
            if os.write(self._descriptor, bytes(SIZE)) != SIZE:
                raise OSError("no space for the black box")
            self.map = mmap.mmap(self._descriptor, SIZE)
        _HEADER.pack_into(self.map, 0, _MAGIC, VERSION, monotonic())
        self._write_page(_IDENTITY_AT, _PAGE_SIZE // 4, identity)
        if path is not None:
            os.rename(path + ".new", path)

    def beat(self) -> None:
        _HEARTBEAT.pack_into(self.map, _HEARTBEAT_AT, monotonic())

    def write_state(self, state: dict[str, Any]) -> bool:
        """Store the state, or return False if it is too large."""
        with self._lock:
            return self._write_page(_STATE_AT[self._serial % 2], _PAGE_SIZE, state)

    def add_stack_line(self, line: StackLine) -> int:
        """Append a line, and return its number or 0 if there is no room. One thread at a time."""
        data, start = f"{to_json(line)}\n".encode(), self._stacks_end
        if start + len(data) > SIZE:
            return 0
        self._stacks_end += len(data)
        self.map[start : self._stacks_end] = data
        self.stack_lines.append(line)
        return len(self.stack_lines)

    def revise_position(self, index: int, position: int) -> None:
        _POSITION.pack_into(self.map, SLOT_STARTS[index % SLOTS] + _POSITION_AT, position)

    def revise_issued(self, index: int, collectives: int) -> None:
        self.map[SLOT_STARTS[index % SLOTS] + _ISSUED_AT] = min(max(collectives, 0), 255)

    def entries(self) -> list[Entry]:
        return _entries(self.map[:_IDENTITY_AT])

    def remove(self) -> None:
        """Remove the file. The map stays, since another thread may be about to record a call."""
        if self._path is not None:
            path, self._path = self._path, None
            os.close(self._descriptor)
            os.unlink(path)

    def _write_page(self, start: int, size: int, value: dict[str, Any]) -> bool:
        data = to_json(value).encode()
        if _PAGE.size + len(data) > size:
            return False
        self._serial += 1
        page = _PAGE.pack(self._serial, len(data), zlib.crc32(data)) + data
        self.map[start : start + len(page)] = page
        return True


def slot_writer(size: int) -> Callable[..., None]:
    """A function that fills a slot whose description has that size.

    It takes the map, the slot's start, the fields of `_CALL`, and the description.
    """
    return struct.Struct(f"{_CALL.format}{size}s").pack_into


def read_heartbeat(descriptor: int) -> float:
    heartbeat: float = _HEARTBEAT.unpack(os.pread(descriptor, _HEARTBEAT.size, _HEARTBEAT_AT))[0]
    return heartbeat


def read_latest_index(descriptor: int) -> int:
    ring = os.pread(descriptor, _IDENTITY_AT, 0)
    return int(max(_CALL.unpack_from(ring, start)[3] for start in SLOT_STARTS))


def parse(data: bytes) -> Contents:
    """Read a black box. A damaged entry or page costs only itself."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError("not a safedist black box")
    _, version, heartbeat = _HEADER.unpack_from(data)
    if version > VERSION:
        raise ValueError(f"this black box has format {version}; upgrade safedist to read it")
    data = data.ljust(SIZE, b"\0")
    state = max((_page(data, start) for start in _STATE_AT), key=lambda page: page[0])[1]
    stacks = data[_STACKS_AT:].partition(b"\0")[0]
    return Contents(heartbeat, _page(data, _IDENTITY_AT)[1], state, _entries(data), stacks)


def _page(data: bytes, start: int) -> tuple[int, dict[str, Any]]:
    serial, length, checksum = _PAGE.unpack_from(data, start)
    body = data[start + _PAGE.size : start + _PAGE.size + length]
    return (serial, json.loads(body)) if length and zlib.crc32(body) == checksum else (0, {})


def _entries(data: bytes) -> list[Entry]:
    entries = []
    for start in SLOT_STARTS:
        state, length, count, index, number, position, at = _CALL.unpack_from(data, start)
        if 0 < state < len(STATE_NAMES):
            try:
                description = json.loads(data[start + _CALL.size : start + _CALL.size + length])
            except ValueError:
                continue
            issued = data[start + _ISSUED_AT]
            entries.append(Entry(index, number, position, state, at, description, count, issued))
    return sorted(entries, key=lambda entry: entry.index)
