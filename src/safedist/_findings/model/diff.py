"""Aligning two manifests, and the report on models that differ."""

from __future__ import annotations

import re
from bisect import bisect_left
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Hashable, Mapping, Sequence, Tuple

from ..._base.ranks import minority, name_ranks
from ..._base.text import table
from .. import kinds
from ..report import Report
from .manifest import Entry, Manifest

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
# difflib is quadratic on repeated items, and layers without their numbers repeat a lot.
_MOST_PAIRS = 250_000

_Pairs = Sequence[Tuple[int, int]]

_ROWS_SHOWN = 10
_VARIANTS_SHOWN = 3
_CAUSES = {
    "order": "The same tensors are registered in a different order, so DDP would mix up their "
    "gradients. Look for layers or buffers made from a set, a dict or a folder listing; sort it.",
    "layers": "The ranks build different layers. Look for a branch on the rank, or for a config or "
    "a checkpoint that differs between nodes.",
    "shape": "A size differs. It is probably computed from each rank's own data, such as the "
    "number of classes or a vocabulary; compute it once and share it.",
    "dtype": "The precision differs. Look for .half() or .to(dtype) on some ranks only, or for "
    "a choice that depends on the GPU.",
    "frozen": "requires_grad differs. Freeze the same parameters on every rank before wrap_ddp.",
    "stride": "The memory layout differs. Apply channels_last, or the transpose, on every rank.",
    "names": "Only names differ. Wrap and name the modules alike on every rank; if the tensors do "
    'correspond, pass verify="warn".',
    "arguments": "DDP's arguments differ, so the ranks would issue different collectives. Pass the "
    "same on every rank.",
}

_Row = Tuple[str, str, str]


@dataclass(frozen=True)
class Change:
    """One row of a diff. Either side is None where the tensor is on the other only."""

    #: "added", "missing", "changed", "renamed", "moved" or "renumbered".
    kind: str
    reference: Entry | None
    variant: Entry | None
    #: For "moved": the name of the tensor before it on each side, or "" if it is the first.
    follows: tuple[str, str] | None = None


def diff(reference: Sequence[Entry], variant: Sequence[Entry]) -> list[Change]:
    """The changes that turn `reference` into `variant`; none exactly if they are equal."""
    by_name = _changes(reference, variant, _match_names(reference, variant))
    if len(reference) == len(variant):
        return by_name
    # A layer inserted into a Sequential renumbers all that follow, which is not their fault.
    shifted = _changes(reference, variant, _match_ignoring_numbers(reference, variant))
    return shifted if _weight(shifted) < _weight(by_name) else by_name


def _weight(changes: Sequence[Change]) -> int:
    return sum(change.kind != "renumbered" for change in changes)


def _match_names(reference: Sequence[Entry], variant: Sequence[Entry]) -> _Pairs:
    return _match([entry.name for entry in reference], [entry.name for entry in variant])


def _match_ignoring_numbers(reference: Sequence[Entry], variant: Sequence[Entry]) -> _Pairs:
    left, right = [_unnumbered(e) for e in reference], [_unnumbered(e) for e in variant]
    shorter, head, tail = min(len(left), len(right)), 0, 0
    while head < shorter and reference[head] == variant[head]:
        head += 1
    while tail < shorter - head and left[-1 - tail] == right[-1 - tail]:
        tail += 1
    middle_left, middle_right = left[head : len(left) - tail], right[head : len(right) - tail]
    small = len(middle_left) * len(middle_right) <= _MOST_PAIRS
    middle = _match(middle_left, middle_right) if small else []
    return [
        *((i, i) for i in range(head)),
        *((head + i, head + j) for i, j in middle),
        *((len(left) - k, len(right) - k) for k in range(tail, 0, -1)),
    ]


def _unnumbered(entry: Entry) -> Entry:
    return entry._replace(name=_INDEX.sub("#", entry.name))


def _match(left: Sequence[Hashable], right: Sequence[Hashable]) -> _Pairs:
    if len(set(left)) == len(left) and len(set(right)) == len(right):
        return _match_unique(left, right)
    blocks = SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks()
    return [(i + k, j + k) for i, j, size in blocks for k in range(size)]


def _match_unique(left: Sequence[Hashable], right: Sequence[Hashable]) -> _Pairs:
    """The longest run of shared items in the same order, in n log n even for a shuffle."""
    places = {item: j for j, item in enumerate(right)}
    shared = [(i, places[item]) for i, item in enumerate(left) if item in places]
    ends: list[int] = []
    last: list[int] = []
    before: list[int] = []
    for n, (_, j) in enumerate(shared):
        length = bisect_left(ends, j)
        ends[length : length + 1], last[length : length + 1] = [j], [n]
        before.append(last[length - 1] if length else -1)
    pairs, n = [], last[-1] if last else -1
    while n >= 0:
        pairs.append(shared[n])
        n = before[n]
    return pairs[::-1]


def _changes(reference: Sequence[Entry], variant: Sequence[Entry], pairs: _Pairs) -> list[Change]:
    matched_left, matched_right = {i for i, _ in pairs}, {j for _, j in pairs}
    loose = {e.name: j for j, e in enumerate(variant) if j not in matched_right}
    moved = {
        i: loose.pop(entry.name)
        for i, entry in enumerate(reference)
        if i not in matched_left and entry.name in loose
    }
    arrivals = set(moved.values())
    changes: list[Change] = []
    i = j = 0
    for next_i, next_j in [*pairs, (len(reference), len(variant))]:
        changes += [_move(reference, k, variant, moved[k]) for k in range(i, next_i) if k in moved]
        gone = [reference[k] for k in range(i, next_i) if k not in moved]
        changes += _gap(gone, [variant[k] for k in range(j, next_j) if k not in arrivals])
        if next_i < len(reference) and reference[next_i] != variant[next_j]:
            same_name = reference[next_i].name == variant[next_j].name
            changes.append(
                Change("changed" if same_name else "renumbered", reference[next_i], variant[next_j])
            )
        i, j = next_i + 1, next_j + 1
    return changes


