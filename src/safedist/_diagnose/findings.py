"""What a diagnosis can find: one class for each situation. `_report` has the words for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Iterable, Mapping, Sequence

from .._ranks import minority
from .._state import kinds
from .._state.snapshot import Snapshot, Wait
from .divergence import Explanation
from .holdups import Holdup, LockCycle
from .mismatch import Mismatch
from .mistakes import StalledLoader, UnusedParameters


@dataclass(frozen=True)
class Finding:
    """What is wrong with a job. Unless a subclass says otherwise, nobody is blamed."""

    kind = kinds.UNKNOWN
    #: Whether the culprits are waiting too.
    culprits_wait = False

    @property
    def culprits(self) -> list[int]:
        return []

    @property
    def suspects(self) -> list[int]:
        """The ranks to look at first, where none is blamed."""
        return []


@dataclass(frozen=True)
class Fault(Finding):
    """Something has happened to `ranks`, and they are the culprits."""

    ranks: Sequence[Snapshot]

    @property
    def culprits(self) -> list[int]:
        return numbers(self.ranks)


@dataclass(frozen=True)
class Crashed(Fault):
    """They ended on an exception of their own."""

    kind = kinds.RANK_CRASHED
    world_size: int
    mistake: UnusedParameters | None


@dataclass(frozen=True)
class Died(Fault):
    """Their processes are gone, and they raised nothing."""

    kind = kinds.RANK_DIED
    waiters: Collection[int]


@dataclass(frozen=True)
class DeviceFailed(Fault):
    """torch found an error on their own GPUs."""

    kind = kinds.RANK_DIED
    waiters: Collection[int]


@dataclass(frozen=True)
class Vanished(Fault):
    """They share a host that is silent, and connections have closed."""

    kind = kinds.RANK_DIED
    waiters: Collection[int]


@dataclass(frozen=True)
class StoreHostDied(Fault):
    """The store went away, and one rank would have taken it along."""

    kind = kinds.RANK_DIED


@dataclass(frozen=True)
class Stuck(Fault):
    """They answer, and do not come to the call in which the others wait."""

    waits: Mapping[int, Wait]
    loader: StalledLoader | None
    #: What the first of them is stuck on, and a lock of theirs for which a late rank waits.
    holdup: Holdup | None = None
    awaited_lock: Holdup | None = None
    #: With a cycle it is a deadlock, and they are the ranks that wait with the lock in hand.
    cycle: LockCycle | None = None
    kind: str = kinds.RANK_STUCK
    culprits_wait: bool = False


@dataclass(frozen=True)
class IdleTooLong(Stuck):
    """The timeout has not come, but they have been idle for the stall timeout."""


@dataclass(frozen=True)
class NoProgress(Finding):
    """All `ranks` that are left have been idle for the stall timeout."""

    kind = kinds.NO_PROGRESS
    ranks: Sequence[Snapshot]
    world_size: int
    #: What the first of them is stuck on.
    loader: StalledLoader | None
    holdup: Holdup | None

    @property
    def suspects(self) -> list[int]:
        return numbers(self.ranks)


@dataclass(frozen=True)
class StuckGpu(Fault):
    """The first of them has issued `call`, and its GPU has not begun it."""

    kind = kinds.RANK_STUCK
    waits: Mapping[int, Wait]
    call: Wait


@dataclass(frozen=True)
class Frozen(Fault):
    """They are waited for, and do not answer."""

    kind = kinds.RANK_FROZEN
    waits: Mapping[int, Wait]


@dataclass(frozen=True)
class Divergence(Finding):
    """The ranks took different paths. Unless a branch sets some apart, the minority is blamed."""

    culprits_wait = True
    #: The ranks on each path.
    sides: Sequence[Collection[int]]
    why: Explanation

    @property
    def culprits(self) -> list[int]:
        return sorted(self.why.set_apart) or minority(self.sides)


@dataclass(frozen=True)
class BlockedInHandler(Fault):
    """They have raised an exception, and its handler waits in a call that others do not make."""

    kind = kinds.RANK_CRASHED
    culprits_wait = True


@dataclass(frozen=True)
class LeftBehind(Divergence):
    """A branch has led the first side into a call, and the second has finished without it."""

    kind = kinds.COLLECTIVE_MISMATCH
    call: Wait


@dataclass(frozen=True)
class Exited(Divergence):
    """`ranks` left of their own accord while others needed them, and are blamed however many."""

    kind = kinds.RANK_EXITED
    culprits_wait = False
    ranks: Sequence[Snapshot]
    waiters: Collection[int]

    @property
    def culprits(self) -> list[int]:
        return numbers(self.ranks)


@dataclass(frozen=True)
class Mismatched(Divergence):
    """The sides issued different calls at one place of a group."""

    kind = kinds.COLLECTIVE_MISMATCH
    mismatch: Mismatch
    states: Mapping[int, Snapshot]


@dataclass(frozen=True)
class Deadlocked(Divergence):
    """Each step of the cycle waits for some rank of the next."""

    kind = kinds.DEADLOCK
    cycle: Sequence[Mapping[int, Wait]]
    states: Mapping[int, Snapshot]
    #: Where it is only likely: a rank, and the thread of it that could still break the cycle.
    helper: tuple[int, str] | None = None


@dataclass(frozen=True)
class CrossedGroups(Divergence):
    """Two sides gave their GPUs the calls of two groups in opposite order."""

    kind = kinds.DEADLOCK


@dataclass(frozen=True)
class Stopped(Finding):
    """A signal from outside ended `ranks`, perhaps while `waits` were held up by `late`."""

    kind = kinds.TERMINATED
    ranks: Sequence[Snapshot]
    world_size: int
    late: list[int]
    waits: Mapping[int, Wait]

    @property
    def suspects(self) -> list[int]:
        return self.late


@dataclass(frozen=True)
class Killed(Stopped):
    """They had no time to note the signal, so only their black boxes tell."""


@dataclass(frozen=True)
class TransportStall(Finding):
    """Every member has entered the same call, and it does not complete."""

    kind = kinds.TRANSPORT_STALL
    waits: Mapping[int, Wait]


@dataclass(frozen=True)
class TransportNeverWorked(TransportStall):
    """That call is the job's first."""


