"""What a group's backend says has completed, read on the host with no CUDA call."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._core.history import LONGEST
from ..._core.snapshot import Error
from ..._system.boxes.blackbox import ISSUING, RAISED
from ..._system.torch import cuda, flight_recorder, groups, nccl_backend
from ..._system.torch.flight_recorder import Counters, Entry
from ..._system.torch.nccl_backend import NcclLog
from ..._system.torch.traits import Traits
from ..calls.groups import Group, OpenCall

#: The watchdog of the newer NCCL backend notes completions once a second,
#: so a younger call may be through.
_LAG = 1.1
#: A recorder's list takes milliseconds to read, so the counters must first stand for this long.
_STANDING = 0.6


class Unfinished(NamedTuple):
    """A group's oldest collective that is known not to have completed."""

    position: int
    #: It has been with the backend since this time at the latest, or since its issue if later.
    since: float = 0.0
    may_be_stale: bool = False
    has_begun: bool | None = None


@dataclass
class Progress:
    """What a backend knows of a group's calls. Of any that it omits, nothing is known."""

    #: The collectives up to this position have completed.
    completed: int = 0
    collective: Unfinished | None = None
    #: The sends and receives that are known not to have completed, oldest first.
    transfers: list[OpenCall] = field(default_factory=list)
    #: Whether all of the group's other sends and receives have completed.
    knows_transfers: bool = False
    #: Whether several calls may be unfinished, and the record is about to tell which is the oldest.
    is_undecided: bool = False


class Records:
    """The flight recorders, each read at most once in one look at the groups."""

    def __init__(self, now: float) -> None:
        self.now = now
        self._counters: dict[str, dict[str, Counters]] = {}
        self._active: dict[str, list[Entry]] = {}

    def counters(self, recorder: str) -> dict[str, Counters]:
        if recorder not in self._counters:
            self._counters[recorder] = flight_recorder.counters(recorder)
        return self._counters[recorder]

    def active(self, recorder: str) -> list[Entry]:
        if recorder not in self._active:
            self._active[recorder] = flight_recorder.entries(recorder, only_active=True)
        return self._active[recorder]


class ProgressSource:
    """What one group's backend says of its calls. This base class knows nothing.

    It is made on a thread of the script's. Only `follow` runs there, and only it may use CUDA.
    """

    def progress(self, group: Group, issued: int, records: Records) -> Progress:
        """`issued` is the group's count of collectives, taken before `records` was read."""
        return Progress()

    def error(self, process_group: Any) -> Error | None:
        """An error that the backend has found and has yet to act on."""
        return None

    def follow(self, calls: list[OpenCall], work: Any) -> None:
        """Note that these sends and receives have been issued as one `work`."""


