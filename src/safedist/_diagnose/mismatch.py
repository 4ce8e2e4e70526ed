"""Finding ranks that issued different things at the position where a group stands still."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Iterator, Mapping

from .._ranks import unpack_ranks
from . import history
from .graph import Graph, died_as_victim
from .signatures import can_block, parse_signature
from .snapshot import BROKEN, POINT_TO_POINT, UNSEEN, Snapshot, Wait

#: How long a tie waits for members that could still decide it.
TIE_PATIENCE = 10.0


@dataclass
class Mismatch:
    group: str
    #: The ranks by what they issued there.
    camps: dict[str, list[int]]
    #: The waits that it holds up.
    waits: dict[int, Wait]
    #: A position, or if not `by_position`, the number of a call. 0 for new_group.
    place: int = 0
    by_position: bool = False
    #: Whether it is known never to complete.
    proven: bool = False
    #: Whether it would be, if the members that have not come yet could not change the blame.
    is_tied: bool = False
    #: Whether every member has come to it, so that nothing else explains the wait.
    is_complete: bool = True


def find_mismatches(graph: Graph) -> Iterator[Mismatch]:
    waits: dict[str, dict[int, Wait]] = defaultdict(dict)
    for queue in graph.queues:
        for rank, wait in queue.waits.items():
            waits[wait.group].setdefault(rank, wait)
    for group, waiting in waits.items():
        rank = next(iter(waiting))
        members = unpack_ranks(graph.ranks[rank].positions[group].members) & graph.ranks.keys()
        ranks = {member: graph.ranks[member] for member in members}
        found = _in_new_group(group, ranks, waiting) or _in_collective(group, ranks, waiting)
        if found is not None:
            yield found


def _in_new_group(
    group: str, members: Mapping[int, Snapshot], waits: dict[int, Wait]
) -> Mismatch | None:
    """A member has used this group's name for other ranks, so it will never make this one."""
    strangers = [s for s in members.values() if group not in s.positions]
    if not strangers:
        return None
    name = group.rpartition("-")[0] + "-"
    camps = defaultdict(list)
    for rank, snapshot in sorted(members.items()):
        made = [entry for entry in snapshot.made.split("|") if entry.startswith(name)]
        if made:
            camps[f"new_group of ranks {made[-1].partition('=')[2]}"].append(rank)
    if len(camps) < 2:
        return None
    return Mismatch(group, camps, waits, proven=any(wait.firm for wait in waits.values()))


def _in_collective(
    group: str, members: Mapping[int, Snapshot], waits: dict[int, Wait]
) -> Mismatch | None:
    positions = {rank: s.positions[group] for rank, s in members.items() if group in s.positions}
    waits = {r: w for r, w in waits.items() if not w.meeting and w.op not in POINT_TO_POINT}
    by_position = all(at.counter is not None or at.reached for at in positions.values())
    irregular = any(at.irregular for at in positions.values())
    holders = defaultdict(list)
    for rank, at in positions.items():
        holders[history.read(at, by_position, with_ddp=not irregular)].append(rank)
    spans = {rank: _span(wait, by_position) for rank, wait in waits.items()}
    distinct_spans = set(spans.values())
    for place in sorted({place for record in holders for place in record.signatures}):
        if not any(place in span for span in distinct_spans):
            continue
        camps: dict[str, list[int]] = defaultdict(list)
        for record, ranks in holders.items():
            if (signature := record.at(place)) is not None:
                camps[parse_signature(signature).operation if irregular else signature] += ranks
        # Under join(), numbers drift apart and only positions can be compared.
        if can_block(list(camps)) and (by_position or not irregular):
            held = {rank: wait for rank, wait in waits.items() if spans[rank].stop > place}
            found = Mismatch(group, camps, held, place, by_position)
            _weigh(found, members, {r: w for r, w in held.items() if place in spans[r]})
            return found
    return None


def _weigh(found: Mismatch, members: Mapping[int, Snapshot], inside: Mapping[int, Wait]) -> None:
    failed = [w for r, w in inside.items() if w.evidence == BROKEN or died_as_victim(members[r])]
    sure = [w for w in inside.values() if w.cannot_be_dropped]
    came = {rank for ranks in found.camps.values() for rank in ranks}
    absent = [snapshot for rank, snapshot in members.items() if rank not in came]
    found.is_complete = not absent
    if failed or not sure or not absent:
        found.proven = bool(failed or sure)
        return
    # The ranks may merely be waiting for the absent ones, and then complete with garbage. Only
    # gloo is known never to pair different operations.
    operations = {parse_signature(signature).operation for signature in found.camps}
    backends = {members[rank].positions[found.group].backend for rank in came}
    if len(operations) == 1 or backends != {"gloo"}:
        return
    has_majority = 2 * max(map(len, found.camps.values())) > len(members)
    may_come = any(not s.gone and s.presence != UNSEEN for s in absent)
    found.proven = has_majority or not may_come or min(w.seconds for w in sure) >= TIE_PATIENCE
    found.is_tied = not found.proven


def _span(wait: Wait, by_position: bool) -> range:
    if by_position:
        return range(wait.first, wait.last + 1) if wait.first else range(0)
    # A host that has run ahead may be held up by any of its earlier calls.
    ahead = wait.first != wait.last
    return range(1 if ahead else wait.number, wait.number + 1) if wait.number else range(0)
