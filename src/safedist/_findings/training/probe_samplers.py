"""Noticing a DistributedSampler that feeds the training an order that it has fed before."""

from __future__ import annotations

import operator
import weakref
from dataclasses import dataclass
from typing import Any

from ..._base.frames import Frame
from ..._system.torch import datasets
from .facts import Repeat
from .probe_lines import line_of

#: An epoch feeds the training if its iterator has shrunk before this many steps, and before at
#: least this share of them. An evaluation runs between two steps.
_LEAST_STEPS, _LEAST_SHARE = 3, 1 / 2


@dataclass
class _Epoch:
    """One pass through a sampler."""

    #: What decides the order: the seed, the epoch, the length, and the dataset's own state.
    order: tuple[int, int, int, object]
    indices: Any
    line: Frame | None
    #: Its first step, the indices left at its latest, its steps, and before how many it shrank.
    step: int = 0
    left: int = -1
    steps: int = 0
    shrunk: int = 0


@dataclass
class _Sampler:
    epoch: _Epoch | None = None
    #: The latest epoch that has fed the training, and how many in a row have had its order.
    fed: _Epoch | None = None
    times: int = 0
    has_set_epoch: bool = False


class Samplers:
    """Owns what is known of each sampler. It runs on the script's threads."""

    def __init__(self) -> None:
        self.repeat: Repeat | None = None
        self._known: weakref.WeakKeyDictionary[Any, _Sampler] = weakref.WeakKeyDictionary()
        #: Those whose epoch is under way, and not yet known to feed the training.
        self._undecided: list[_Sampler] = []
        self._step = 0

    def forget(self) -> None:
        """A new model may rightly get the order that an earlier one had."""
        for known in list(self._known.values()):
            known.fed = None

    def note_set_epoch(self, sampler: Any, *_: object, **__: object) -> None:
        self._known.setdefault(sampler, _Sampler()).has_set_epoch = True

    def note_epoch(self, sampler: Any, indices: Any) -> None:
        known = self._known.setdefault(sampler, _Sampler())
        order = sampler.seed, sampler.epoch, len(sampler), datasets.glimpse(sampler.dataset)
        known.epoch = _Epoch(order, indices, line_of())
        self._undecided = [*(other for other in self._undecided[-7:] if other is not known), known]

    def note_backward(self, step: int) -> None:
        """Only a step's first pass counts: an evaluation may run backward, but makes no step."""
        is_new_step, self._step = step != self._step, step
        if self._undecided and is_new_step:
            self._undecided = [known for known in self._undecided if self._follow(known, step)]

    def _follow(self, known: _Sampler, step: int) -> bool:
        """Returns whether the sampler's epoch is still undecided."""
        epoch = known.epoch
        assert epoch is not None
        left = operator.length_hint(epoch.indices)
        epoch.step, epoch.steps = epoch.step or step, epoch.steps + 1
        epoch.shrunk, epoch.left = epoch.shrunk + (left < epoch.left), left
        if epoch.shrunk < max(_LEAST_STEPS, _LEAST_SHARE * epoch.steps):
            return left > 0
        earlier, known.fed = known.fed, epoch
        known.times = known.times + 1 if earlier and earlier.order == epoch.order else 1
        # A warm-up may end its epoch early, and set_epoch may come at the end of each.
        was_whole = earlier is not None and not operator.length_hint(earlier.indices)
        # Beside a sampler that is reshuffled, this one may give an evaluation one batch a step.
        others = (other for other in list(self._known.values()) if other is not known)
        is_second = any(other.fed and other.has_set_epoch for other in others)
        if known.times >= (2 if was_whole and not known.has_set_epoch else 3) and not is_second:
            self.repeat = self.repeat or Repeat(epoch.step, epoch.order[1], epoch.line)
        return False