class Gloo(ProgressSource):
    """gloo's flight recorder. Its list takes tens of milliseconds: ask only if the rank waits."""

    def __init__(self, process_group: Any) -> None:
        self._name = groups.name_of(process_group)
        self._read_at: tuple[int, dict[str, Counters]] | None = None
        #: The group's latest collectives, with their positions.
        self.entries: list[tuple[int, Entry]] = []

    def progress(self, group: Group, issued: int, records: Records) -> Progress:
        rows = records.counters(flight_recorder.GLOO)
        if all(row.enqueued == row.completed for row in rows.values()):
            self._read_at, self.entries = None, []
            return Progress()
        if self._read_at != (issued, rows):
            self._read_at, self.entries = (issued, rows), self._read(issued, not group.has_hooks)
        oldest = next((position for position, e in self.entries if not e.is_retired), 0)
        return Progress(oldest - 1, Unfinished(oldest)) if oldest else Progress()

    def _read(self, issued: int, with_stacks: bool) -> list[tuple[int, Entry]]:
        """The group's latest collectives, with their positions.

        Positions are counted back from the latest, as far as no send or recv came between.
        """
        found: list[tuple[int, Entry]] = []
        for entry in reversed(flight_recorder.entries(flight_recorder.GLOO, False, with_stacks)):
            if entry.group == self._name and not entry.is_transfer:
                if len(found) == issued or (found and entry.sequence != found[-1][1].sequence - 1):
                    break
                found.append((issued - len(found), entry))
        unfinished = [back for back, (_, entry) in enumerate(found) if not entry.is_retired]
        return found[: max(unfinished, default=0) + LONGEST // 2][::-1]


class Nccl(ProgressSource):
    """NCCL with no record of what has completed."""

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._log = NcclLog(cuda.nccl_library())

    def error(self, process_group: Any) -> Error | None:
        if not self._traits.notes_errors:
            return None  # with blocking waits the script gets the error itself
        return nccl_backend.error_of(process_group, self._log)


class ClassicNccl(Nccl):
    """The counters of torch's classic NCCL backend.

    Sends and receives write their own numbers into them, so those are followed by futures.
    """

    def __init__(self, traits: Traits, process_group: Any) -> None:
        super().__init__(traits)
        self._key = nccl_backend.key_in_recorder(process_group)
        self._is_timed = nccl_backend.times_collectives()
        self._transfer_works = 0
        #: The transfers not yet seen to complete, with the number of their work and its future.
        self._pending: dict[int, tuple[int, OpenCall, Any]] = {}
        self._knows_transfers = True
        #: The number of the latest transfer to complete, and the last position that it overlapped.
        self._last_transfer = self._overlapped = 0
        #: Collectives up to this position have completed, or were only captured into a graph.
        self._settled = 0
        self._idle_at, self._idle_count = 0.0, -1

    def follow(self, calls: list[OpenCall], work: Any) -> None:
        self._transfer_works += 1
        future = nccl_backend.result_of(work)
        if future is None:
            self._knows_transfers = False
        else:
            self._pending.update((c.index, (self._transfer_works, c, future)) for c in calls)

    def progress(self, group: Group, issued: int, records: Records) -> Progress:
        row = records.counters(self._traits.recorder).get(self._key)
        # After the row is read, so that a transfer which has written to it is seen as complete.
        found = Progress(0, None, self._unfinished_transfers(issued), self._knows_transfers)
        if row is not None and row.enqueued >= 0 and group.is_counted:
            if not self._transfer_works:
                self._without_transfers(found, row, group.baseline, issued)
            elif self._knows_transfers:
                self._beside_transfers(found, row, group.baseline, issued)
            else:
                self._after_transfers(found, row, group, issued)
        if found.collective is None:
            self._idle_at = records.now
        return found

    def _unfinished_transfers(self, issued: int) -> list[OpenCall]:
        unfinished = []
        for index, (number, call, future) in list(self._pending.items()):
            if future.done():
                del self._pending[index]
                self._last_transfer = max(self._last_transfer, number)
                ordered_at = issued if call.awaited_at is None else call.awaited_at
                self._overlapped = max(self._overlapped, ordered_at)
            else:
                unfinished.append(call)
        return unfinished

    def _without_transfers(
        self, found: Progress, row: Counters, baseline: int, issued: int
    ) -> None:
        enqueued, completed = row.enqueued - baseline, max(row.completed - baseline, 0)
        found.completed = completed
        if completed >= enqueued:
            # What stays counted and not enqueued is in a graph, or its host waits to connect.
            if issued == self._idle_count:
                self._settled = issued
            self._idle_count = issued
            return
        position = min(max(completed, self._settled) + 1, enqueued)
        has_begun = row.started - baseline >= position if self._is_timed else None
        found.collective = Unfinished(position, self._idle_at, True, has_begun)

    def _beside_transfers(self, found: Progress, row: Counters, baseline: int, issued: int) -> None:
        """Only the collectives after the last transfer that has completed can be judged."""
        completed = row.completed - baseline
        is_of_a_collective = self._overlapped < completed <= issued
        if is_of_a_collective and row.completed != self._last_transfer:
            found.completed = completed
        position = (completed if is_of_a_collective else self._overlapped) + 1
        is_enqueued = row.enqueued - baseline == issued or bool(found.transfers)
        if position <= issued and is_enqueued:
            found.collective = Unfinished(position, self._idle_at, may_be_stale=True)

    def _after_transfers(self, found: Progress, row: Counters, group: Group, issued: int) -> None:
        """Without futures, as on torch 2.5, each transfer that was waited on may have completed."""
        if group.unawaited_transfers == 0:
            self._overlapped, self._last_transfer = group.transfer_awaited_at, self._transfer_works
            self._beside_transfers(found, row, group.baseline, issued)


class Nccl2(Nccl):
    """The recorder of the newer NCCL backend.

    Its counters are not filed under a name, so a group finds its own by its latest calls.
    """

    def __init__(self, traits: Traits, process_group: Any, has_other_backends: bool) -> None:
        super().__init__(traits)
        self._name = groups.name_of(process_group) or process_group.group_name
        self._has_other_backends = has_other_backends
        self._standing: dict[str, tuple[int, float]] = {}
        self._listed: tuple[dict[str, Counters], set[int]] | None = None

    def progress(self, group: Group, issued: int, records: Records) -> Progress:
        latest, now = set(group.op_ids), records.now
        rows = {
            k: r for k, r in records.counters(self._traits.recorder).items() if r.enqueued in latest
        }
        # The group's other backend writes to the same counters.
        busy = {
            k: r for k, r in rows.items() if r.enqueued != r.completed or self._has_other_backends
        }
        self._standing = {key: self._standing_since(key, row, now) for key, row in busy.items()}
        if not busy:
            return Progress(issued, knows_transfers=True) if rows else Progress()
        if all(now - since < _STANDING for _, since in self._standing.values()):
            return Progress(is_undecided=any(r.enqueued > r.completed + 1 for r in busy.values()))
        if self._listed is None or self._listed[0] != rows:
            entries = records.active(self._traits.recorder)
            self._listed = (
                rows,
                {e.op_id for e in entries if e.group == self._name and not e.is_retired},
            )
        return self._judge(group, issued, self._listed[1], now)

    def _standing_since(self, key: str, row: Counters, now: float) -> tuple[int, float]:
        before = self._standing.get(key)
        return before if before and before[0] == row.completed else (row.completed, now)

    def _judge(self, group: Group, issued: int, active: set[int], now: float) -> Progress:
        calls = (
            [c for c in group.logged() if c.op_id in active and c.state != RAISED] if active else []
        )
        oldest = next((call for call in calls if call.position), None)
        found = Progress(oldest.position - 1 if oldest else issued)
        # A call that has not returned is blocked on the host, or has failed in C++.
        known = [call for call in calls if call.state != ISSUING and now - call.since >= _LAG]
        if collective := next((call for call in known if call.position), None):
            found.collective = Unfinished(collective.position)
        found.is_undecided = len(calls) > 1 and not known
        found.transfers = [call for call in known if call.is_transfer]
        found.knows_transfers = not any(c.is_transfer and c not in known for c in calls)
        return found


def source_for(group: Group, process_group: Any) -> ProgressSource:
    """The best source that this group's backend offers."""
    traits = group.traits
    if traits.recorder == flight_recorder.GLOO and traits.records_completions:
        return Gloo(process_group)
    if traits.recorder in ("", flight_recorder.GLOO):
        return ProgressSource()
    if not traits.records_completions:
        return Nccl(traits)
    if traits.recorder == flight_recorder.CLASSIC:
        return ClassicNccl(traits, process_group)
    return Nccl2(traits, process_group, has_other_backends=not group.nccl_only)
