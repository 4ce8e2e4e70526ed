"""The mistakes that show in the ranks' states, and the advice on each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ..._base.ranks import name_ranks
from ..._core.evidence.trail import Trail
from ..._core.snapshot import BACKWARD, DDP_FORWARD, DDP_STEP, EVALUATION, SYNC_BATCH_NORM, Snapshot
from ..finding import Mistake, PlainMistake, first_few, numbers, ranks_as_subject
from ..training.resumed import resumed_alone

#: The advice where no mistake is known.
SAME_ORDER = "Every rank must make the same collectives in the same order. Compare the lines above."
EVEN_BATCHES = (
    "Give every rank the same epochs, of the same length (DistributedSampler does). If the "
    "lengths are meant to differ, train inside `with model.join():`."
)
#: The ranks do not call new_group alike.
UNEVEN_NEW_GROUP = PlainMistake(
    "Every rank must call new_group for every group, with the same ranks and in the same "
    "order, also for the groups that it is not in."
)


def find_mistake(ranks: Sequence[Snapshot], group: str) -> Mistake | None:
    """Why `ranks`, which are members of `group`, have parted in their training loops."""
    ranks = [snapshot for snapshot in ranks if group in snapshot.positions]
    return (
        unused_parameters(ranks)
        or _through_wrapper(ranks, group)
        or _empty_backward(ranks, group)
        or _skipped_backward(ranks, group)
        or _batch_norm(ranks)
        or resumed_alone(ranks)
    )


@dataclass(frozen=True)
class UnusedParameters(Mistake):
    """Parameters got no gradient on `ranks`: DDP lists them, or reduced too few to have them."""

    ranks: list[int]
    names: Sequence[str]

    def advice(self) -> str:
        return (
            f"Parameters were unused on {name_ranks(self.ranks)}, so DDP never finished reducing "
            f"the gradients: {first_few(self.names)}. Pass find_unused_parameters=True, or make "
            "every parameter count in the loss on every rank."
        )


def unused_parameters(ranks: Sequence[Snapshot]) -> UnusedParameters | None:
    for snapshot in ranks:
        if names := snapshot.clues.unused_parameters:
            return UnusedParameters(
                numbers(s for s in ranks if s.clues.unused_parameters == names), names
            )
    return None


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


def stalled_loader(snapshot: Snapshot) -> StalledLoader | None:
    workers = snapshot.clues.loader_workers
    return StalledLoader(snapshot.rank, workers, snapshot.clues.loader_line) if workers else None


@dataclass(frozen=True)
class ValidationThroughWrapper(Mistake):
    """Only `ranks` evaluate through DDP, which has broadcast buffers under no_grad or eval()."""

    ranks: list[int]

    def advice(self) -> str:
        return (
            f"{ranks_as_subject(self.ranks, 'runs', 'run')} validation or another pass without "
            "training through the DDP wrapper, whose forward is a collective, and the others do "
            "not. Use model.module there, or run it on every rank."
        )


def _through_wrapper(ranks: Sequence[Snapshot], group: str) -> Mistake | None:
    evaluating = [s for s in ranks if _latest_via(s, group) == EVALUATION and not _trains(s)]
    alone = numbers(evaluating)
    others = [s for s in ranks if s.calls and s.rank not in alone]
    # Ranks that have lately validated too have only left the loop sooner.
    have_validated = any(call.via == EVALUATION for s in others for call in s.calls)
    return ValidationThroughWrapper(alone) if alone and others and not have_validated else None


def _trains(snapshot: Snapshot) -> bool:
    """Whether backward has followed the latest forward pass, as when a script stays in eval()."""
    marks = snapshot.trail.marks if snapshot.trail else ()
    passes = [mark.op for mark in marks if mark.op in (DDP_FORWARD, DDP_STEP, BACKWARD)]
    return passes[-1:] == [BACKWARD]


def _latest_via(snapshot: Snapshot, group: str) -> str:
    return next((call.via for call in reversed(snapshot.calls) if call.group == group), "")


@dataclass(frozen=True)
class SkippedBackward(Mistake):
    """`ranks` have left out a backward pass: their DDP ran forward, and reduced no gradients."""

    ranks: list[int]
    #: The first step in which they did. 0 if it is not known.
    step: int = 0

    def advice(self) -> str:
        when = f", in step {self.step}" if self.step else ""
        return (
            f"{ranks_as_subject(self.ranks)} skipped a backward pass that the others ran{when}. "
            "Skip or stop on all ranks alike: test safedist.on_any_rank(skip) in place of skip "
            "alone."
        )


def _skipped_backward(ranks: Sequence[Snapshot], group: str) -> Mistake | None:
    fewest = min((s.positions[group].skipped for s in ranks), default=0)
    skipping = [s.rank for s in ranks if s.positions[group].skipped > fewest]
    # Where every rank seems to skip, a comm hook or a second forward hides the reductions.
    if fewest or not skipping:
        return None
    steps = (s.positions[group].first_skipped for s in ranks if s.rank in skipping)
    return SkippedBackward(skipping, min(steps))


@dataclass(frozen=True)
class EmptyBackward(Mistake):
    """`ranks` have run a backward pass in which DDP reduced nothing, where the others' did."""

    ranks: list[int]
    step: int

    def advice(self) -> str:
        return (
            f"The backward pass of {name_ranks(self.ranks)} in step {self.step} gave DDP no "
            "gradients to reduce, as when the loss is a constant or is detached. Make the loss "
            "depend on every parameter: add sum((0 * p).sum() for p in model.parameters())."
        )


def _empty_backward(ranks: Sequence[Snapshot], group: str) -> Mistake | None:
    # A rank with no trail may have had the same pass, as every rank of a GAN does.
    empty = {s.rank: _empty_passes(s.trail, group) for s in ranks if s.trail}
    on_all = set.intersection(*map(set, empty.values())) if empty else set()
    own = {rank: min(passes.keys() - on_all, default=0) for rank, passes in empty.items()}
    first = min(filter(None, own.values()), default=0)
    found = [rank for rank, position in own.items() if first and position == first]
    full = (
        mark.op == BACKWARD and (mark.group, mark.position) == (group, first)
        for s in ranks
        if s.trail and s.rank not in found
        for mark in s.trail.marks
    )
    return EmptyBackward(found, empty[found[0]][first]) if found and any(full) else None


def _empty_passes(trail: Trail, group: str) -> dict[int, int]:
    """The step of each backward pass after whose end the next call took its position, by that."""
    marks = [m for m in trail.marks if m.group == group and m.position]
    found, step = {}, 0
    for mark, following in zip(marks, marks[1:]):
        step = mark.number if mark.op == DDP_STEP else step
        # A second pass may bring the gradients that the first has not.
        is_last = following.op != BACKWARD and following.position == mark.position
        if mark.op == BACKWARD and is_last and step and not trail.is_within(following, mark):
            found[mark.position] = step
    return found


@dataclass(frozen=True)
class LoneBatchNorm(Mistake):
    """`ranks` are in a SyncBatchNorm."""

    ranks: list[int]

    def advice(self) -> str:
        return (
            f"{ranks_as_subject(self.ranks, 'is', 'are')} in a SyncBatchNorm, which every rank "
            "must run in the same order, and in train() mode. Use plain BatchNorm in branches "
            "that only some ranks take."
        )


def _batch_norm(ranks: Sequence[Snapshot]) -> Mistake | None:
    inside = [s.rank for s in ranks if s.calls and s.calls[-1].via == SYNC_BATCH_NORM]
    return LoneBatchNorm(inside) if inside else None
