"""The findings on a job of which only torch's flight recorder tells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Collection, Mapping, Sequence

from ..._base.ranks import name_ranks
from ..._core.snapshot import IN_STEP, UNREAD_DUMP, Presence, Snapshot, Wait
from ..._core.waits.graph import Graph
from .. import kinds
from ..case import Case, waits_in
from ..diagnose import diagnose_case
from ..finding import CHECK_TRANSPORT, Fault, Finding, Mistake, Words, numbers, ranks_as_subject
from ..hangs.stuck import Frozen, Stuck
from ..hangs.transport import TransportStall
from ..parting.explain import Divergence
from ..parting.mismatches import Mismatched, mismatched
from ..parting.mistakes import EVEN_BATCHES
from ..parting.path_mistakes import Parted, UnevenLoop

USE_RUN = "Start the job with `safedist run` in place of torchrun, which names the rank and line."


@dataclass(frozen=True)
class NeverCame(Fault):
    """The ranks are waited for. Their dumps lack the call, or else they alone have left none.

    A missing dump proves nothing by itself, since a launcher may end a rank before it writes one.
    """

    kind = kinds.RANK_STUCK
    waits: Mapping[int, Wait]

    def words(self) -> Words:
        who, first = name_ranks(self.culprits), self.ranks[0]
        waits = {rank: wait for rank, wait in self.waits.items() if rank not in self.culprits}
        where = f"{_call(waits)}, in which {name_ranks(waits, 'waits', 'wait')}"
        if first.presence == Presence.SILENT:
            return Words(
                f"{who} left no dump, and is the only member not known to have come to {where}",
                f"Read the log of {who}: it was stuck, had died, or had finished early, as with "
                f"uneven batches. If its dump is only on another host, pass that too. {USE_RUN}",
            )
        on_gloo = any(not wait.runs_on_device for wait in waits.values())
        unrecorded = " It may also have waited in a send or recv, which gloo leaves out." * on_gloo
        return Words(
            f"{who} never came to {where}",
            f"A dump shows only collectives, so look at what rank {first.rank} does after its last "
            f"one. It was stuck there, or had left its loop early, as with uneven batches."
            f"{unrecorded} {USE_RUN}",
        )


@dataclass(frozen=True)
class AllCame(Finding):
    """Every member has issued the call alike."""

    kind = kinds.TRANSPORT_STALL
    waits: Mapping[int, Wait]

    def words(self) -> Words:
        return Words(
            f"every member issued {_call(self.waits)}, and it did not complete",
            "A dump does not record src=, dst= or split sizes, so check that those agree. "
            f"Otherwise a GPU hung, or the transport failed. {CHECK_TRANSPORT}",
        )


@dataclass(frozen=True)
class Undecided(Finding):
    """The dumps blame nobody. `missing` have left none."""

    waits: Mapping[int, Wait]
    missing: Sequence[int]
    #: Whether the job may have ranks of which the dumps know nothing.
    may_have_more: bool
    #: The ranks that the waits lead to.
    awaited: Sequence[int] = ()

    @property
    def suspects(self) -> list[int]:
        return list(self.awaited or self.missing) if self.waits else []

    def words(self) -> Words:
        waits, missing = self.waits, self.missing
        summary = "the dumps show no collective that a rank had been waiting for"
        if waits:
            summary = (
                f"{name_ranks(waits, 'waits', 'wait')} in {_call(waits)}, and the dumps do not say "
                "which rank is at fault"
            )
        awaited = self.awaited
        advice = [f"The waits lead to {name_ranks(awaited)}, so start there."] if awaited else []
        if missing:
            advice.append(
                f"No readable dump came from {name_ranks(missing)}. Pass the dumps of every host: "
                "a rank may also have been ended before it could write one."
            )
        if self.may_have_more:
            advice.append(
                "These dumps do not list the members of every group. If a rank of the job is not "
                "shown here, start with that one."
            )
        return Words(summary, " ".join([*advice, USE_RUN]))


@dataclass(frozen=True)
class FewerSteps(Mistake):
    """`more` are in a training step, where `fewer` have made a call outside one."""

    more: list[int]
    fewer: list[int]
    #: Whether they are known to have parted at a loop.
    is_loop: bool

    def advice(self) -> str:
        fewer = name_ranks(self.fewer)
        start = f"{ranks_as_subject(self.more)} began a training step that {fewer} did not."
        if self.is_loop:
            return f"{start} The numbers of batches are uneven. {EVEN_BATCHES}"
        return (
            f"{start} Either {fewer} skipped a backward pass or made a call that the others leave "
            f"out, or the numbers of batches are uneven. If they are: {EVEN_BATCHES}"
        )


def find_in_dumps(
    snapshots: Sequence[Snapshot], unlisted: Collection[str], is_comparable: bool
) -> tuple[Finding, Graph]:
    """The finding on a job's dumps. `unlisted` are the groups whose members they do not name."""
    case = Case(snapshots, None)
    found, graph = diagnose_case(case).finding, case.graph
    missing = numbers(snapshot for snapshot in snapshots if snapshot.presence == Presence.SILENT)
    if not is_comparable:
        return Undecided(waits_in(graph.wait_sets), missing, may_have_more=True), graph
    if isinstance(found, (Stuck, Frozen)):
        if case.mismatches and len(missing) == 1 and missing == found.culprits:
            # One more dump could not undo the others' mismatch, or turn their majority round.
            found = mismatched(case, case.mismatches[0])
        elif _is_clear(found.ranks, found.waits, graph):
            return NeverCame(found.ranks, found.waits), graph
        else:
            return Undecided(found.waits, missing, False, found.culprits), graph
    if isinstance(found, Mismatched):
        return _with_steps(found), graph
    if isinstance(found, Divergence):
        return found, graph
    waits = waits_in(graph.wait_sets) if found else {}
    may_have_more = any(w.group in unlisted for w in waits.values()) if waits else bool(unlisted)
    if isinstance(found, TransportStall) and not may_have_more:
        return AllCame(found.waits), graph
    return Undecided(waits, missing, may_have_more), graph


