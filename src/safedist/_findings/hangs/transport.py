"""Calls that every member has entered, and that do not complete."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

from ..._base.ranks import name_ranks
from ..._core.snapshot import DDP_CONSTRUCTOR, POINT_TO_POINT, Snapshot, Wait
from ..._core.waits.absence import is_later
from ..._core.waits.graph import Graph, WaitSet
from .. import kinds
from ..case import Case, waits_in
from ..finding import CHECK_TRANSPORT, Finding, Words, have_waited, longest_wait, numbers
from .hang import Hang

_AT_DIFFERENT_LINES = (
    "The ranks are at different lines: check first that those call the same function. "
)


@dataclass(frozen=True)
class TransportStall(Finding):
    """Every member has entered the same call, and it does not complete."""

    kind = kinds.TRANSPORT_STALL
    waits: Mapping[int, Wait]

    @classmethod
    def find(cls, hang: Hang) -> Finding | None:
        if hang.case.lost_store:
            return None
        for wait_set in hang.graph.reachable(hang.wait_sets):
            if waits := _entered_by_all(hang.graph, wait_set):
                return cls(waits)
        return None

    def words(self) -> Words:
        waits = self.waits
        op = next(iter(waits.values())).op
        summary = f"every member entered {op} and it does not complete: {have_waited(waits, ())}"
        lines = {(frame.function, frame.line) for w in waits.values() for frame in w.frames[:1]}
        advice = _AT_DIFFERENT_LINES if len(lines) > 1 else ""
        if not any(wait.runs_on_device and wait.has_begun is None for wait in waits.values()):
            return Words(summary, f"{advice}{CHECK_TRANSPORT}")
        advice += (
            "The timeout runs from a call's issue, so if the script runs far ahead of its GPU, "
            "raise it or synchronise once a step. Otherwise the transport has failed, or one GPU "
            "hangs in a kernel that comes before the call. "
        )
        if any(wait.may_be_stale for wait in waits.values()):
            advice += (
                "With TORCH_NCCL_ENABLE_TIMING=1 torch can tell, and the report names that GPU. "
            )
        else:
            advice += "With CUDA_LAUNCH_BLOCKING=1 the report names a rank whose kernel hangs. "
        return Words(summary, f"{advice}{CHECK_TRANSPORT}")


@dataclass(frozen=True)
class TransportNeverWorked(TransportStall):
    """Every member has entered the job's first collective, and it does not complete."""

    def words(self) -> Words:
        return Words(never_worked(self.waits), CHECK_TRANSPORT)


@dataclass(frozen=True)
class ConstructorFailed(Finding):
    """The models match, and DDP's constructor could not communicate on `ranks`."""

    kind = kinds.TRANSPORT_STALL
    ranks: Sequence[Snapshot]

    def words(self) -> Words:
        summary = (
            "the models match, yet DDP's constructor could not communicate on "
            f"{name_ranks(numbers(self.ranks))}: the transport is at fault"
        )
        return Words(summary, CHECK_TRANSPORT)


def find_failed_start(hang: Hang) -> Finding | None:
    """The job never got past DDP's constructor, or its first collective."""
    case = hang.case
    if case.lost_store:
        return None
    if _in_constructor(hang.wait_sets):
        return ConstructorFailed([case.ranks[rank] for rank in hang.waits])
    if case.has_never_worked(hang.wait_sets):
        return TransportNeverWorked(hang.waits)
    return None


def find_error_at_start(case: Case) -> Finding | None:
    """The backend has failed in DDP's constructor, or in the job's first collective."""
    if case.silent or case.lost_store:
        return None
    broken = case.wait_sets_of(case.victims)
    if _in_constructor(broken):
        return ConstructorFailed(case.victims)
    if case.has_never_worked(broken):
        return TransportNeverWorked(waits_in(broken))
    return None


def never_worked(waits: Mapping[int, Wait]) -> str:
    op = next(iter(waits.values())).op
    what = "init, where the backend connects," if op == "init" else f"{op}, the first collective,"
    return (
        f"the transport has never worked: every rank entered {what} and it has not completed in "
        f"{longest_wait(waits)}"
    )


def _entered_by_all(graph: Graph, wait_set: WaitSet) -> dict[int, Wait]:
    """The members' waits, if every one of them has issued the call alike."""
    longest = wait_set.longest
    if wait_set.awaited or longest.meeting:
        return {}
    waits = {r: w for r in sorted(wait_set.members) if (w := graph.wait_of(r))}
    # DDP's own collectives leave no record to compare, only the places of the waits.
    in_ddp = {w.op for w in waits.values() if w.blocks_script and not w.number}
    is_alike = len(in_ddp - set(POINT_TO_POINT)) <= 1
    is_elsewhere = any(_is_another_call(w, longest) for w in waits.values())
    return waits if len(waits) == len(wait_set.members) and is_alike and not is_elsewhere else {}


def _is_another_call(wait: Wait, than: Wait) -> bool:
    """Whether a member is held up by a call of another group, kind or place."""
    is_alike = (wait.op in POINT_TO_POINT) == (than.op in POINT_TO_POINT)
    if not is_alike or wait.group != than.group:
        return wait.is_unfinished or wait.is_known_unfinished
    return wait.is_unfinished and (is_later(wait, than) or is_later(than, wait))


def _in_constructor(wait_sets: Sequence[WaitSet]) -> bool:
    """Whether every member is in DDP's constructor, after a model check that passed."""
    return bool(wait_sets) and all(
        not s.absent and all(w.op == DDP_CONSTRUCTOR and w.detail for w in s.waits.values())
        for s in wait_sets
    )
