"""What this rank knows about one process group, and about one call on it."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict, deque
from types import FrameType
from typing import Any, Callable, Iterator, Sequence

from ..._base.frames import Frame
from ..._base.ranks import pack_ranks
from ..._core import channels
from ..._core.snapshot import POINT_TO_POINT, Construction, Position, semantics_of
from ..._core.state import Count
from ..._system.boxes.blackbox import ISSUED, RETURNED, WAITING
from ..._system.torch import cuda, groups, nccl_backend
from ..._system.torch.traits import Traits, traits_of
from .sites import CallSite, Routes
from .skips import Skips
from .transfer_counts import TransferCounts

_MOST_FIRSTS = 32
_MOST_SITES = 1024
#: A host runs ahead until CUDA's queue of about this many launches is full.
_LOGGED_ON_DEVICE, _LOGGED_ON_HOST = 1024, 256


class Group:
    """Owns one group's counts and latest calls. The script's threads write, the watchdog reads."""

    # Slots for what every collective uses. Python looks the many others up in a dict.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "baseline",
        "calls",
        "checkpoints",
        "comparable",
        "cpu_part",
        "digest",
        "finished",
        "last_call",
        "log",
        "need_hooks",
        "op_ids",
        "read_counter",
        "routes",
        "tie",
        "waits_on_host",
    )

    def __init__(self, name: str, members: Sequence[int], timeout: float | None) -> None:
        #: The name is the same on every member.
        self.name = name
        self.members = list(members)
        self.timeout = timeout
        self.backend = "?"
        self.nccl_only = False
        #: In a group of several backends, gloo's calls pair up on their own, so they are kept as
        #: a group of their own. torch's count for the whole group is then of no use.
        self.cpu_part: Group | None = None
        #: False for a group that is the `cpu_part` of another.
        self.is_whole = True
        #: Whether a call has completed when its wait returns.
        self.waits_on_host = True
        self.traits = Traits()
        #: Called once, when the next call is described and before it is issued.
        self.before_next_call: Callable[[], None] | None = None
        #: Called with the sends and receives that have been issued as one work, and that work.
        self.on_transfers_issued: Callable[[list[OpenCall], Any], None] = lambda calls, work: None
        #: The latest calls that a device carries out; on the host, those that C++ has issued.
        #: Read it through `logged`.
        self.log: deque[OpenCall] = deque(maxlen=_LOGGED_ON_HOST)
        #: Whether torch's hooks report the calls from C++.
        self.has_hooks = False
        #: The numbers that those hooks gave the latest calls.
        self.op_ids: deque[int] = deque(maxlen=8)
        self.native_in_progress: dict[int, OpenCall] = {}
        self.set_hooks: Callable[[bool], None] = lambda are_on: None
        #: How many calls those hooks have shown that are neither Python's nor DDP's buckets.
        self.other_native_calls = 0
        #: While the hooks are off: what must be called before any other call than DDP's buckets.
        self.need_hooks: Callable[[], None] | None = None
        #: During a backward pass without hooks: gets the count, to bring the log up to date.
        self.on_count: Callable[[int], None] | None = None
        #: The sends and receives of a batch that is being put together, and the count before it.
        self.batch: tuple[list[OpenCall], int] | None = None
        #: The sends and receives that nobody has waited on, and the count at the latest such wait.
        self.unawaited_transfers = self.transfer_awaited_at = 0
        #: Seconds that torch has added to the timeout, until a call past that position completes.
        self.extension = 0.0, 0
        self.is_aborted = False
        #: Whether safedist has closed its connections, so that every call on it fails.
        self.is_closed = False
        #: The latest DDP step whose backward pass the backend has failed, and the progress then.
        self.failed_step, self.progress_at_failure = -1, 0
        #: The GPU on which the script has used it.
        self.gpu: int | None = None
        #: The collectives that Python has issued, and the DDP steps that have begun.
        self.calls = self.steps = 0
        self.skips = Skips()
        #: Where torch's counter stood when the latest DDP step began.
        self.step_start = 0
        #: Collectives from C++ at the end of the latest DDP forward, until the next begins.
        self.unseen_after_forward: int | None = None
        self.step_began_at = 0.0
        #: The backward passes that have begun to reduce a DDP step's gradients.
        self.backward_passes = 0
        #: The position of the first collective of the latest such pass.
        self.backward_start = 0
        #: How many waits have returned.
        self.finished = 0
        #: The latest collective, or None if a DDP step came after it.
        self.last_call: Any = None
        #: Two calls that were given one position, until the first of them returns.
        self.tie: tuple[OpenCall, OpenCall] | None = None
        #: Whether torch may have taken some calls in another order than they were recorded in.
        self.may_be_reordered = False
        #: Whether torch's counter can be compared with the other members'.
        self.comparable = False
        #: Whether the counter gives each collective a position, and whether all members agree.
        #: In a group of several backends, that holds for the device's calls alone.
        self.is_counted = self.shares_positions = False
        #: Whether the members may rightly make different calls, as under DDP's join().
        self.irregular = False
        #: Whether the members may have begun to count at different calls.
        self.skewed = False
        #: None where sends and receives cannot be paired by counting.
        self.transfers: TransferCounts | None = TransferCounts()
        #: A digest of all signatures so far.
        self.digest = 0
        #: Earlier digests, sparser with their age: a call's number, its position, and the digest.
        self.checkpoints: dict[int, tuple[int, int, int]] = {}
        #: The call at which each of the latest new signatures was first seen.
        self.firsts: dict[str, tuple[int, Frame | None]] = {}
        self.sites: dict[tuple[Any, ...], CallSite] = {}
        #: The hot path's cheaper way to those sites.
        self.routes = Routes()
        #: By the number of a stack, how many calls it has made. Its sites share the list.
        self.tallies: defaultdict[int, list[int]] = defaultdict(lambda: [0])
        #: Whether a thread has ever gone on from a collective without waiting for it.
        self.has_gone_ahead = False
        self.construction: Construction | None = None
        #: The part of torch's counter that is not this group's collectives.
        self.baseline = 0
        #: Reads torch's counter from torch's object for the group.
        self.count: Callable[[Any], int | None] = groups.sequence_number
        #: Reads that counter at less cost, for as long as the group is `comparable`.
        self.read_counter: Callable[[Any], Any] = groups.sequence_number
        self._packed = pack_ranks(members)
        # Weak, because old torch closes a group's connections only when the object dies.
        self._process_group: Callable[[], Any] = lambda: None
        self._timeout_at_start: float | None = None
        self._counter = self._uncounted_calls = 0
        self._is_listed = True

    @property
    def is_destroyed(self) -> bool:
        return self.is_aborted or (self.backend != "?" and not self._is_listed)

    @property
    def latest_counter(self) -> int:
        """What `counter` has returned last. It reads nothing from torch."""
        return self._counter

    @property
    def parts(self) -> list[Group]:
        return [self] if self.cpu_part is None else [self, self.cpu_part]

    def part_for(self, is_on_cpu: bool) -> Group:
        return self.cpu_part if is_on_cpu and self.cpu_part else self

    def member(self, index: int) -> int | None:
        """A member's global rank. None for an index that torch is going to refuse."""
        return self.members[index] if 0 <= index < len(self.members) else None

    def attach(self, process_group: Any, on_death: Callable[[object], object]) -> None:
        backends = groups.backends_of(process_group)
        self.backend = "nccl" if "nccl" in backends else "+".join(sorted(backends))
        self.nccl_only = backends == {"nccl"}
        self.waits_on_host = semantics_of(self.backend).wait_means_done
        self.traits = traits_of(process_group, backends)
        self.log = deque(maxlen=_LOGGED_ON_HOST if self.waits_on_host else _LOGGED_ON_DEVICE)
        self._timeout_at_start = groups.timeout_in_force(process_group)
        is_mixed = "nccl" in backends and len(backends) > 1
        self.count = nccl_backend.sequence_number if is_mixed else groups.sequence_number
        number = self.count(process_group)
        self.baseline = number or 0
        # Only one of several backends is counted.
        self.comparable = number is not None and len(backends) == 1
        self.is_counted = self.shares_positions = self.comparable or (
            is_mixed and number is not None
        )
        self.read_counter = groups.counter_reader(process_group) if self.comparable else self.count
        self._process_group = weakref.ref(process_group, on_death)
        self._is_listed = True
        if "gloo" in backends and len(backends) > 1:
            self.cpu_part = Group(f"the CPU part of {self.name}", self.members, self.timeout)
            self.cpu_part._attach_cpu_backend(process_group)

    def _attach_cpu_backend(self, process_group: Any) -> None:
        self.backend, self.traits, self.is_whole = "gloo", Traits(raises_errors=True), False
        self._timeout_at_start = groups.timeout_in_force(process_group)
        self.count = self.read_counter = groups.sequence_number_on_cpu
        number = self.count(process_group)
        self.baseline = number or 0
        self.comparable = self.is_counted = self.shares_positions = number is not None
        self._process_group = weakref.ref(process_group)

    @contextlib.contextmanager
    def borrowed(self, keep: list[Any]) -> Iterator[Any]:
        """Yield torch's object for the group, or None once that is destroyed.

        A group that was destroyed meanwhile is put in `keep`: if the watchdog dropped the last
        reference, NCCL's teardown would run on its thread.
        """
        process_group = self._process_group()
        self._is_listed = process_group is not None and groups.is_registered(process_group)
        try:
            yield process_group if self._is_listed else None
        finally:
            if self._is_listed and not groups.is_registered(process_group):
                keep.append(process_group)

    def counter(self, keep: list[Any]) -> int:
        """Collectives issued so far, DDP's included."""
        with self.borrowed(keep) as process_group:
            baseline = self.baseline
            number = None if process_group is None else self.count(process_group)
            if number is not None and not self._uncounted_calls and baseline == self.baseline:
                self._counter = number - baseline
        counter, on_count = self._counter, self.on_count
        if on_count is not None:
            on_count(counter)
        return counter

    def counter_in_use(self) -> int:
        """As `counter`, for a thread of the script's, which may be the one to drop the group."""
        process_group, baseline = self._process_group(), self.baseline
        if process_group is not None and self._is_listed:
            try:
                number = self.read_counter(process_group)
            except RuntimeError:  # a backend that has been shut down may refuse
                number = None
            if number is not None and not self._uncounted_calls and baseline == self.baseline:
                self._counter = number - baseline
        return self._counter

    def logged(self) -> list[OpenCall]:
        """The latest calls of the log, oldest first."""
        calls: list[OpenCall] = []
        for entry in reversed(self.log.copy()):
            calls += reversed(entry.as_calls())
            if len(calls) >= _LOGGED_ON_DEVICE:
                break
        return calls[::-1]

    def next_position(self) -> int:
        """The position of the next collective. Only for a thread that is using the group."""
        return (self.count(self._process_group()) or 0) - self.baseline + 1

    def note_gpu(self, gpu: int) -> None:
        cuda.learn_uuid(gpu)
        self.gpu = gpu

    def note_constructor(self, number: int) -> None:
        counter = self.next_position() - 1 if self.comparable else None
        self.construction = Construction(number, self.calls, counter)

    def give_up_counting(self) -> None:
        """Stop trusting torch's counter, which has taken in calls that only some members make."""
        self.comparable = self.is_counted = self.shares_positions = False

    def stop_counting(self) -> tuple[int, int]:
        """Begin a call that only some members make, which torch may count all the same."""
        before = self.count(self._process_group()) or 0
        if not self._uncounted_calls:
            self._counter = before - self.baseline
        self._uncounted_calls += 1
        if self._uncounted_calls > 1:
            self.give_up_counting()
        return before, self.calls + self.steps

    def resume_counting(self, stopped_at: tuple[int, int]) -> None:
        """End the call that `stop_counting` began, and leave it out of the count."""
        self.baseline += (self.count(self._process_group()) or 0) - stopped_at[0]
        self._uncounted_calls -= 1
        # What another thread issued meanwhile has gone into the baseline too.
        if stopped_at[1] != self.calls + self.steps:
            self.give_up_counting()

    def count_transfer(self, op: str, peer: int | None, tag: object) -> tuple[int, int]:
        """Returns the tag that pairs this send or recv, and which one it is of its channel."""
        backend = semantics_of(self.backend)
        if not backend.pairs_in_order or not isinstance(tag, int):
            self.transfers = None
        if self.transfers is None or not isinstance(tag, int):
            return 0, 0
        tag = tag if backend.pairs_by_tag else 0
        return tag, self.transfers.count(op, peer, tag)

    def add_site(
        self, key: tuple[Any, ...], op: str, frame: FrameType | None, **facts: Any
    ) -> CallSite:
        """Make a call site, and keep it under `key`, which begins with the number of its stack.

        `frame` is the script's own frame in that stack.
        """
        if (prepare := self.before_next_call) is not None:
            self.before_next_call = None
            prepare()
        if max(len(self.sites), self.routes.size) >= _MOST_SITES:
            self.sites.clear()
            self.routes = Routes()
        stack = key[0]
        site = CallSite(op, self.name, frame, stack=stack, tally=self.tallies[stack], **facts)
        if stack:
            self.sites[key] = site
        return site

    def note_signature(self, site: CallSite) -> None:
        if site.signature not in self.firsts:
            kept = list(self.firsts.items())[1 - _MOST_FIRSTS :]
            self.firsts = {**dict(kept), site.signature: (self.calls + 1, site.frame)}

    def timeout_now(self) -> float | None:
        """The group's timeout, or the one that the script has set on it since."""
        in_force = groups.timeout_in_force(self._process_group())
        return self.timeout if in_force in (None, self._timeout_at_start) else in_force

    @property
    def compares_calls(self) -> bool:
        """Whether every member makes the same calls from Python, and has counted them all."""
        return not (self.skewed or self.irregular)

    @property
    def has_awaited_all(self) -> bool:
        """Whether none of this rank's collectives can still be under way in the background."""
        return not self.has_gone_ahead and getattr(self.last_call, "state", 0) != ISSUED

    def position(self, counter: int) -> Position:
        """This rank's counts on the group, as a snapshot has them."""
        at = Position(self._packed, self.backend, self.calls, self.steps, self.timeout)
        at.skipped, at.first_skipped = self.skips.count_and_first_step()
        at.irregular, at.construction = self.irregular, self.construction
        if (transfers := self.transfers) is not None:
            at.issued, at.unlisted_transfers = transfers.bounds()
        if self.shares_positions and not self.skewed:
            # The counter of a destroyed group was read some time before its end.
            at.issued[channels.COLLECTIVES] = Count(counter, counter if self._is_listed else None)
        if self.compares_calls:
            at.issued[channels.CALLS] = Count.exactly(self.calls)
            at.issued[channels.BACKWARD_PASSES] = Count.exactly(self.backward_passes)
        return at


