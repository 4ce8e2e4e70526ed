"""The evidence on one job, and the questions that several rules ask of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Collection, Iterable, Sequence, TypeVar

from .._base.timing import SETTLED
from .._core.proof import Claim, claim, prove
from .._core.snapshot import DDP_CONSTRUCTOR, Evidence, Phase, Presence, Snapshot, Wait
from .._core.waits.deadlock import certain_deadlock, is_tied
from .._core.waits.graph import Graph, WaitSet
from .._core.waits.mismatch import find_mismatches
from .._core.waits.states import states_of
from .finding import Finding
from .idle.stalls import expired_stall

_Evidence = TypeVar("_Evidence")


@dataclass(frozen=True)
class LostStore:
    """Given when the store cannot be used, so that only one node's ranks were seen."""

    #: The ranks that end with the store's host. Empty if the store hangs, or has no host.
    hosts: Collection[int] = ()


class Case:
    """What is worked out once from the snapshots, for all rules to read."""

    def __init__(
        self,
        snapshots: Sequence[Snapshot],
        lost_store: LostStore | None,
        earlier: Claim | None = None,
    ) -> None:
        """`earlier` is what the last look has claimed. It is None for states that are final."""
        self.ranks = {snapshot.rank: snapshot for snapshot in snapshots}
        self.graph = graph = Graph(self.ranks)
        self.lost_store = lost_store
        #: The ranks on which the backend raised or aborted, and the kinds of their errors.
        self.victims = [
            s for s in snapshots if (s.error and s.error.echo) or s.rank in graph.aborted_victims
        ]
        self.echoes = {s.error.echo for s in self.victims if s.error}
        victims = {s.rank for s in self.victims}
        #: The ranks that are no victims, so that their end may be a cause.
        self.others = [s for s in self.ranks.values() if s.rank not in victims]
        self.terminated = [s for s in snapshots if s.phase == Phase.TERMINATED]
        self.silent = [
            s for s in self.ranks.values() if s.presence == Presence.SILENT and not s.gone
        ]
        self.overdue = [wait_set for wait_set in graph.wait_sets if _is_overdue(wait_set)]
        #: Idleness that has outlasted the stall timeout.
        self.stall = expired_stall(graph)
        self.mismatches = list(find_mismatches(graph))
        deadlock = certain_deadlock(graph)
        self.has_tied_deadlock = deadlock is not None and is_tied(deadlock, graph)
        self.deadlock = None if self.has_tied_deadlock else deadlock
        self.states = states_of(graph, self._disputed_groups())
        self.claim = claim(self.states)
        self.proof = prove(self.states, self.claim if earlier is None else earlier)

    @property
    def needs_proof(self) -> bool:
        """Whether nothing has happened yet, so that only the waits could show a fault."""
        has_failed = any(snapshot.has_failed for snapshot in self.ranks.values())
        return not (has_failed or self.victims or self.terminated or self.overdue or self.stall)

    def _disputed_groups(self) -> set[tuple[int, str]]:
        """The ranks that a proven mismatch holds up, each with its group."""
        proven = (mismatch for mismatch in self.mismatches if mismatch.proven)
        return {(rank, mismatch.group) for mismatch in proven for rank in mismatch.waits}

    def wait_sets_of(self, snapshots: Iterable[Snapshot]) -> list[WaitSet]:
        return self.graph.wait_sets_of({snapshot.rank for snapshot in snapshots})

    def waiters_on(self, snapshots: Iterable[Snapshot]) -> list[int]:
        """The ranks that wait, or waited, on a group that has one of `snapshots` in it."""
        ranks = {snapshot.rank for snapshot in snapshots}
        waiting = {s.rank for s in self.victims}
        for wait_set in self.graph.wait_sets:
            if not ranks.isdisjoint(wait_set.members):
                missed = not ranks.isdisjoint(wait_set.absent)
                waiting.update(
                    r for r, w in wait_set.waits.items() if missed or w.evidence != Evidence.ISSUED
                )
        return sorted(waiting - ranks)

    def has_never_worked(self, wait_sets: Sequence[WaitSet]) -> bool:
        """Whether every member is in the job's first collective, or in connecting for it."""
        if self.lost_store or len(wait_sets) != 1 or wait_sets[0].awaited:
            return False
        waits = {rank: self.graph.wait_of(rank) for rank in wait_sets[0].members}
        alike = len({(wait.op, wait.signature) for wait in waits.values() if wait}) == 1
        return alike and all(w and _is_first(self.ranks[r], w) for r, w in waits.items())


def first_finding(
    rules: Iterable[Callable[[_Evidence], Finding | None]], evidence: _Evidence
) -> Finding | None:
    """Try the rules in their order, until one finds something."""
    return next(filter(None, (rule(evidence) for rule in rules)), None)


def waits_in(wait_sets: Iterable[WaitSet]) -> dict[int, Wait]:
    return {rank: wait for wait_set in wait_sets for rank, wait in wait_set.waits.items()}


def _is_overdue(wait_set: WaitSet) -> bool:
    waits = wait_set.waits.values()
    # The timeout of a call on the host that the script does not need fails only its own thread.
    fatal = (wait for wait in waits if wait.is_awaited or wait.runs_on_device)
    if not any(wait.has_expired and wait.evidence != Evidence.BROKEN for wait in fatal):
        return False
    # A member that came at the last moment deserves the time that the transfer takes.
    return bool(wait_set.absent) or min(wait.seconds for wait in waits) >= SETTLED


def _is_first(snapshot: Snapshot, wait: Wait) -> bool:
    """Whether the rank waits in the first collective that it has issued on any group."""
    groups = snapshot.positions.values()
    if wait.meeting and wait.op not in ("init", DDP_CONSTRUCTOR):
        return False  # it waits on the store
    issued = sum(max(at.collectives.least, at.calls + at.steps) for at in groups)
    # Where the host runs ahead, only the backend's record can say that nothing has completed.
    is_only_group = issued <= snapshot.positions[wait.group].collectives.least
    has_run_ahead = wait.is_unfinished and wait.span.least == 1 and is_only_group
    return wait.evidence != Evidence.ISSUED and (issued <= 1 or has_run_ahead)
