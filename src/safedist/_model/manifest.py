"""What must be the same about a model on every rank."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple


class Entry(NamedTuple):
    name: str
    #: "parameter", "frozen" (a parameter without requires_grad) or "buffer".
    role: str
    dtype: str
    shape: tuple[int, ...]
    #: Empty where the layout is the usual one, or does not matter.
    stride: tuple[int, ...] = ()


@dataclass(frozen=True)
class Manifest:
    entries: list[Entry]
    #: DDP's arguments that must agree.
    arguments: dict[str, str]

    def digest(self) -> str:
        text = json.dumps([self.entries, self.arguments], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Manifest:
        entries = [Entry(n, r, d, tuple(shape), tuple(s)) for n, r, d, shape, s in data["entries"]]
        return cls(entries, data["arguments"])
