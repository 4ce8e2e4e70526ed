"""The mistakes that show in the ranks' states, and the advice on each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ..._base.ranks import name_ranks
from ..._core.snapshot import (
    END_OF_MAIN_FIRST,
    EVALUATION,
    MAIN_FIRST,
    POINT_TO_POINT,
    SYNC_BATCH_NORM,
    TIMED_BARRIER,
    Snapshot,
)
from ..mistake import Mistake, first_few, ranks_as_subject

#: Where no mistake is known.
SAME_ORDER = "Every rank must make the same collectives in the same order. Compare the lines above."
EVEN_BATCHES = (
    "Give every rank the same number (DistributedSampler does), or train inside "
    "`with model.join():`."
)
_ON_DIFFERENCE = {
    "size": "The tensors must have the same size on every rank. Pad them to a common size, or use "
    "all_gather_object; if they come from a dict or a set, give it the same keys in the same "
    "order everywhere.",
    "dtype": "Convert the tensor to the same dtype on every rank. torch.tensor(0) and "
    "torch.tensor(0.0) differ.",
    "root": "Pass the same src= or dst= on every rank: the root's rank, not the caller's.",
}


@dataclass(frozen=True)
class UnusedParameters(Mistake):
    """Some parameters got no gradient on `rank`."""

    rank: int
    names: Sequence[str]

    def advice(self) -> str:
        return (
            f"Parameters were unused on rank {self.rank}, so DDP never finished reducing "
            f"its gradients: {first_few(self.names)}. Pass find_unused_parameters=True, or make "
            "every parameter count in the loss on every rank."
        )


@dataclass(frozen=True)
class StalledLoader(Mistake):
    """A DataLoader of `rank` gives no batch."""

    rank: int
    workers: Sequence[str]
    is_line_known: bool

    def advice(self) -> str:
        workers = first_few(self.workers)
        advice = f"Rank {self.rank}'s DataLoader delivers nothing. Its workers: {workers}."
        return (
            advice if self.is_line_known else f"{advice} Try num_workers=0 to see where it stops."
        )


@dataclass(frozen=True)
class ValidationThroughWrapper(Mistake):
    """Only `ranks` validate through DDP's forward."""

    ranks: list[int]

    def advice(self) -> str:
        return (
            f"{ranks_as_subject(self.ranks, 'runs', 'run')} validation through the DDP wrapper, "
            "whose forward is a collective, and the others do not. Call model.module(...) there, "
            "or validate on every rank."
        )


@dataclass(frozen=True)
class SkippedBackward(Mistake):
    """`ranks` have left out a backward pass."""

    ranks: list[int]

    def advice(self) -> str:
        return (
            f"{ranks_as_subject(self.ranks)} skipped a backward pass that the others ran. Skip on "
            "all ranks with `if safedist.on_any_rank(skip): continue`, or call backward on a "
            "loss times zero."
        )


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


@dataclass(frozen=True)
class LoneBatchNorm(Mistake):
    """`ranks` are in a SyncBatchNorm."""

    ranks: list[int]

    def advice(self) -> str:
        return (
            f"{ranks_as_subject(self.ranks, 'is', 'are')} in a SyncBatchNorm, which every rank "
            "must run in the same order. Use plain BatchNorm in branches that only some ranks "
            "take."
        )


@dataclass(frozen=True)
class CallsDiffer(Mistake):
    """The ranks make one call of the script's own, and differ in this `part` of its signature."""

    part: str

    def advice(self) -> str:
        return _ON_DIFFERENCE[self.part]


@dataclass(frozen=True)
class OtherTensors(Mistake):
    """The ranks make one call of the script's own, and both its size and its dtype differ."""

    def advice(self) -> str:
        return (
            "The ranks pass different tensors at this line: both the size and the dtype differ. "
            "If it runs for each item of a dict or a set, take them in the same order on every "
            "rank."
        )


