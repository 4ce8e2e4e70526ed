"""Finding ranks that issued different things at the position where a group stands still."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Iterator, Mapping

from ..._base.timing import LIKELY_AFTER
from .. import history
from ..channels import CALLS
from ..history import parse_signature
from ..snapshot import DDP_CONSTRUCTOR, POINT_TO_POINT, UNNAMED, Evidence, Presence, Snapshot, Wait
from .graph import Graph, span_of

#: How long a tie waits for members that could still decide it.
TIE_PATIENCE = 10.0
#: A collective of at most this many elements is not slow for its size.
_SMALL = 1 << 20


@dataclass
class Mismatch:
    """Members of a group have issued different calls at the same place."""

    group: str
    #: The ranks by what they issued there: a signature, or for new_group the packed members.
    variants: dict[str, list[int]]
    #: The waits that it holds up.
    waits: dict[int, Wait]
    #: A position, or if not `by_position`, the number of a call. 0 for new_group.
    place: int = 0
    by_position: bool = False
    #: Whether it is known never to complete.
    proven: bool = False
    #: Whether the proof or the blame still hangs on members that have yet to come or to block.
    is_tied: bool = False
    #: Whether every member has come to it, so that nothing else explains the wait.
    is_complete: bool = True

    @property
    def is_in_new_group(self) -> bool:
        return not self.place

    def smallest_first(self) -> list[tuple[str, list[int]]]:
        return sorted(self.variants.items(), key=lambda item: (len(item[1]), min(item[1])))


def find_mismatches(graph: Graph) -> Iterator[Mismatch]:
    waits: dict[str, dict[int, Wait]] = defaultdict(dict)
    for wait_set in graph.wait_sets:
        for rank, wait in wait_set.waits.items():
            # Behind a rank's oldest collective, its other waits on the group say nothing.
            known = waits[wait.group].setdefault(rank, wait)
            if _comes_before(wait, known):
                waits[wait.group][rank] = wait
    for group, waiting in waits.items():
        found = _in_new_group(graph, group, waiting) or _in_collective(graph, group, waiting)
        found = found or _before_constructor(graph, group, waiting)
        if found is not None:
            yield found


def _is_collective(wait: Wait) -> bool:
    return not wait.meeting and wait.op not in POINT_TO_POINT


def _comes_before(wait: Wait, other: Wait) -> bool:
    if _is_collective(wait) != _is_collective(other):
        return _is_collective(wait)
    # One thread's call can overtake another's on its way into torch.
    mine, theirs = wait.span.least, other.span.least
    if mine and theirs and mine != theirs:
        return mine < theirs
    return wait.seconds > other.seconds


def _in_new_group(graph: Graph, group: str, waits: dict[int, Wait]) -> Mismatch | None:
    """A mismatch in which ranks gave one name, which torch takes from a count, to two groups."""
    members = graph.members_of(group, next(iter(waits)))
    if any(group not in snapshot.positions for snapshot in members.values()):
        # That member will never make this group.
        variants = _groups_named_like(group, members)
        is_proven = any(wait.blocks_script for wait in waits.values())
        return Mismatch(group, variants, waits, proven=is_proven) if len(variants) > 1 else None
    # Two groups of one name read each other's addresses from the store, and may connect crosswise.
    connecting = _connecting(graph, group, waits)
    if not connecting or len(variants := _groups_named_like(group, graph.ranks)) < 2:
        return None
    is_proven = any(w.evidence == Evidence.BROKEN or w.seconds >= LIKELY_AFTER for w in connecting)
    return Mismatch(group, variants, waits, proven=is_proven, is_tied=not is_proven)


def _groups_named_like(group: str, ranks: Mapping[int, Snapshot]) -> dict[str, list[int]]:
    """The ranks, by the members for which they have used that name."""
    name = group.rpartition("-")[0] + "-"
    variants = defaultdict(list)
    for rank, snapshot in sorted(ranks.items()):
        made = [entry for entry in snapshot.made.split("|") if entry.startswith(name)]
        if made:
            variants[made[-1].partition("=")[2]].append(rank)
    return variants


def _connecting(graph: Graph, group: str, waits: Mapping[int, Wait]) -> list[Wait]:
    """The waits that every member has come to, and that need nothing but a working connection."""
    if making := [wait for wait in waits.values() if wait.op == "new_group"]:
        return making
    is_late = any(s.absent for s in graph.wait_sets if s.longest.group == group)
    return [] if is_late or not all(map(_is_small_first, waits.values())) else list(waits.values())


def _is_small_first(wait: Wait) -> bool:
    is_small = int(parse_signature(wait.signature).size or 0) <= _SMALL
    return wait.number == 1 and not wait.meeting and is_small


def _in_collective(graph: Graph, group: str, waits: dict[int, Wait]) -> Mismatch | None:
    comparison = graph.comparison(group, next(iter(waits)))
    waits = {rank: wait for rank, wait in waits.items() if _is_collective(wait)}
    spans = {rank: span_of(wait, comparison.by_position) for rank, wait in waits.items()}
    distinct_spans = set(spans.values())
    for place in comparison.disputed_places():
        if any(place in span for span in distinct_spans):
            held = {rank: wait for rank, wait in waits.items() if spans[rank].stop > place}
            found = Mismatch(group, comparison.variants(place), held, place, comparison.by_position)
            _decide_if_proven(found, graph, {r: w for r, w in held.items() if place in spans[r]})
            return found
    return None


def _before_constructor(graph: Graph, group: str, waits: dict[int, Wait]) -> Mismatch | None:
    """A mismatch in which only some members made a call before DDP's constructor.

    A broadcast can complete without some members, who then meet it in the constructor.
    The others may get through the constructor, since its calls can be taken for one another.
    """
    inside = {rank: wait for rank, wait in waits.items() if wait.op == DDP_CONSTRUCTOR}
    if not inside:
        return None
    members = graph.members_of(group, next(iter(inside)))
    positions = {r: at for r, s in members.items() if (at := s.positions.get(group))}
    entered = {
        rank: at.construction
        for rank, at in positions.items()
        if at.construction and CALLS in at.issued
        if all(wait.number == at.construction.number for wait in inside.values())
    }
    # One rank may rightly issue from C++ what another issues from Python.
    counters = {entry.counter for entry in entered.values()}
    if len(entered) < len(members) or (len(counters) == 1 and None not in counters):
        return None
    place = min(entry.calls for entry in entered.values()) + 1
    variants = defaultdict(list)
    for rank, entry in entered.items():
        record = history.read(members[rank], group, by_position=False, with_ddp=False)
        issued = DDP_CONSTRUCTOR if entry.calls < place else record.at(place) or UNNAMED
        variants[issued].append(rank)
    if len(variants) < 2:
        return None
    comparison = graph.comparison(group, next(iter(inside)))
    latest = positions[variants[DDP_CONSTRUCTOR][0]].collectives.least
    is_disputed = comparison.by_position and latest in comparison.disputed_places()
    are_all_held = len(inside) == len(members) and all(
        wait.blocks_script for wait in inside.values()
    )
    return Mismatch(group, variants, waits, place, proven=is_disputed and are_all_held)


def _decide_if_proven(found: Mismatch, graph: Graph, inside: Mapping[int, Wait]) -> None:
    """Set the three flags of `found`. `inside` are the waits that may be for the disputed call."""
    members = graph.members_of(found.group, next(iter(inside)))
    failed = [
        w for r, w in inside.items() if w.evidence == Evidence.BROKEN or r in graph.aborted_victims
    ]
    sure = [w for w in inside.values() if w.cannot_be_dropped]
    came = {rank for ranks in found.variants.values() for rank in ranks}
    absent = [snapshot for rank, snapshot in members.items() if rank not in came]
    found.is_complete = not absent
    comparison = graph.comparison(found.group, next(iter(inside)))
    if not failed and not comparison.is_known_to_differ(found.place):
        found.is_tied, found.is_complete = True, False
        return
    if failed or not sure or not absent:
        found.proven = bool(failed or sure)
        return
    # The ranks may merely be waiting for the absent ones, and then complete with garbage.
    operations = {parse_signature(signature).plain_operation for signature in found.variants}
    backends = {members[rank].positions[found.group].semantics for rank in came}
    if len(operations) == 1 or not all(backend.never_pairs_operations for backend in backends):
        return
    has_majority = 2 * max(map(len, found.variants.values())) > len(members)
    may_come = any(not s.gone and s.presence != Presence.UNSEEN for s in absent)
    found.proven = has_majority or not may_come or min(w.seconds for w in sure) >= TIE_PATIENCE
    found.is_tied = not found.proven
