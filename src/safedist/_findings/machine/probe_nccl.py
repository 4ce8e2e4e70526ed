"""Asking RAS, which is NCCL's own monitor, for the ranks that it cannot reach."""

from __future__ import annotations

import json
import os
import re
import socket
from typing import Any

from ..._core.evidence import signs
from ..._core.evidence.signs import Sign

USUAL_ADDRESS = "localhost:28028"
#: RAS waits one second for the other hosts. The JSON form needs NCCL 2.28.7.
_REQUEST = b"TIMEOUT 1\nSET FORMAT json\nSTATUS\n"
PATIENCE = 1.5
_LONGEST_ANSWER = 64 << 20
#: NCCL 2.28 leaves out a comma in the entry of each missing rank.
_LOST_COMMA = re.compile(rb'("nvml_dev": -?\d+)(?=\s+"status")')


def missing_ranks(address: str, rank: int, world_size: int) -> list[Sign]:
    """The ranks that NCCL misses. Empty unless this job's NCCL is at `address`, on this host."""
    try:
        answer = _LOST_COMMA.sub(rb"\1,", _ask(address))
        communicators = json.loads(answer[answer.index(b"{") :])["communicators"]
        own = [c for c in communicators if _is_of_world(c, rank, world_size)]
        missing = [entry for communicator in own for entry in communicator["missing_ranks"]]
        return [sign for entry in missing if (sign := _sign_of(entry))]
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return []


def _ask(address: str) -> bytes:
    host, _, port = address.rpartition(":")
    # NCCL reads a name as IPv4, and wants brackets around IPv6.
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    with socket.socket(family) as connection:
        connection.settimeout(PATIENCE)
        connection.bind((host.strip("[]"), 0))  # fails unless the address is this host's
        connection.connect((host.strip("[]"), int(port)))
        connection.sendall(_REQUEST)
        with connection.makefile("rb") as answer:
            return answer.read(_LONGEST_ANSWER)


def _is_of_world(communicator: dict[str, Any], rank: int, world_size: int) -> bool:
    """Whether the communicator is this job's, and holds all of its ranks.

    Jobs on one host share the port, and only a group of all ranks numbers them as the job does.
    """
    members = [(member["rank"], member["pid"]) for member in communicator["ranks"]]
    return communicator["size"] == world_size and (rank, os.getpid()) in members


def _sign_of(entry: dict[str, Any]) -> Sign | None:
    """None for a rank that answers, and is only missing since it destroyed its communicator."""
    status = entry["status"]
    if not status["considered_dead"] and not status["unresponsive"]:
        return None
    kind = signs.NCCL_DEAD if status["considered_dead"] else signs.NCCL_SILENT
    return Sign(kind, str(int(entry["rank"])), detail=str(entry["host"]))