@dataclass(frozen=True)
class NativeCallsDiffer(Mistake):
    """The arguments differ, in a call for which torch or a library chose them."""

    def advice(self) -> str:
        return (
            "torch or a library issues this collective for the line shown, and works out its "
            "size. So that line gets different tensors or models on the ranks, or runs other "
            "parts of a model."
        )


@dataclass(frozen=True)
class UnevenNewGroup(Mistake):
    """The ranks do not call new_group alike."""

    def advice(self) -> str:
        return (
            "Every rank must call new_group for every group, with the same ranks and in the same "
            "order, also for the groups that it is not in."
        )


@dataclass(frozen=True)
class UnevenMainFirst(Mistake):
    """Only some ranks enter main_first, or its block has a collective."""

    def advice(self) -> str:
        return (
            "Every rank must enter main_first equally often, and its block must issue no "
            "collective: the first rank runs it alone."
        )


@dataclass(frozen=True)
class MixedBarriers(Mistake):
    """Only some ranks give their barrier a timeout."""

    def advice(self) -> str:
        return (
            "A barrier with timeout= does not match a barrier without it. Pass a timeout on "
            "every rank."
        )


@dataclass(frozen=True)
class CrossedTransfers(Mistake):
    """Sends and receives wait for each other."""

    def advice(self) -> str:
        return (
            "Each rank waits in a send or recv, so none reaches the call that would answer "
            "another's. Let one side go first, or use isend and irecv, and check that the tags "
            "agree."
        )


def mistake_in_cycle(ops: set[str]) -> Mistake | None:
    """`ops` are the calls in which the ranks of a deadlock wait."""
    if "new_group" in ops:
        return UnevenNewGroup()
    if ops & {MAIN_FIRST, END_OF_MAIN_FIRST}:
        return UnevenMainFirst()
    if ops == {TIMED_BARRIER, "barrier"}:
        return MixedBarriers()
    if ops <= set(POINT_TO_POINT):
        return CrossedTransfers()
    return None


def find_mistake(ranks: Sequence[Snapshot], group: str) -> Mistake | None:
    """Why `ranks`, which are members of `group`, have parted in their training loops."""
    ranks = [snapshot for snapshot in ranks if group in snapshot.positions]
    return (
        unused_parameters(ranks)
        or _through_wrapper(ranks, group)
        or _skipped_backward(ranks, group)
        or _batch_norm(ranks)
    )


def unused_parameters(ranks: Sequence[Snapshot]) -> UnusedParameters | None:
    for snapshot in ranks:
        if names := snapshot.clues.get("unused_parameters"):
            return UnusedParameters(snapshot.rank, names)
    return None


def stalled_loader(snapshot: Snapshot) -> StalledLoader | None:
    workers, line = snapshot.clues.get("loader_workers"), snapshot.clues.get("loader_line")
    return StalledLoader(snapshot.rank, workers, bool(line)) if workers else None


def _through_wrapper(ranks: Sequence[Snapshot], group: str) -> Mistake | None:
    evaluating = [s.rank for s in ranks if _latest_via(s, group) == EVALUATION]
    if not evaluating or len(evaluating) == sum(bool(s.calls) for s in ranks):
        return None
    return ValidationThroughWrapper(evaluating)


def _skipped_backward(ranks: Sequence[Snapshot], group: str) -> Mistake | None:
    fewest = min((s.positions[group].skipped for s in ranks), default=0)
    skipping = [s.rank for s in ranks if s.positions[group].skipped > fewest]
    # Where every rank seems to skip, a comm hook or a second forward hides the reductions.
    if fewest or not skipping:
        return None
    return SkippedBackward(skipping)


def _batch_norm(ranks: Sequence[Snapshot]) -> Mistake | None:
    inside = [s.rank for s in ranks if s.calls and s.calls[-1].via == SYNC_BATCH_NORM]
    return LoneBatchNorm(inside) if inside else None


def _latest_via(snapshot: Snapshot, group: str) -> str:
    return next((call.via for call in reversed(snapshot.calls) if call.group == group), "")
