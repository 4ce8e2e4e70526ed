"""The reports on models that differ between ranks: in tensors, in DDP's arguments or in values."""

from __future__ import annotations

from typing import Mapping, Sequence, Tuple

from ..._base.ranks import minority, name_ranks
from ..._base.text import table
from ..._core.evidence.model import TIED, Entry
from .. import kinds
from ..report import Report
from .manifest import Change, Manifest, diff

#: The most sets of ranks whose weights a report compares.
MOST_VARIANTS = 8
_ROWS_SHOWN = 10
_VARIANTS_SHOWN = 3
#: For each kind of difference. Where models differ in several ways, the first kind counts.
_ADVICE = {
    "tie": "A weight is tied to another on some ranks only. to_empty() and assign=True untie it, "
    "so tie it again after each such call, also in FSDP's param_init_fn.",
    "order": "The same tensors are registered in a different order, so their gradients would be "
    "mixed up. Look for layers or buffers made from a set, a dict or a folder listing; sort it.",
    "layers": "The ranks build different layers. Look for a branch on the rank, or for a config or "
    "a checkpoint that differs between nodes.",
    "shape": "A size differs. It is probably computed from each rank's own data, such as the "
    "number of classes or a vocabulary; compute it once and share it.",
    "dtype": "The precision differs. Look for .half() or .to(dtype) on some ranks only, or for "
    "a choice that depends on the GPU.",
    "frozen": "requires_grad differs. Freeze the same parameters on every rank, before wrapping.",
    "stride": "The memory layout differs. Apply channels_last, or the transpose, on every rank.",
    "names": "Only names differ. Wrap and name the modules alike on every rank; if the tensors do "
    'correspond, pass verify="warn".',
    "arguments": "DDP's arguments differ, so the ranks would issue different collectives. Pass the "
    "same on every rank.",
}

#: A name, and what each of two models has for it.
_Row = Tuple[str, str, str]


def mismatch_report(variants: Sequence[tuple[Sequence[int], Manifest]], line: str = "") -> Report:
    """`variants` holds each distinct model with the ranks that have it; `line` is the call's."""
    ordered = sorted(variants, key=lambda variant: (-len(variant[0]), min(variant[0])))
    (majority, reference), others = ordered[0], ordered[1:]
    culprits = minority([ranks for ranks, _ in ordered])
    shown: list[str] = []
    details: list[str] = []
    found: list[str] = []
    for number, (ranks, manifest) in enumerate(others):
        changes = diff(reference.entries, manifest.entries)
        arguments = _argument_rows(reference.arguments, manifest.arguments)
        found += [_difference_in(change) for change in changes]
        if arguments:
            found.append("arguments")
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
    if len(culprits) < sum(len(ranks) for ranks, _ in ordered):
        summary = (
            f"the model on {name_ranks(culprits)} differs from the one on {name_ranks(majority)}"
        )
    else:
        summary = f"{name_ranks(culprits)} hold {len(ordered)} different models, with no majority"
    # Other arguments can hide the buffers, so they explain tensors that seem to be missing.
    difference = next(name for name in ("arguments", *_ADVICE) if name in found)
    evidence = [line, "", *shown[:-1]] if line else shown[:-1]
    details = [] if details == shown else details
    return Report(kinds.MODEL_MISMATCH, culprits, summary, _ADVICE[difference], evidence, details)


def unfit_report(
    name: str,
    file: str,
    saved: Sequence[Entry],
    present: Sequence[Entry],
    reason: str = "",
    remedy: str = "",
) -> Report:
    """The report on a checkpoint that the object `name` cannot load."""
    rows = _rows(diff(saved, present))
    evidence = table([("", "checkpoint", "script"), *rows[:_ROWS_SHOWN]]) if rows else [reason]
    if len(rows) > _ROWS_SHOWN:
        evidence.append(f"... and {len(rows) - _ROWS_SHOWN} more differences")
    remedy = remedy or f"Build the {name} as in the run that saved it"
    advice = f"The file is untouched. {remedy}, or give resume another path to begin at step 0."
    summary = f"the checkpoint {file} does not fit the {name}"
    return Report(kinds.MODEL_MISMATCH, [], summary, advice, evidence)


