"""How often the kept tensors have been changed in place."""

from __future__ import annotations

from typing import Mapping, Sequence

import torch

from ..._system.torch import states
from ..._system.torch.aliases import Aliases
from .kept import Kept


class Changes:
    """Owns each model's aliases. The trainer calls it, and a rescue calls `count`."""

    def __init__(self, kept: Kept) -> None:
        parameters = {name: states.parameters_of(model) for name, model in kept.modules.items()}
        self._aliases = {name: Aliases(own) for name, own in parameters.items()}
        self._untrained = {n: parameters[n] for n in parameters.keys() - kept.trained_modules()}
        self._at_first_step: dict[str, int] = {}
        self._changed: list[str] = []

    def count(self, tensors: Sequence[torch.Tensor]) -> int:
        """Grows with each change of these, and with each through a parameter's `.data`."""
        count = states.count_changes(tensors)
        for aliases in self._aliases.values():
            count += aliases.count_changes()
        return count

    def end_step(self) -> None:
        for aliases in self._aliases.values():
            aliases.let_go()

    def changed_outside_ddp(self, held: Mapping[str, Sequence[torch.Tensor]]) -> list[str]:
        """The objects changed since the first step. `held` has the tensors of non-models."""
        for name, tensors in (*self._untrained.items(), *held.items()):
            if name not in self._changed:
                aliases = self._aliases.get(name)
                count = states.count_changes(tensors) + (aliases.count_changes() if aliases else 0)
                if count != self._at_first_step.setdefault(name, count):
                    self._changed = [*self._changed, name]
        return self._changed
