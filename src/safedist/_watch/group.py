"""What this rank knows about one process group."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Sequence

from .._diagnose.snapshot import Position
from .._ranks import pack_ranks
from .._torch import groups


class Group:
    def __init__(self, name: str, members: Sequence[int], timeout: float | None) -> None:
        #: The same on every member.
        self.name = name
        self.members = list(members)
        self.timeout = timeout
        self.backend = "?"
        self.nccl_only = False
        #: The GPU on which the script has used it.
        self.gpu: int | None = None
        self.calls = 0
        self.steps = 0
        #: Waits that have returned.
        self.finished = 0
        #: The latest collective, or None if a DDP step came after it.
        self.last_call: Any = None
        #: Whether torch's counter can be compared with the other members'.
        self.comparable = False
        self._packed = pack_ranks(members)
        # Weak, because old torch closes a group's connections only when the object dies.
        self._process_group: Callable[[], Any] = lambda: None
        self._timeout_at_start: float | None = None
        self._baseline = self._counter = self._uncounted_calls = 0

    def attach(self, process_group: Any, on_death: Callable[[object], object]) -> None:
        backends = groups.backends_of(process_group)
        self.backend = "nccl" if "nccl" in backends else "+".join(sorted(backends))
        self.nccl_only = backends == {"nccl"}
        self._timeout_at_start = groups.timeout_in_force(process_group)
        number = groups.sequence_number(process_group)
        self._baseline = number or 0
        # Only one of several backends is counted.
        self.comparable = number is not None and len(backends) == 1
        self._process_group = weakref.ref(process_group, on_death)

    def counter(self, keep: list[Any]) -> int:
        """Collectives issued so far, DDP's included.

        A group that was destroyed meanwhile is put in `keep`: if the watchdog dropped the last
        reference, NCCL's teardown would run on its thread.
        """
        process_group = self._process_group()
        if process_group is not None and groups.is_registered(process_group):
            baseline = self._baseline
            number = groups.sequence_number(process_group)
            if number is not None and not self._uncounted_calls and baseline == self._baseline:
                self._counter = number - baseline
            if not groups.is_registered(process_group):
                keep.append(process_group)
        return self._counter

    def stop_counting(self) -> int:
        """Begin a call that only some members make, which torch may count all the same."""
        before = groups.sequence_number(self._process_group()) or 0
        if not self._uncounted_calls:
            self._counter = before - self._baseline
        self._uncounted_calls += 1
        self.comparable &= self._uncounted_calls == 1
        return before

    def resume_counting(self, before: int) -> None:
        self._baseline += (groups.sequence_number(self._process_group()) or 0) - before
        self._uncounted_calls -= 1

    def timeout_now(self) -> float | None:
        """The group's timeout, or the one that the script has set on it since."""
        in_force = groups.timeout_in_force(self._process_group())
        return self.timeout if in_force in (None, self._timeout_at_start) else in_force

    def position(self, counter: int) -> Position:
        known = counter if self.comparable else None
        return Position(self._packed, self.backend, self.calls, self.steps, known, self.timeout)
