"""Counting the backward passes that a rank has skipped under DDP."""

from __future__ import annotations


class Skips:
    """A skip is a forward pass that comes twice from one stack, with no gradients in between.

    A stack whose passes never lead to gradients only looks at the output, and skips nothing.
    """

    def __init__(self) -> None:
        self._latest = -1
        self._repeats: dict[int, int] = {}
        self._training: set[int] = set()

    def note_forward(self, stack: int, has_reduced: bool | None) -> None:
        """`has_reduced` is about the pass before. It is None if that one awaited no gradients."""
        if has_reduced:
            self._training.add(self._latest)
        elif has_reduced is False and stack == self._latest:
            self._repeats[stack] = self._repeats.get(stack, 0) + 1
        self._latest = stack

    @property
    def count(self) -> int:
        repeats, training = self._repeats.copy(), self._training
        return sum(n for stack, n in repeats.items() if stack in training or not training)
