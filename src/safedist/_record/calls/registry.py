"""The job's groups that this rank is in, under names that are the same on every member."""

from __future__ import annotations

import zlib
from collections import Counter, deque
from typing import Any, Callable, Sequence

from ..._base.log import log
from ..._base.ranks import pack_ranks
from ..._core.snapshot import WORLD
from ..._system.torch import groups
from .groups import Group

_DESTROYED_KEPT = 8


class GroupRegistry:
    """Owns this rank's groups. The script's threads add to it, and any thread may read it."""

    def __init__(self, on_forget: Callable[[Group], None]) -> None:
        self._on_forget = on_forget
        self.by_name: dict[str, Group] = {}
        #: By the id of torch's object.
        self.by_object: dict[int, Group] = {}
        #: The latest calls of new_group, also those for groups that this rank is not in.
        self.made: deque[str] = deque(maxlen=32)
        #: Each is called with a group that has been attached, and with torch's object.
        self.on_new_group: list[Callable[[Group, Any], None]] = []
        self._times_made: Counter[str] = Counter()
        #: The count of groups at which the destroyed ones are next looked for.
        self._sweep_at = 0

    def all(self) -> list[Group]:
        return list(self.by_name.values())

    def has_device_group(self) -> bool:
        return not all(group.waits_on_host for group in self.all())

    def gpu_in_use(self) -> int | None:
        return next((group.gpu for group in self.all() if group.gpu is not None), None)

    def group_of(self, process_group: Any) -> Group | None:
        """The record of torch's group. None for one that is not known to be this job's.

        torch's tables do not tell: a script may enter a second world there, with ranks of its own.
        """
        return self.by_object.get(id(process_group))

    def has_torchs_world(self) -> bool:
        """Whether torch's default group is this job's, and so each group that torch derives."""
        group = self.group_of(groups.world())
        return group is not None and group.name == WORLD

    def adopt(self, process_group: Any, timeout: float | None) -> Group:
        """Take in a group that existed before the watch, with the timeout that is to hold."""
        name = WORLD if process_group is groups.world() else groups.name_of(process_group)
        group = self.add(name, groups.members_of(process_group), timeout)
        self.attach(group, process_group)
        for part in group.parts:
            part.comparable = part.shares_positions = False
            part.irregular, part.skewed, part.transfers = True, True, None
        return group

    def note_call(self, name: str, members: Sequence[int]) -> None:
        """Note a call of new_group, whether or not this rank is a member."""
        self.made.append(f"{unique_name(name, members)}={pack_ranks(members)[:60]}")

    def add(self, name: str, members: Sequence[int], timeout: float | None) -> Group:
        if name != WORLD:
            name = unique_name(name, members)
            # torch can give a destroyed group's name to the next.
            self._times_made[name] += 1
            if self._times_made[name] > 1:
                name += f".{self._times_made[name]}"
        if len(self.by_name) >= self._sweep_at:
            self._forget_destroyed()
        group = self.by_name[name] = Group(name, members, timeout)
        return group

    def attach(self, group: Group, process_group: Any) -> None:
        key = id(process_group)
        with log.guard("watch a new group"):
            if groups.is_registered(process_group):
                group.attach(process_group, lambda _: self.by_object.pop(key, None))
                self.by_object[key] = group
                for part in group.parts:
                    self.by_name[part.name] = part
                    for callback in self.on_new_group:
                        callback(part, process_group)

    def _forget_destroyed(self) -> None:
        """This looks at every group, so it is done more rarely the more there are."""
        for destroyed in [group for group in self.all() if group.is_destroyed][:-_DESTROYED_KEPT]:
            del self.by_name[destroyed.name]
            self._on_forget(destroyed)
        self._sweep_at = len(self.by_name) * 9 // 8


def unique_name(name: str, members: Sequence[int]) -> str:
    """torch's name with a checksum of the members, since disjoint groups can share a name."""
    return f"group {name[:12]}-{zlib.crc32(pack_ranks(members).encode()):08x}"
