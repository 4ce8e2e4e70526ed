"""Finding and reading the dumps of torch's flight recorder."""

from __future__ import annotations

import json
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Sequence

from ..._system.torch_text.recorder_dump import Dump, Record, read_dump
from ..messages import reason_of
from . import plain_pickle
from .limits import DUMP, check_world_size, parse_json, read_bytes

#: torch appends the rank to a prefix of the user's choice, and the dump itself does not name it.
_NAME = re.compile(r"(.*?)([0-9]{1,9})(\.json|\.pkl|\.pickle)?")
_PICKLE = b"\x80"
#: Of each group, this many calls are kept on both sides of the one that it waits for.
_KEPT = 32
#: By how many seconds the clocks of hosts and file servers may differ.
_SKEW = 10.0


@dataclass
class RankDump:
    """The part of one rank's dump that can matter."""

    rank: int
    path: str
    modified: float
    dump: Dump
    #: When its oldest call was issued.
    began: float
    #: By a record's id: how often the rank had come to its stack. Empty if calls are lost.
    counts: dict[int, int]

    @property
    def ended(self) -> float:
        return max((record.issued_at for record in self.dump.records), default=self.modified)


def likely_dumps(files: Sequence[str], named: Sequence[str]) -> list[str]:
    """The files that look like dumps. `named` are those that the user gave by name.

    Of files with one prefix, all count or none, so that an empty one is not passed over in silence.
    """
    families = defaultdict(list)
    for path in files:
        if name := _NAME.fullmatch(os.path.basename(path)):
            families[name[1], name[3]].append(path)
    found = [p for paths in families.values() if any(map(_is_dump, paths)) for p in paths]
    return found + [path for path in named if path not in found and _is_dump(path)]


def _is_dump(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            start = file.read(4096)
    except OSError:
        return False
    return start.startswith(_PICKLE) or bool(re.search(rb'"(entries|pg_config)"\s*:', start))


def read_dumps(paths: Sequence[str], damage: list[str]) -> tuple[dict[int, RankDump], set[int]]:
    """The dumps by rank, and the ranks whose files cannot be read. `damage` gets the reasons."""
    read = []
    for path in paths:
        try:
            read.append(_read(path))
        except json.JSONDecodeError:
            damage.append(f"{path} is skipped: it is cut off, or is not JSON")
        except (OSError, ValueError) as error:
            damage.append(f"{path} is skipped: {reason_of(error)}")
    names = (_NAME.fullmatch(os.path.basename(path)) for path in paths)
    unread = {int(name[2]) for name in names if name} - {one.rank for one in read}
    read.sort(key=lambda one: (not one.dump.records, -one.ended))
    dumps: dict[int, RankDump] = {}
    for one in read:
        if one.rank in dumps:
            damage.append(f"{one.path} is skipped: {dumps[one.rank].path} is of the same rank")
        elif _is_of_earlier_job(one, read[0]):
            damage.append(f"{one.path} is skipped: it is from an earlier job than {read[0].path}")
        else:
            dumps[one.rank] = one
    return dumps, unread


def _is_of_earlier_job(one: RankDump, latest: RankDump) -> bool:
    """Whether two of three signs show that an earlier job wrote `one`.

    Each job writes to the same names, so a rank that wrote nothing keeps its old file.
    """
    # Copying gives a file a later time, or none.
    was_written_before = one.ended - _SKEW <= one.modified < latest.began - _SKEW
    timeout = max((record.timeout or 600.0 for record in one.dump.records), default=600.0)
    is_long_over = one.ended + timeout < latest.began
    begins_with_job = bool(latest.counts)
    return was_written_before + is_long_over + begins_with_job >= 2


def _read(path: str) -> RankDump:
    name = _NAME.fullmatch(os.path.basename(path))
    if name is None:
        raise ValueError("its name must end in its rank, as in trace_3 or trace_3.json")
    rank, data = check_world_size(int(name[2]) + 1) - 1, read_bytes(path, DUMP)
    if not data:
        raise ValueError("it is empty")
    is_pickle = data.startswith(_PICKLE)
    dump = read_dump(plain_pickle.load(data, DUMP.items) if is_pickle else parse_json(data, DUMP))
    modified, records = os.stat(path).st_mtime, dump.records
    dump.records = _near_the_end(records)
    counts = _counts(records)
    counts = {id(record): counts[id(record)] for record in dump.records if counts}
    return RankDump(
        rank, path, modified, dump, records[0].issued_at if records else modified, counts
    )


def _counts(records: Sequence[Record]) -> dict[int, int]:
    firsts = {record.group: record.sequence for record in reversed(records)}
    if any(first > 1 for first in firsts.values()):
        return {}
    seen: Counter[object] = Counter()
    counts = {}
    for record in records:
        key = record.group, tuple(map(id, record.stack))
        seen[key] += 1
        counts[id(record)] = seen[key]
    return counts


def _near_the_end(records: Sequence[Record]) -> list[Record]:
    groups = defaultdict(list)
    for record in records:
        groups[record.group].append(record)
    kept: set[int] = set()
    for own in groups.values():
        at = next((at for at, record in enumerate(own) if not record.is_over), len(own))
        kept.update(map(id, [*own[max(at - _KEPT, 0) : at + _KEPT], own[-1]]))
        kept.update(map(id, [record for record in own if record.peer is None][-1:]))
    return [record for record in records if id(record) in kept]