def _move(reference: Sequence[Entry], i: int, variant: Sequence[Entry], j: int) -> Change:
    follows = reference[i - 1].name if i else "", variant[j - 1].name if j else ""
    return Change("moved", reference[i], variant[j], follows)


def _gap(gone: Sequence[Entry], new: Sequence[Entry]) -> list[Change]:
    if [entry[1:] for entry in gone] == [entry[1:] for entry in new]:
        return [Change("renamed", old, entry) for old, entry in zip(gone, new)]
    return [*(Change("missing", e, None) for e in gone), *(Change("added", None, e) for e in new)]


def mismatch_report(variants: Sequence[tuple[Sequence[int], Manifest]], line: str = "") -> Report:
    """`variants` holds each distinct model with the ranks that have it; `line` is the call's."""
    ordered = sorted(variants, key=lambda variant: (-len(variant[0]), min(variant[0])))
    (majority, reference), others = ordered[0], ordered[1:]
    culprits = minority([ranks for ranks, _ in ordered])
    shown: list[str] = []
    details: list[str] = []
    causes: list[str] = []
    for number, (ranks, manifest) in enumerate(others):
        changes = diff(reference.entries, manifest.entries)
        arguments = _argument_rows(reference.arguments, manifest.arguments)
        causes += [_cause(change) for change in changes]
        if arguments:
            causes.append("arguments")
        header = ("", name_ranks(majority), name_ranks(ranks))
        rows = arguments + _rows(changes)
        details += [*table([header, *rows]), ""]
        if number < _VARIANTS_SHOWN:
            shown += table([header, *rows[:_ROWS_SHOWN]])
            if len(rows) > _ROWS_SHOWN:
                shown.append(f"... and {len(rows) - _ROWS_SHOWN} more differences")
            shown.append("")
    if len(others) > _VARIANTS_SHOWN:
        shown += [f"... and {len(others) - _VARIANTS_SHOWN} more variants", ""]
    was_cut = shown != details
    if len(culprits) < sum(len(ranks) for ranks, _ in ordered):
        summary = (
            f"the model on {name_ranks(culprits)} differs from the one on {name_ranks(majority)}"
        )
    else:
        summary = f"{name_ranks(culprits)} hold {len(ordered)} different models, with no majority"
    # Other arguments can hide the buffers, so they explain tensors that seem to be missing.
    cause = next(name for name in ("arguments", *_CAUSES) if name in causes)
    evidence = [line, "", *shown[:-1]] if line else shown[:-1]
    return Report(
        kinds.MODEL_MISMATCH,
        culprits,
        summary,
        _CAUSES[cause],
        evidence,
        details if was_cut else [],
    )


def _cause(change: Change) -> str:
    left, right = change.reference, change.variant
    if left is None or right is None or change.kind == "renumbered":
        return "layers"
    if change.kind != "changed":
        return "order" if change.kind == "moved" else "names"
    if left.shape != right.shape:
        return "shape"
    if left.dtype != right.dtype:
        return "dtype"
    return "frozen" if left.role != right.role else "stride"


def _argument_rows(reference: Mapping[str, str], variant: Mapping[str, str]) -> list[_Row]:
    shared = sorted(reference.keys() & variant.keys())
    return [(f"{n}=", reference[n], variant[n]) for n in shared if reference[n] != variant[n]]


def _rows(changes: Sequence[Change]) -> list[_Row]:
    rows = [_row(change) for change in changes if change.kind != "renumbered"]
    shifted = [c for c in changes if c.kind == "renumbered" and c.reference and c.variant]
    if shifted:
        names = [entry.name for entry in (shifted[0].reference, shifted[0].variant) if entry]
        rows.append((f"({len(shifted)} only renumbered)", f"{names[0]}, ...", f"{names[1]}, ..."))
    return rows


def _row(change: Change) -> _Row:
    left, right = change.reference, change.variant
    if left is None or right is None:
        entry = left or right
        assert entry is not None
        return f"{'-' if left else '+'} {entry.name}", _describe(left, None), _describe(right, None)
    if change.kind == "renamed":
        return "(renamed)", left.name, right.name
    cells = [_describe(left, right), _describe(right, left)]
    if change.follows:
        places = [f"after {name}" if name else "first" for name in change.follows]
        cells = [f"{cell} {place}" for cell, place in zip(cells, places)]
    return left.name, cells[0], cells[1]


def _describe(entry: Entry | None, other: Entry | None) -> str:
    if entry is None:
        return "absent"
    text = f"{entry.dtype}{list(entry.shape)}"
    if other is not None and entry.role != other.role:
        roles = {"parameter": "requires_grad=True", "frozen": "requires_grad=False"}
        return f"{text} {roles.get(entry.role, entry.role)}"
    if other is not None and entry.stride != other.stride:
        text += f" stride {list(entry.stride)}" if entry.stride else " stride contiguous"
    return f"{text} buffer" if entry.role == "buffer" else text
