"""What a launcher tells a process."""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass
from typing import Mapping

from ..._base.errors import ConfigError
from ..._base.settings import variable

#: The start of an address, with or without a port, that no other node can reach.
LOOPBACK = re.compile(r"localhost\b(?!-)|127\.|\[?::1\b")


@dataclass(frozen=True)
class Placement:
    """What a launcher's variables say of this process's place in the job."""

    launcher: str
    rank: int | None
    world_size: int | None
    rank_variable: str = "RANK"
    size_variable: str = "WORLD_SIZE"
    local_rank: int | None = None
    #: Where to meet, unless MASTER_ADDR and MASTER_PORT say otherwise.
    master_addr: str | None = None
    master_port: int | None = None
    #: How to pass MASTER_ADDR to every rank.
    hint: str = ""
    job_id: str = ""
    #: torchrun's number for this node, the number of nodes, and this node's restarts.
    agent: int | None = None
    agents: int = 1
    restarts: int = 0


def number(environ: Mapping[str, str], name: str) -> int | None:
    text = variable(environ, name)
    # Hugging Face's and YOLO's scripts write -1 for a job that is not distributed.
    if not text or (text == "-1" and name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
        return None
    if not (text.isascii() and text.isdigit()):
        raise ConfigError(
            f"{name}={environ[name]!r} is not accepted. Use a whole number from 0 up."
        )
    return int(text)


def port_for(job: str, step: int = 0) -> int:
    """A port that all ranks arrive at alike, below the range of Linux's outgoing connections."""
    seed = int(job) if job.isascii() and job.isdigit() else zlib.crc32(job.encode())
    return 10000 + (seed * 101 + step) % 19000