def _difference_in(change: Change) -> str:
    """The key of `_ADVICE` for this change."""
    left, right = change.reference, change.variant
    if left is None or right is None or change.kind == "renumbered":
        return "layers"
    if (left.role == TIED) != (right.role == TIED):
        return "tie"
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
    """A cell for `entry`. It shows the role or the stride only where `other` has another."""
    if entry is None:
        return "absent"
    text = f"{entry.dtype}{list(entry.shape)}"
    if other is not None and entry.role != other.role:
        roles = {"parameter": "requires_grad=True", "frozen": "requires_grad=False"}
        if other.role == TIED:
            return f"{text} not tied"
        return f"{text} {roles.get(entry.role, entry.role)}"
    if other is not None and entry.stride != other.stride:
        text += f" stride {list(entry.stride)}" if entry.stride else " stride contiguous"
    return f"{text} buffer" if entry.role == "buffer" else text


def drift_report(
    sides: Sequence[Sequence[int]],
    digests: Sequence[Mapping[str, str]],
    bypassing: Sequence[int],
    has_ddp: bool,
    line: str,
) -> Report:
    """`sides` are the sets of ranks with equal weights, largest first.

    The first few sides have `digests`, by parameter. On the `bypassing` ranks, DDP's forward has
    not run since the weights last agreed.
    """
    names = list(dict.fromkeys(name for variant in digests for name in variant))
    rows = []
    for name in names:
        by_value: dict[str | None, list[int]] = {}
        for ranks, variant in zip(sides, digests):
            by_value.setdefault(variant.get(name), []).extend(ranks)
        if len(by_value) > 1:
            absent = f", absent on {name_ranks(by_value[None])}" if None in by_value else ""
            rows.append((name, f"differs on {name_ranks(minority(by_value.values()))}{absent}"))
    evidence = [line, ""] if line else []
    evidence += table(rows[:_ROWS_SHOWN])
    if len(rows) > _ROWS_SHOWN:
        evidence.append(f"... and {len(rows) - _ROWS_SHOWN} more")
    if len(sides) > len(digests):
        rest = [rank for ranks in sides[len(digests) :] for rank in ranks]
        evidence.append(f"{name_ranks(rest, 'has', 'have')} other values again")
    culprits, count = minority(sides), f"{len(rows)} of {len(names)} parameters"
    if len(culprits) < sum(map(len, sides)):
        summary = (
            f"the weights on {name_ranks(culprits)} differ from those on {name_ranks(sides[0])}, "
            f"in {count}"
        )
    else:
        summary = f"the weights of {name_ranks(culprits)} differ from each other, in {count}"
    details = table(rows) if len(rows) > _ROWS_SHOWN else []
    advice = _advice_on_drift(bypassing, has_ddp)
    return Report(kinds.MODEL_MISMATCH, culprits, summary, advice, evidence, details)


def _advice_on_drift(bypassing: Sequence[int], has_ddp: bool) -> str:
    if bypassing:
        return (
            f"DDP's forward has not run on {name_ranks(bypassing)} since the weights last agreed, "
            "so the loss probably came from model.module and no gradient was averaged. Call "
            "model(...) to train, and outside no_sync() before each optimizer step. If nothing "
            "was trained, look for a checkpoint that only some ranks load after wrapping."
        )
    if has_ddp:
        return (
            "DDP averages gradients and never copies weights again. Look for a change that only "
            "some ranks make: a checkpoint loaded after wrapping, a skipped optimizer step, "
            "another learning rate, or a parameter that is used outside the forward pass."
        )
    return (
        "If a DDP model wraps this one, pass the DDP model, and safedist may find the cause. "
        "Without DDP nothing keeps the weights equal: "
        "use one seed or one checkpoint on every rank."
    )
