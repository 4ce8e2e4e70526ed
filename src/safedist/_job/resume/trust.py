"""Whether this rank's state is the job's: the reasons for which a rescue is refused."""

from __future__ import annotations

from time import monotonic

from ..._system.torch import host_copies, nccl_backend, states
from ..session import Session
from .kept import Kept
from .team import Team

_CANCELLED = "a collective was cancelled, and the GPU may have gone on with its unfinished result"
_AFTER_ERROR = "a collective of that step failed, and the script went on"
_IN_A_STEP = "the optimizer has stepped since step_done(), so the weights are those of no step"
_DOUBTS = {
    "drift": "the replicas have drifted apart",
    "completed-mismatch": "the ranks have completed collectives that did not match",
}


class Trust:
    """Owns what has been seen of the updates and of errors. Each `why` is "" if all is well."""

    def __init__(self, session: Session, kept: Kept, team: Team) -> None:
        """Every rank makes one at the same time."""
        self._session, self._kept, self._is_alone = session, kept, team.size == 1
        self._lacking = sorted(set().union(*team.share(list(kept.objects))) - kept.objects.keys())
        #: Why this rank's steps cannot be followed, for its own rescue or another rank's.
        self.why_never = _why_never(kept)
        #: A framework's optimizer may be a wrapper of the one that steps.
        optimizers = kept.optimizers.values()
        self._own_optimizers = {id(o) for o in optimizers} | {
            id(getattr(o, "optimizer", o)) for o in optimizers
        }
        self._has_ended_a_step = False
        self._has_seen_update = self._is_captured = self._communicates = False
        self._was_cancelled = False
        #: Why the present state is not that of the last step that has ended.
        self.why_not_now = ""
        self._latest_call, self._marked_at = 0, monotonic()
        #: Where the GPU was when its collectives could no longer be relied on.
        self._pinned: int | None = None

    def begin_update(self, optimizer: object) -> bool:
        """False for an update that goes into a graph, whose replays cannot be seen."""
        self._has_seen_update, self._latest_call = True, self._session.recorder.latest
        if self._has_ended_a_step and id(optimizer) in self._own_optimizers:
            self.why_not_now = _IN_A_STEP
        self._is_captured = self._is_captured or not host_copies.may_copy()
        return not self._is_captured

    def end_update(self) -> None:
        self._communicates |= self._session.recorder.latest != self._latest_call

    def pin(self, position: int) -> None:
        """A teardown or torch's abort cancels collectives, and then the GPU's queue runs on."""
        if self._pinned is None and self._session.recorder.groups.has_device_group():
            self._pinned, self._was_cancelled = position, bool(self.why_spoilt())

    def has_device_error(self, only_cancelling: bool = False) -> bool:
        recorder = self._session.recorder
        for group in (group for group in recorder.groups.all() if group.traits.notes_errors):
            if group.traits.raises_errors or not only_cancelling:
                with group.borrowed(recorder.destroyed) as process_group:
                    if process_group is not None and nccl_backend.has_error(process_group):
                        return True
        return False

    def why_spoilt(self) -> str:
        """Ask once the GPU's results have been read."""
        groups = self._session.recorder.groups.all()
        may_cancel = any(g.traits.notes_errors and g.traits.raises_errors for g in groups)
        has_error = self._session.observer.status.error
        is_cancelled = may_cancel and (
            bool(has_error and has_error.echo) or self.has_device_error(True)
        )
        return _CANCELLED if is_cancelled or self._was_cancelled else ""

    def why_not_step(self) -> str:
        """Ask at the end of each step."""
        since, self._marked_at = self._marked_at, monotonic()
        has_raised = self._session.recorder.native_echo[0] > since
        has_failed = has_raised or self._session.observer.status.error
        self._has_ended_a_step, self.why_not_now = True, _AFTER_ERROR if has_failed else ""
        return self.why_not_now

    def why_not_position(self, position: int) -> str:
        return self.why_spoilt() or (_CANCELLED if self._pinned not in (None, position) else "")

    def why_not_rank(self) -> str:
        kept, optimizers = self._kept, self._kept.optimizers.values()
        trained = [p for optimizer in optimizers for p in states.parameters_of(optimizer)]
        doubts = [_DOUBTS[kind] for kind in self._session.lasting_notices() if kind in _DOUBTS]
        reasons = {
            self.why_never: True,
            f"only other ranks have {', '.join(self._lacking)}": bool(self._lacking),
            "the optimizer's step is in a graph, where it cannot be followed": self._is_captured,
            "the optimizer was not seen to step, as when it is compiled": not self._has_seen_update,
            "no DDP model over all ranks has the optimizer's parameters": (
                not self._is_alone and not kept.is_replicated(trained)
            ),
            "the optimizer communicates in its step, so it may be sharded": (
                not self._is_alone and self._communicates
            ),
            **dict.fromkeys(doubts, True),
        }
        return next((reason for reason, holds in reasons.items() if reason and holds), "")


def _why_never(kept: Kept) -> str:
    devices = {p.device for held in kept.objects.values() for p in states.parameters_of(held)}
    accelerators = [device for device in devices if device.type != "cpu"]
    if kept.sharded or any(map(states.is_zero, kept.optimizers.values())):
        return "the state is sharded, so no rank has all of it"
    if not kept.optimizers:
        return "resume has got no optimizer, so the updates cannot be followed"
    if len(accelerators) > 1 or any(device.type != "cuda" for device in accelerators):
        return "the weights lie neither on the CPU nor on a single GPU"
    return ""
