"""The report on weights that have drifted apart."""

from __future__ import annotations

from typing import Mapping, Sequence

from ..._base.ranks import minority, name_ranks
from ..._base.text import table
from .. import kinds
from ..report import Report

MOST_VARIANTS = 8
_ROWS_SHOWN = 10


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
    return Report(
        kinds.MODEL_MISMATCH, culprits, summary, _advice(bypassing, has_ddp), evidence, details
    )


def _advice(bypassing: Sequence[int], has_ddp: bool) -> str:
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
