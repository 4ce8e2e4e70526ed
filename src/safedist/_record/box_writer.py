"""Keeping a copy of this rank's state in its black box, for when it can no longer speak."""

from __future__ import annotations

import dataclasses
from time import monotonic
from typing import Iterator

from .._base.background import own_native_ids
from .._base.log import log
from .._core.snapshot import Snapshot
from .._system.boxes.blackbox import SLOTS
from .calls.recorder import Recorder

#: After this long without a call the stacks go into the black box, and then ever more rarely.
_FIRST_STACKS_AFTER, _LONGEST_STACKS_GAP = 1.5, 60.0
#: A black box that cannot hold all of a rank's groups keeps this many.
_GROUPS_KEPT = 64


class BoxWriter:
    """Owns the state pages of the black box. Used only under the observer's lock."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: Whether the rank is ending itself, and so falls silent on purpose.
        self.is_ending = False
        #: The number of the stack from which the rank has left, or 0 for the end of the script.
        self.left_from: int | None = None
        self._written: object = None
        self._place: object = None
        self._activity = -1
        self._place_since = self._quiet_since = 0.0
        self._stacks_after = _FIRST_STACKS_AFTER

    def are_stacks_due(self) -> bool:
        """Whether to write the stacks. If a hung job is killed, nothing else has its lines."""
        activity, now = self._recorder.latest + self._recorder.progress, monotonic()
        if activity != self._activity:
            self._activity, self._quiet_since, self._stacks_after = (
                activity,
                now,
                _FIRST_STACKS_AFTER,
            )
        if now - self._quiet_since < self._stacks_after:
            return False
        self._stacks_after += min(self._stacks_after, _LONGEST_STACKS_GAP)
        return True

    def is_outdated(self, status: Snapshot, notes_sigterm: bool, groups: int) -> bool:
        """Whether the state has changed in a way that the ring of calls does not show."""
        return self._essentials(status, notes_sigterm, groups) != self._written

    def write(self, snapshot: Snapshot, counted_to: int) -> None:
        """Write as much of the snapshot as fits.

        `counted_to` is the index of the latest call that the snapshot's counts include.
        """
        now = monotonic()
        self._written = self._essentials(snapshot, snapshot.notes_sigterm, len(snapshot.positions))
        place = self._recorder.latest, self._recorder.progress, snapshot.frames
        if place != self._place:
            self._place, self._place_since = place, now
        stands_still = bool(snapshot.frames) and now - self._place_since >= _FIRST_STACKS_AFTER / 2
        hooked = [group.name for group in self._recorder.groups.all() if group.has_hooks]
        for kept in _smaller_and_smaller(dataclasses.replace(snapshot, facts={}, nearby_calls=[])):
            state = {"at": monotonic(), "snapshot": kept, "stands_still": stands_still}
            state.update(is_ending=self.is_ending, left_from=self.left_from)
            state.update(counted_to=counted_to, hooked_groups=hooked[:_GROUPS_KEPT])
            state.update(own_threads=own_native_ids())
            if self._recorder.box.write_state(state):
                return
        log.warn_once("black box", "this rank's state is too large for its black box")

    def _essentials(self, status: Snapshot, notes_sigterm: bool, groups: int) -> object:
        # The ring has the latest calls. Of the rest, it is enough that a box be a few steps old.
        turn = self._recorder.latest // (SLOTS // 2)
        return status.phase, status.error is not None, notes_sigterm, turn, groups, own_native_ids()


def _smaller_and_smaller(snapshot: Snapshot) -> Iterator[Snapshot]:
    """The snapshot, then without its threads, and then with only its busiest groups."""
    yield snapshot
    yield dataclasses.replace(snapshot, threads={})
    busiest = sorted(snapshot.positions.items(), key=lambda item: -item[1].calls - item[1].steps)
    positions = dict(busiest[:_GROUPS_KEPT])
    waits = [wait for wait in snapshot.waits if wait.group in positions]
    meetings = dict(list(snapshot.meetings.items())[-_GROUPS_KEPT:])
    yield dataclasses.replace(
        snapshot, threads={}, positions=positions, waits=waits, meetings=meetings
    )