def no_work() -> None:
    return None


class OpenCall:
    """One call, from its issue to the end of its wait. Only the script's threads write it.

    Its maker sets the attributes, since __init__ would cost every collective a call.
    Those that every collective sets have no default, which would make Python slower at them.
    """

    group: Group
    site: CallSite
    #: Its place among all of this rank's entries in the black box.
    index: int
    #: Its place among the group's collectives from Python, or among the waits of its meeting.
    number: int
    #: Its place among all of the group's collectives, those from C++ included. 0 if unknown.
    position: int
    #: Where in the ring a collective is written. 0 for any other call.
    slot: int
    #: Its place among the calls from its stack.
    count: int
    state: int
    since: float
    thread: int
    options: Any
    #: A weak reference, as a Work keeps its tensors alive. Only the script's threads follow it.
    work: Any
    #: A timeout for this wait alone; 0 where torch enforces it and the script expects that.
    limit: float | None = None
    #: What `Group.stop_counting` has returned for it, until counting is resumed.
    stopped_at: tuple[int, int] | None = None
    #: The tag and the ordinal of a send or recv.
    transfer = (0, 0)
    #: When the script last polled it in vain, or 0.
    polled = 0.0
    has_future = False

    # The rest is for calls that a device carries out.
    is_logged = False
    #: The number that torch's hooks gave it.
    op_id = -1
    #: torch's count when the call returned, where one call can be several collectives.
    last_position = 0
    #: The sends and receives that were issued together with it, as one work.
    batch: list[OpenCall] | None = None
    #: The group's count of collectives when the script waited on this send or recv.
    awaited_at: int | None = None
    #: Whether torch waits on its future, as it does for DDP's communication hooks.
    is_chained = False
    #: Whether only a counter has shown it, so that its time is that of a look.
    is_estimated = False

    def as_calls(self) -> Sequence[OpenCall]:
        """An entry of a group's log may stand for several."""
        return (self,)

    @property
    def is_transfer(self) -> bool:
        return self.site.op in POINT_TO_POINT

    @property
    def is_awaited(self) -> bool:
        """Whether what the script does next on the device has to wait for it."""
        call = self.batch[-1] if self.batch else self
        return call.state in (WAITING, RETURNED) or call.is_chained or call.has_future

    @property
    def has_returned(self) -> bool:
        """Whether torch has taken the call, though it may not have completed."""
        return self.work is not no_work


class NativeCall(OpenCall):
    """A collective that C++ has issued."""

    index = number = slot = count = 0
    state, options, work = RETURNED, None, staticmethod(no_work)

    def __init__(
        self, group: Group, site: CallSite, position: int, thread: int, since: float
    ) -> None:
        self.group = group
        self.site = site
        self.position = position
        self.thread = thread
        self.since = since
