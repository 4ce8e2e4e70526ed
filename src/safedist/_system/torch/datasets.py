"""Telling whether a dataset has rearranged itself, without calling it."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils.data import Dataset

from .states import count_changes

_ITEMS, _DEPTH = 16, 3


def glimpse(dataset: Any, depth: int = _DEPTH) -> list[object]:
    """Differs once it has shuffled a list or an array of its own, or got a new seed or epoch."""
    parts = [dataset, *getattr(dataset, "__dict__", {}).values()]
    inner = (part for part in parts[1:] if depth and issubclass(type(part), Dataset))
    return [*map(_glimpse_of, parts), *(glimpse(part, depth - 1) for part in inner)]


def _glimpse_of(value: Any) -> object:
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in (list, tuple):
        return list(map(id, value[:_ITEMS]))
    if numpy and kind is numpy.ndarray:
        return value.flat[:_ITEMS].tobytes()
    if kind is torch.Tensor:
        return id(value), count_changes([value])
    return value if kind is int else None
