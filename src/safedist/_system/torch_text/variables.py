"""torch's variables, under the names that they have had."""

from __future__ import annotations

from typing import Mapping


def find_nccl_variable(
    environ: Mapping[str, str], suffix: str, is_renamed: bool
) -> tuple[str, str]:
    """One of torch's settings for NCCL: its name and value, or two empty strings.

    Releases that have `is_renamed` them put TORCH_ in front, and still read the old names.
    """
    prefixes = ("TORCH_NCCL_", "NCCL_") if is_renamed else ("NCCL_",)
    values = ((prefix + suffix, environ.get(prefix + suffix, "").strip()) for prefix in prefixes)
    return next(((name, value) for name, value in values if value), ("", ""))
