"""Making a call that waits raise now the error that it would have raised at its timeout."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from typing import Collection

from ..._base.background import Background, native_id_of
from ..._base.log import log
from ..._core.snapshot import DDP_CONSTRUCTOR, Wait
from ..._record.calls.groups import Group
from ..._record.calls.recorder import Recorder
from ..._system.boxes.blackbox import ISSUED
from ..._system.proc import syscalls
from ..._system.torch import groups, stores

_MAKING_A_GROUP = ("init", "new_group", "split_group")
_PATIENCE = 1.0


class Releaser:
    """Owns which of safedist's own waits are to give up. It runs on the watchdog's thread."""

    def __init__(
        self, recorder: Recorder, background: Background, store_ports: Collection[int]
    ) -> None:
        self._recorder, self._background, self._store_ports = recorder, background, store_ports
        self._meetings: set[tuple[str, int]] = set()
        self._timed_out: dict[Group, Wait] = {}

    def raises(self, wait: Wait) -> bool:
        """Whether torch ends this wait with an error in the script, and not with an abort."""
        group = self._recorder.groups.by_name.get(wait.group)
        is_split = wait.meeting.startswith("splits of")
        return (_is_on_store(wait) and not is_split) or bool(group and group.traits.raises_errors)

    def can_release(self, wait: Wait) -> bool:
        """Whether the error can be brought forward. A call of NCCL's is never cancelled."""
        group = self._recorder.groups.by_name.get(wait.group)
        is_on_gloo = group is not None and group.backend == "gloo" and not wait.is_from_anyone
        return self.raises(wait) and (_is_on_store(wait) or is_on_gloo)

    def release(self, wait: Wait) -> None:
        group = self._recorder.groups.by_name.get(wait.group)
        if wait.op in _MAKING_A_GROUP:
            self._cancel_wait_on_store(wait)
        elif _is_on_store(wait):
            self._meetings.add((wait.meeting, wait.number))
        elif group is not None and not group.is_closed:
            self._timed_out[group] = wait
            self._close(group)

    def word_as_timeout(self, error: BaseException, group: Group | None = None) -> None:
        """Give the error of an ended call the words of gloo's timeout, for which scripts look.

        The `group` is unknown where C++ has waited, as in DDP's backward.
        """
        ended = [known for known in list(self._timed_out) if group in (known, None)]
        is_closure = ended and "Application timeout" in str(error)
        if is_closure and (wait := self._timed_out.pop(ended[0], None)):
            milliseconds = round((wait.timeout or 0) * 1000)
            op = "send" if wait.op == "send" else "recv"
            timed_out = f"Timed out waiting {milliseconds}ms for {op} operation to complete."
            error.args = (f"{timed_out} {error}",)

    def is_released(self) -> bool:
        """Whether a wait that safedist polls for, such as main_first, is to give up."""
        calls = self._recorder.open_calls() if self._meetings else ()
        return any((call.site.meeting, call.number) in self._meetings for call in calls)

    def has_script_missed_error(self) -> bool:
        """Whether the script has polled an ended call, which looks done: only `wait` raises."""
        call = self._recorder.polled_failure
        return call is not None and call.state == ISSUED

    def close_unused_groups(self) -> None:
        """Close gloo's idle groups, as the exit would have, in a rank that stays after its end."""
        in_use = {call.group for call in self._recorder.open_calls()}
        for group in self._recorder.groups.all():
            if group.backend == "gloo" and group not in in_use and group.has_awaited_all:
                self._close(group)

    def _close(self, group: Group) -> None:
        group.is_closed = True
        task = functools.partial(self._close_connections, group)
        self._background.attempt(f"closing {group.name}", task, _PATIENCE)

    def _close_connections(self, group: Group) -> None:
        with log.guard("end a wait"), group.borrowed(self._recorder.destroyed) as process_group:
            if process_group is not None:
                groups.close(process_group)

    def _cancel_wait_on_store(self, wait: Wait) -> None:
        """End the wait of a group that is being made: it has no connections, and awaits a key."""
        threads = (c.thread for c in self._recorder.open_calls() if c.site.meeting == wait.meeting)
        for thread in threads:
            call = syscalls.syscall_of(os.getpid(), native_id_of(thread))
            descriptor = call and call.awaited_descriptor()
            if descriptor is not None:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
                    if link.family != socket.AF_UNIX and link.getpeername()[1] in self._store_ports:
                        stores.cancel_wait(link)


def _is_on_store(wait: Wait) -> bool:
    """Whether it awaits a key. DDP's constructor is a meeting too, but waits in collectives."""
    return bool(wait.meeting) and wait.op != DDP_CONSTRUCTOR