def _is_clear(late: Sequence[Snapshot], waits: Mapping[int, Wait], graph: Graph) -> bool:
    """Whether the dumps leave no doubt that the `late` ranks are at fault."""
    if late[0].activity == UNREAD_DUMP:
        return False  # a rank that began a dump has most likely waited too
    if late[0].presence == Presence.SILENT:
        # It may have been waiting in turn, for any rank that is not known to wait.
        return all(graph.wait_of(rank) for rank in graph.ranks if rank != late[0].rank)
    # A batch of sends and receives ends as a whole, so one of its peers may have done its part.
    awaited = ({wait.peer for wait in graph.ranks[rank].waits} for rank in waits)
    return all(len(peers.intersection(numbers(late))) < 2 for peers in awaited)


def _with_steps(found: Mismatched) -> Finding:
    """Add the mistake `FewerSteps` where only one side's disputed call belongs to a DDP step."""
    mismatch, mistake = found.mismatch, found.why.mistake
    by_line = mistake.by_line if isinstance(mistake, Parted) else ()
    is_loop = len(by_line) == 1 and isinstance(by_line[0][1], UnevenLoop)
    sides: dict[bool, list[int]] = {True: [], False: []}
    for rank in sorted(rank for side in found.sides for rank in side):
        for call in found.states[rank].nearby_calls:
            if (call.group, call.position) == (mismatch.group, mismatch.place):
                sides[call.via == IN_STEP].append(rank)
    if not all(sides.values()) or not (is_loop or mistake is None):
        return found
    fewer = FewerSteps(sides[True], sides[False], is_loop)
    return replace(found, why=found.why._replace(mistake=fewer))


def _call(waits: Mapping[int, Wait]) -> str:
    calls = {f"{w.op} #{w.number}" if w.number else w.op for w in waits.values()}
    return calls.pop() if len(calls) == 1 else "the calls below"
