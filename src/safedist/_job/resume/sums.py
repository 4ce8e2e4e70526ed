"""The sums of a sharded checkpoint's files. torch keeps none, and would load a damaged one."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import zlib

from ..._system.torch import states
from . import storage
from .team import Team

#: The key, in the folder's own file, of the sum of each other file.
SUMS = "sums of the files"
_BLOCK = 1 << 22


def sums_of(draft: str, team: Team) -> dict[str, int]:
    """Every rank calls it, and reads the files that it has written."""
    own = glob.glob(os.path.join(glob.escape(draft), f"__{team.rank}_*"))
    own += [os.path.join(draft, ".metadata")] if team.rank == 0 else []
    sums = {os.path.basename(file): _sum_of(file) for file in own}
    return {name: value for shared in team.share(sums) for name, value in shared.items()}


def check(folder: str, team: Team) -> None:
    """Every rank calls it, and reads a share of the files."""
    rest = os.path.join(folder, storage.REST)
    if not os.path.exists(rest):
        raise storage.DamagedError(f"it has no {storage.REST}")
    storage.check_file(rest)
    share = sorted(states.load(rest).get(SUMS, {}).items())[team.rank :: team.size]
    bad = [name for name, value in share if _sum_of(os.path.join(folder, name)) != value]
    if names := [name for shared in team.share(bad) for name in shared]:
        raise storage.DamagedError(f"its file {names[0]} is missing or has changed")


def _sum_of(file: str) -> int:
    with contextlib.suppress(FileNotFoundError), open(file, "rb") as data:
        blocks = iter(functools.partial(data.read, _BLOCK), b"")
        return functools.reduce(lambda total, block: zlib.crc32(block, total), blocks, 0)
    return -1
