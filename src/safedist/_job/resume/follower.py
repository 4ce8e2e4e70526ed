"""Following the script's steps and updates, so that a rescue has a whole step to save."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from ..._base.log import log
from ..._system.torch import host_copies, states
from ..._system.torch.patching import Patches
from ..session import Session
from . import fingerprints
from .kept import Kept
from .marks import Marks
from .own_states import OwnStates
from .ownership import Ownership
from .team import Team
from .trust import Trust

_PURPOSE = "prepare for a rescue"


class Follower:
    """Owns the marks, and the hooks on the optimizers that they need. The trainer calls it."""

    def __init__(self, kept: Kept, team: Team, ownership: Ownership, session: Session) -> None:
        """Every rank makes one at the same time."""
        self._ownership = ownership
        self.own_states = OwnStates(team, session.member.ranks_on_host)
        self.trust = Trust(session, kept, team)
        #: None if there can be no rescue.
        self.marks = None if self.trust.why_never else Marks(kept)
        self._count = 0
        if self.marks is not None:
            patches, optimizers = Patches(), list(kept.optimizers.values())
            hooks = weakly(self._begin_update), weakly(self.trust.end_update)
            states.around_optimizer_steps(patches, optimizers, *hooks)
            weakref.finalize(self, patches.undo).atexit = False

    def end_step(self, step: int) -> None:
        if self.marks is None:
            return
        try:
            if not host_copies.may_copy():
                raise RuntimeError("step_done() is being captured or traced")
            self._count += 1
            are_due = fingerprints.are_due(self._count)
            mark = self.marks.mark(step, self.trust.why_not_step(), are_due)
            self.own_states.put(step, mark.portable)
            if are_due:
                self._ownership.compare_in_background(mark)
        except Exception as error:
            self.marks, self.trust.why_never = None, "safedist could not follow the steps"
            log.trouble(_PURPOSE, error)

    def pin(self) -> None:
        """Note where the GPU is, since its collectives are about to be cancelled."""
        if (marks := self.marks) is not None:
            self.trust.pin(marks.position.on_device())

    def _begin_update(self, optimizer: object) -> None:
        if self.marks is not None and self.trust.begin_update(optimizer):
            self.marks.begin_update()


def weakly(method: Any) -> Callable[..., None]:
    """A call of the method that never raises, and keeps none of the script's objects alive."""
    owner, function = weakref.ref(method.__self__), method.__func__

    def call(*arguments: object) -> None:
        try:
            if (alive := owner()) is not None:
                function(alive, *arguments)
        except Exception as error:
            log.trouble(_PURPOSE, error)

    return call
