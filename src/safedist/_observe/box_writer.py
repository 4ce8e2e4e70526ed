"""When this rank's state goes into its black box, and how much of it."""

from __future__ import annotations

import dataclasses
import time
from typing import Iterator

from .._host.blackbox import SLOTS
from .._log import log
from .._record.recorder import Recorder
from .._state.snapshot import Snapshot

#: After this long without a call the stacks go into the black box, and then ever more rarely.
_FIRST_STACKS, _RAREST_STACKS = 1.5, 60.0
#: Of a rank with more groups than its black box can hold, it keeps this many.
_FEWEST_GROUPS = 64


class BoxWriter:
    """Owns the state pages of the black box. Used only under the observer's lock."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_ending = False
        #: The number of the stack from which the rank has left, or 0 for the end of the script.
        self.left_from: int | None = None
        self._written: object = None
        self._place: object = None
        self._activity = -1
        self._place_since = self._quiet_since = 0.0
        self._stacks_after = _FIRST_STACKS

    def are_stacks_due(self) -> bool:
        """If the whole job hangs and is killed, nothing else has the lines."""
        activity, now = self._recorder.latest + self._recorder.progress, time.monotonic()
        if activity != self._activity:
            self._activity, self._quiet_since, self._stacks_after = activity, now, _FIRST_STACKS
        if now - self._quiet_since < self._stacks_after:
            return False
        self._stacks_after += min(self._stacks_after, _RAREST_STACKS)
        return True

    def is_outdated(self, status: Snapshot, notes_sigterm: bool, groups: int) -> bool:
        return self._essentials(status, notes_sigterm, groups) != self._written

    def write(self, snapshot: Snapshot, counted_to: int) -> None:
        """`counted_to` is the index of the latest call that the snapshot's counts include."""
        now = time.monotonic()
        self._written = self._essentials(snapshot, snapshot.notes_sigterm, len(snapshot.positions))
        place = self._recorder.latest, self._recorder.progress, snapshot.frames
        if place != self._place:
            self._place, self._place_since = place, now
        stands_still = bool(snapshot.frames) and now - self._place_since >= _FIRST_STACKS / 2
        hooked = [group.name for group in self._recorder.groups.all() if group.has_hooks]
        for kept in _ever_smaller(dataclasses.replace(snapshot, facts={}, nearby_calls=[])):
            state = {"at": time.monotonic(), "snapshot": kept, "stands_still": stands_still}
            state.update(is_ending=self.is_ending, left_from=self.left_from)
            state.update(counted_to=counted_to, hooked_groups=hooked[:_FEWEST_GROUPS])
            if self._recorder.box.write_state(state):
                return
        log.warn_once("black box", "this rank's state is too large for its black box")

    def _essentials(self, status: Snapshot, notes_sigterm: bool, groups: int) -> object:
        # The ring has the latest calls. Of the rest, it is enough that a box be a few steps old.
        turn = self._recorder.latest // (SLOTS // 2)
        return status.phase, status.error is not None, notes_sigterm, turn, groups


def _ever_smaller(snapshot: Snapshot) -> Iterator[Snapshot]:
    yield snapshot
    yield dataclasses.replace(snapshot, threads={})
    busiest = sorted(snapshot.positions.items(), key=lambda item: -item[1].calls - item[1].steps)
    positions = dict(busiest[:_FEWEST_GROUPS])
    waits = [wait for wait in snapshot.waits if wait.group in positions]
    meetings = dict(list(snapshot.meetings.items())[-_FEWEST_GROUPS:])
    yield dataclasses.replace(
        snapshot, threads={}, positions=positions, waits=waits, meetings=meetings
    )
