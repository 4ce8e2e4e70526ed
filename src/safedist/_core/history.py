"""What the ranks of a group must agree on in a collective, and a rank's latest ones."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Mapping, NamedTuple, Sequence

from .._base.timing import LIKELY_AFTER
from .snapshot import DDP_BACKWARD, DDP_STEP, Call, Evidence, Presence, Snapshot

_SIGNATURE = re.compile(r"(.*?)(?: (\w+)\[(\d+)\])?(?: op=(\w+))?(?: root=(\d+))?")

#: The most collectives that `pack` keeps of a group.
LONGEST = 32


class Signature(NamedTuple):
    """The parts of a signature. Those that the call lacks are None."""

    operation: str
    dtype: str | None
    size: str | None
    reduction: str | None
    root: str | None

    @property
    def plain_operation(self) -> str:
        """The operation as the backend sees it, to which a bucket of DDP's is an all_reduce."""
        return "all_reduce" if self.operation == DDP_BACKWARD and self.size else self.operation

    @property
    def byte_count(self) -> tuple[object, object]:
        """A key that is equal for equal numbers of bytes, whatever they are taken to mean."""
        bits = re.search(r"\d+", self.dtype or "")
        return (int(bits.group()) * int(self.size or 0), None) if bits else (self.size, self.dtype)


def signature_of(
    op: str, dtype: str = "", size: int = 0, reduction: str = "", root: int | None = None
) -> str:
    """A call's signature, such as "reduce float32[1024] op=MAX root=0"."""
    parts = [op, dtype and f"{dtype}[{size}]", reduction not in ("", "SUM") and f"op={reduction}"]
    return " ".join(part for part in [*parts, root is not None and f"root={root}"] if part)


@lru_cache(maxsize=1024)
def parse_signature(text: str) -> Signature:
    match = _SIGNATURE.fullmatch(text)
    return Signature(*match.groups()) if match else Signature(text, None, None, None, None)


def differences(signatures: list[str]) -> list[str]:
    """The names of the parts that differ; for different operations, that alone."""
    columns = zip(Signature._fields, zip(*map(parse_signature, signatures)))
    found = [name for name, values in columns if len(set(values)) > 1]
    return found[:1] if "operation" in found else found


def can_block(signatures: list[str]) -> bool:
    """Whether such calls can hang. Those that move the same bytes alike complete, with garbage."""
    parsed = map(parse_signature, signatures)
    return len({(s.plain_operation, s.byte_count, s.root) for s in parsed}) > 1


@dataclass(frozen=True, eq=False)
class History:
    """A rank's latest collectives on one group, by place.

    Places are positions, or where ranks cannot compare those, the numbers of calls.
    """

    signatures: Mapping[int, str]
    #: The places of those that C++ has issued.
    native: frozenset[int]
    #: The places between the recorded ones that DDP must have filled.
    of_ddp: range

    def at(self, place: int) -> str | None:
        """The signature at `place`. None if that is ahead of the rank, or too far back."""
        return self.signatures.get(place) or (DDP_BACKWARD if place in self.of_ddp else None)


class GroupHistory:
    """The histories of one group's members, side by side."""

    def __init__(self, members: Mapping[int, Snapshot], group: str) -> None:
        self._members, self._group = members, group
        positions = {r: s.positions[group] for r, s in members.items() if group in s.positions}
        self.by_position = all(at.has_positions for at in positions.values())
        self._irregular = any(at.irregular for at in positions.values())
        self._holders: dict[History, list[int]] = defaultdict(list)
        for rank in positions:
            record = read(members[rank], group, self.by_position, with_ddp=not self._irregular)
            self._holders[record].append(rank)

    def disputed_places(self) -> list[int]:
        """Where the members have issued things that can block each other."""
        if self._irregular and not self.by_position:
            return []  # under join(), numbers drift apart and only positions can be compared
        places = sorted({place for record in self._holders for place in record.signatures})
        return [place for place in places if can_block(list(self.variants(place)))]

    def variants(self, place: int) -> dict[str, list[int]]:
        """The ranks that have come to `place`, by what they issued there."""
        variants: dict[str, list[int]] = defaultdict(list)
        for record, ranks in self._holders.items():
            if (signature := record.at(place)) is not None:
                name = parse_signature(signature).operation if self._irregular else signature
                variants[name] += ranks
        native = [record.signatures[place] for record in self._holders if place in record.native]
        if native and DDP_BACKWARD in variants:
            # Of these ranks it is only known that C++ issued something there.
            variants[max(native, key=lambda name: len(variants[name]))] += variants.pop(
                DDP_BACKWARD
            )
        return variants

    def is_known_to_differ(self, place: int) -> bool:
        """Whether the calls at `place` surely block each other.

        An unrecorded collective is taken for DDP's, which is known only if DDP is held up.
        """
        variants = self.variants(place)
        unrecorded = (self._members[rank] for rank in variants.get(DDP_BACKWARD, ()))
        if not any(_may_be_held_by_ddp(member, self._group) for member in unrecorded):
            variants.pop(DDP_BACKWARD, None)
        return can_block(list(variants))


def _may_be_held_by_ddp(member: Snapshot, group: str) -> bool:
    if not member.positions[group].semantics.wait_means_done or member.error:
        return True
    if member.presence != Presence.LIVE:
        return member.presence != Presence.SILENT  # a wait on the host does not freeze a rank
    waits = (w for w in member.waits if w.group == group and w.evidence != Evidence.ISSUED)
    return any(wait.op == DDP_BACKWARD or wait.seconds >= LIKELY_AFTER for wait in waits)


def pack(calls: Sequence[Call]) -> str:
    """One group's `calls`, oldest first, as text. A leading DDP step marks the record's start."""
    counted = [call for call in calls if call.signature or call.op == DDP_STEP][-LONGEST:]
    kept = counted[:1] + [call for call in counted[1:] if call.signature]
    return "|".join(f"{call.number} {call.position} {call.signature}" for call in kept)


def read(member: Snapshot, group: str, by_position: bool, with_ddp: bool) -> History:
    """A member's history. Without `with_ddp`, it has only the calls that came from Python."""
    at, with_native = member.positions[group], by_position and with_ddp
    # A backend aborts a process only inside a call, which its black box may not have counted.
    died_in = (
        w.span.least for w in member.waits if w.group == group and member.presence == Presence.DEAD
    )
    reached = max([at.collectives.least, *died_in]) if with_native and at.steps else 0
    return _read(at.recent, at.nearby, by_position, with_native, reached)


@lru_cache(maxsize=1024)
def _read(recent: str, nearby: str, by_position: bool, with_native: bool, reached: int) -> History:
    signatures: dict[int, str] = {}
    native = set()
    for number, position, signature in (*_entries(recent), *_entries(nearby)):
        place = position if by_position else number
        # A coalesced group shares a position.
        if signature and place and place not in signatures and (number or with_native):
            signatures[place] = signature
            if not number:
                native.add(place)
    start = next((position for _, position, _ in _entries(recent)), reached + 1)
    return History(
        signatures, frozenset(native), range(start, reached + 1) if reached else range(0)
    )


def _entries(text: str) -> list[tuple[int, int, str]]:
    entries = (entry.split(" ", 2) for entry in text.split("|") if entry)
    return [(int(number), int(position), signature) for number, position, signature in entries]
