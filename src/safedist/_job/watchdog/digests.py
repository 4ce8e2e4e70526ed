"""Noticing ranks whose collectives differed and yet completed, with garbage.

A group's first member posts digests of what it has issued, and the others compare theirs. A rank
makes one store call for this in each period, however many groups it is in.
"""

from __future__ import annotations

from typing import Callable, List, Tuple

from ..._base.codec import decode
from ..._base.frames import Frame
from ..._base.store import StoreClient
from ..._core.snapshot import Announcement
from ..._findings.notice import completed_mismatch
from ..._record.calls.groups import Group
from ..._record.calls.recorder import Recorder
from ..._system.python.stacks import with_code

PERIOD = 3.0
_LAST_CHANCE = 0.3
#: The number of a call, its position, and the digest up to it.
_Checkpoints = List[Tuple[int, int, int]]


class DigestCheck:
    """Owns how far each group has been compared. It runs on the exchange's thread."""

    def __init__(
        self,
        client: StoreClient,
        rank: int,
        recorder: Recorder,
        warn: Callable[[Announcement], None],
    ) -> None:
        self._client, self._rank, self._recorder, self._warn = client, rank, recorder, warn
        self._began = self._last_at = self._client.clock.now()
        #: For each group, how many of its calls have been posted or compared, and when.
        self._done: dict[str, tuple[int, float]] = {}
        self._posted_firsts: dict[str, object] = {}
        self._known_to_exist: set[str] = set()
        self._given_up: set[str] = set()

    def step(self) -> None:
        now = self._client.clock.now()
        # A file grows with each call, so there the period does too.
        period = max(PERIOD, (now - self._began) / 4) if self._client.is_append_only else PERIOD
        if now - self._last_at >= period and (due := self._due()):
            self._last_at = now
            self._check(min(due, key=lambda group: self._done.get(group.name, (0, 0.0))[1]))

    def finish(self) -> None:
        """Compare what is left, since a script may end before the next step would come."""

        def is_through() -> bool:
            for group in self._due():
                self._check(group)
            return not self._due()

        self._client.clock.wait_until(is_through, _LAST_CHANCE, interval=0.025)

    def _due(self) -> list[Group]:
        return [
            group
            for group in self._recorder.groups.all()
            if len(group.members) > 1 and not group.irregular and group.name not in self._given_up
            if not group.may_be_reordered
            if self._settled(group) > self._done.get(group.name, (0, 0.0))[0]
        ]

    def _settled(self, group: Group) -> int:
        """How many of the group's calls have returned. One that blocks is left to the watchdog."""
        calls = self._recorder.open_calls()
        inside = [c.number - 1 for c in calls if c.group is group and c.site.signature]
        return min([group.calls, *inside])

    def _check(self, group: Group) -> None:
        key, settled = f"digests/{group.name}", self._settled(group)
        mine = [point for point in list(group.checkpoints.values()) if point[0] <= settled]
        done = self._done.get(group.name, (0, 0.0))[0]
        if self._rank == group.members[0]:
            self._post(key, group, mine)
            done = settled
        elif key in self._known_to_exist or self._client.read_counter(f"{key}?"):
            self._known_to_exist.add(key)
            done = self._compare(key, group, mine, done)
        self._done[group.name] = done, self._client.clock.now()

    def _post(self, key: str, group: Group, digests: _Checkpoints) -> None:
        firsts = group.firsts
        if self._posted_firsts.get(key) is not firsts:
            self._posted_firsts[key] = firsts
            self._client.set(f"{key}/firsts", firsts)
        send = self._client.set if key in self._known_to_exist else self._client.publish
        send(key, digests)
        self._known_to_exist.add(key)

    def _compare(self, key: str, group: Group, mine: _Checkpoints, done: int) -> int:
        """Returns the number of the last call up to which the digests agree."""
        theirs = {n: (position, digest) for n, position, digest in self._client.get_existing(key)}
        shared = sorted((n, at, digest, *theirs[n]) for n, at, digest in mine if n in theirs)
        if any(at and other_at and at != other_at for _, at, _, other_at, _ in shared):
            # One rank may rightly issue from C++ what another issues from Python, as when only
            # one of them runs compiled code. From then on the numbers mean different calls.
            self._given_up.add(group.name)
            return done
        agreed = max([done, *(n for n, _, digest, _, other in shared if digest == other)])
        if differing := [n for n, _, digest, _, other in shared if digest != other]:
            self._given_up.add(group.name)
            numbers = range(min(agreed + 1, differing[0]), differing[0] + 1)
            self._warn(self._explain(group, numbers))
        return agreed

    def _explain(self, group: Group, numbers: range) -> Announcement:
        """Word a mismatch. The digests agree before the calls with these `numbers`, not after."""
        posted = self._client.get_existing(f"digests/{group.name}/firsts")
        theirs = {s: (n, frame and decode(Frame, frame)) for s, (n, frame) in posted.items()}
        firsts = {group.members[0]: theirs, self._rank: group.firsts}
        # A signature that is new on one side, and not at the same call on the other, is the place.
        news = [{(s, n) for s, (n, _) in side.items() if n in numbers} for side in firsts.values()]
        first = min((number for _, number in news[0] ^ news[1]), default=0)
        sides = {
            rank: [(s, frame and with_code(frame)) for s, (n, frame) in side.items() if n == first]
            for rank, side in firsts.items()
        }
        numbers = range(first, first + 1) if first else numbers
        # On a device, a call that has returned may never complete.
        return completed_mismatch(group.name, numbers, sides, may_hang=not group.waits_on_host)
