"""What must be the same about a model on every rank."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Dict, List, NamedTuple, Tuple


class Entry(NamedTuple):
    """One parameter or buffer of a model, without its values."""

    name: str
    #: "parameter", "frozen" (a parameter without requires_grad) or "buffer".
    role: str
    dtype: str
    shape: Tuple[int, ...]
    #: Empty where the layout is the usual one, or does not matter.
    stride: Tuple[int, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """A model's tensors in the order of their registration, and how it is wrapped."""

    entries: List[Entry]
    #: DDP's arguments that must agree.
    arguments: Dict[str, str]

    def digest(self) -> str:
        text = json.dumps([self.entries, self.arguments], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]
