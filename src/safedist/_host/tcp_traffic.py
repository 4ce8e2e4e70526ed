"""How many bytes TCP sockets have moved. /proc/PID/io does not count send and recv."""

from __future__ import annotations

import errno
import os
import socket
import struct
from typing import Collection, Iterator

from .descriptors import link, targets_of

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_ERROR, _DONE, _TCP_INFO = 2, 3, 2
#: All but those that have no process or no peer: SYN_RECV, TIME_WAIT, CLOSE and LISTEN.
_STATES = sum(1 << state for state in (1, 2, 4, 5, 8, 9, 11))
_HEADER = struct.Struct("=IH10x")
_PORTS = struct.Struct("!4xHH")
_UNREAD_AND_INODE = struct.Struct("=56xI8xI")
_ATTRIBUTE = struct.Struct("=HH")
_ACKED_AND_RECEIVED = struct.Struct("=124xQQ")
_PATIENCE = 1.0


def sockets_of(pid: int) -> set[int] | None:
    """Their inodes. None if they are hidden, or in a network namespace other than ours."""
    if link(pid, "ns/net") != link(os.getpid(), "ns/net"):
        return None
    targets = targets_of(pid).values()
    return {int(target[8:-1]) for target in targets if target.startswith("socket:[")}


def bytes_moved(inodes: Collection[int], ignored_ports: Collection[int]) -> dict[int, int] | None:
    """For those of the sockets that are TCP connections. None if the kernel does not say."""
    moved = {}
    try:
        for entry in _connections() if inodes else ():
            unread, inode = _UNREAD_AND_INODE.unpack_from(entry)
            if inode in inodes and not any(p in ignored_ports for p in _PORTS.unpack_from(entry)):
                # A slow reader may live on its socket's buffer for a long time.
                moved[inode] = _acked_and_received(entry) - unread
    except (OSError, AttributeError, struct.error):
        return None
    return moved


def _connections() -> Iterator[memoryview]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_PATIENCE)
        for family in (socket.AF_INET, socket.AF_INET6):
            wanted = 1 << (_TCP_INFO - 1)
            request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, wanted, _STATES)
            size = _HEADER.size + len(request)
            kernel.send(struct.pack("=IHH8x", size, _BY_FAMILY, _DUMP_REQUEST) + request)
            yield from _answers(kernel)


def _answers(kernel: socket.socket) -> Iterator[memoryview]:
    while True:
        data, start = memoryview(kernel.recv(1 << 16)), 0
        while start < len(data):
            size, kind = _HEADER.unpack_from(data, start)
            body = data[start + _HEADER.size : start + size]
            if kind == _ERROR or size < _HEADER.size or (kind == _DONE and any(body[:4])):
                raise OSError(errno.EPROTO, "the kernel does not list its sockets")
            if kind == _DONE:
                return
            yield body
            start += _aligned(size)


def _acked_and_received(entry: memoryview) -> int:
    start = _UNREAD_AND_INODE.size
    while True:
        size, kind = _ATTRIBUTE.unpack_from(entry, start)
        if kind == _TCP_INFO:
            return int(sum(_ACKED_AND_RECEIVED.unpack_from(entry[start : start + size])))
        start += _aligned(max(size, _ATTRIBUTE.size))


def _aligned(size: int) -> int:
    return (size + 3) & ~3