@dataclass(frozen=True)
class ConstructorFailed(Finding):
    """The models match, and DDP's constructor could not communicate on `ranks`."""

    kind = kinds.TRANSPORT_STALL
    ranks: Sequence[Snapshot]


@dataclass(frozen=True)
class NoGpuHasBegun(Finding):
    """Every member has issued the call, and all GPUs are still in earlier work."""

    waits: Mapping[int, Wait]


@dataclass(frozen=True)
class UnrecordedWait(Finding):
    """The `late` ranks wait too, for nobody that is known. The `free` ones wait for nobody."""

    late: Sequence[Snapshot]
    free: Sequence[Snapshot]
    waits: Mapping[int, Wait]

    @property
    def suspects(self) -> list[int]:
        return [*numbers(self.free), *numbers(self.late)]


@dataclass(frozen=True)
class StillInEarlierCall(Finding):
    """Some ranks are still in a call that others, which now wait for them, have got through."""

    behind: Mapping[int, Wait]
    waits: Mapping[int, Wait]

    @property
    def suspects(self) -> list[int]:
        return sorted(self.behind)


@dataclass(frozen=True)
class Unexplained(Finding):
    """No rule applies. The `silent` ranks did not answer."""

    silent: Sequence[Snapshot]
    is_store_lost: bool

    @property
    def suspects(self) -> list[int]:
        return numbers(self.silent)


@dataclass(frozen=True)
class UnexplainedHang(Unexplained):
    """`waits` have outlasted their timeout."""

    waits: Mapping[int, Wait]


@dataclass(frozen=True)
class UnexplainedError(Unexplained):
    """The backend raised or aborted on the `victims`."""

    victims: Sequence[Snapshot]


def numbers(ranks: Iterable[Snapshot]) -> list[int]:
    return sorted(snapshot.rank for snapshot in ranks)
