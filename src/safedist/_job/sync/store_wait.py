"""Waits on torch's store. Unlike a collective, they can have any timeout on any torch."""

from __future__ import annotations

import contextlib
import math
import os
import time
import weakref
from collections import Counter
from typing import Any, Callable, Iterator

import torch.distributed as dist

from ..._base.durations import format_duration
from ..._base.errors import SafedistError
from ..._base.ranks import pack_ranks
from ..._base.settings import read_settings
from ..._base.store import StoreClient, interval_for
from ..._base.timing import CLOCK, margin_for
from ..._record.calls.groups import Group
from ..._system.torch import groups, stores
from .. import sessions

_stores: weakref.WeakKeyDictionary[Any, GroupStore] = weakref.WeakKeyDictionary()


def own_group(group: Any) -> Any:
    """`group` or the world; None if there is no process group, or this rank is outside it."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    target = groups.world() if group is None else group
    is_outside = target is dist.GroupMember.NON_GROUP_MEMBER or isinstance(target, int)
    return None if is_outside else target


def store_of(process_group: Any) -> GroupStore:
    if process_group not in _stores:
        _stores[process_group] = GroupStore(process_group)
    return _stores[process_group]


class GroupStore:
    """Owns the keys of one group's waits, on the script's thread. It works unwatched too."""

    def __init__(self, process_group: Any) -> None:
        self._process_group = weakref.ref(process_group)
        self.members = groups.members_of(process_group) or list(range(dist.get_world_size()))
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        group = self._watched()
        name = f"{groups.name_of(process_group)}/{pack_ranks(self.members)[:60]}"
        name = group.name if group else name
        self._prefix = f"safedist/meetings/{restarts}/{name}/"
        self._held: Counter[str] = Counter()

    def job_timeout(self) -> float:
        group = self._watched()
        if group and (timeout := group.timeout_now()):
            return timeout
        return groups.timeout_in_force(self._process_group()) or read_settings(os.environ).timeout

    def next_key(self, purpose: str) -> tuple[str, str]:
        """The keys of this meeting, and of the one before it."""
        self._held[purpose] += 1
        return f"{purpose}/{self._held[purpose]}", f"{purpose}/{self._held[purpose] - 1}"

    def client(self) -> StoreClient:
        # Made anew each time: a kept client would keep the store of a destroyed group alive.
        store = groups.default_store()
        return StoreClient(store, self._prefix, stores.grows_with_each_call(store))

    def meet(self, op: str, timeout: float, stays: bool = True) -> bool:
        """Wait for every member, unless this one does not stay. True for the last to come."""
        client, (key, previous) = self.client(), self.next_key(op)
        with self.waiting(op, timeout) as wait_until:
            is_last = client.add(key) == len(self.members)
            if is_last:
                client.discard(previous)
            elif stays:
                wait_until(lambda: client.read_counter(key) >= len(self.members))
        return is_last

    @contextlib.contextmanager
    def waiting(
        self, op: str, timeout: float, peer: int | None = None
    ) -> Iterator[Callable[[Callable[[], Any]], Any]]:
        """Record a wait for the members, or for `peer` alone. Yields a function that polls."""
        running, group, began = sessions.watching(), self._watched(), time.monotonic()
        # The watchdog keeps the deadline. This one is for when it may not end the job.
        limit = timeout + (margin_for(timeout) if group else 0)

        def wait_until(condition: Callable[[], Any]) -> Any:
            def check() -> Any:
                result = condition()
                is_released = running is not None and running.lifecycle.is_released()
                if not result and (is_released or time.monotonic() - began > limit):
                    reason = f"{op} was not through in {format_duration(timeout)}"
                    if running:
                        running.lifecycle.give_up(reason)
                    raise SafedistError(reason)
                return result

            return CLOCK.wait_until(check, math.inf, interval_for(len(self.members)))

        if running and group:
            with running.recorder.waiting_for_members(group, op, timeout=timeout, peer=peer):
                yield wait_until
        else:
            yield wait_until

    def _watched(self) -> Group | None:
        running = sessions.watching()
        return running.recorder.groups.group_of(self._process_group()) if running else None
