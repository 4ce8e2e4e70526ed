"""What is known about one rank at one moment.

The names of the fields are the format of reports, black boxes and `safedist status`.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Dict, List, Optional

from .._base.codec import to_plain
from .._base.frames import Frame
from . import channels
from .evidence.model import Entry
from .evidence.obstacle import Obstacle
from .evidence.pace import StepTime
from .evidence.signs import Sign
from .evidence.trail import Trail
from .evidence.training import BadLoss, GpuUse, LightningLoop, Saved
from .state import Count, Need

#: The name of the default group.
WORLD = "world"

# Values of `op` that name no function of torch's.
DDP_STEP = "DDP step"
#: These two are only on trails: the backward pass of a step, and one that left parameters out.
BACKWARD, UNFINISHED_BACKWARD = "backward", "unfinished backward"
DDP_CONSTRUCTOR = "DDP's constructor"
DDP_BACKWARD = "DDP's gradient all_reduce"
DDP_FORWARD = "DDP's buffer broadcast"
#: The same function of torch's, where FSDP or another wrapper calls it.
MODULE_STATES = "broadcast of a module's state"
COALESCED_BROADCASTS = (DDP_FORWARD, MODULE_STATES)
UNNAMED = "a collective"
END_OF_FORWARD = "the end of DDP's forward"
TIMED_BARRIER = "barrier(timeout)"
MAIN_FIRST = "main_first"
END_OF_MAIN_FIRST = "the end of main_first"
POINT_TO_POINT = ("send", "recv")

#: A value of `Error.echo`: torch has found an error on the rank's own GPU.
OWN_DEVICE = "device"
#: A value of `Snapshot.signal`, in place of a signal's name.
REGROUPING = "the agent, for a change of nodes"

# Values of `Snapshot.activity`.
LOADING = "waiting for a DataLoader batch"
# Waits for other ranks, of which it is not known for which.
IN_FUTURE = "waiting for a future"
IN_STORE = "waiting for a key of torch's store"
IN_UNRECORDED = "waiting in a call that safedist has no record of"
ON_OWN_CHANNEL = "waiting on a queue, pipe, socket or lock that another rank may serve"
POLLING = "polling for a file or a flag that another rank may write"
UNRECORDED_WAITS = (IN_FUTURE, IN_STORE, IN_UNRECORDED, ON_OWN_CHANNEL, POLLING)
# Activities in a job that runs without safedist.
NO_DUMP = "left no dump"
UNREAD_DUMP = "left a dump that cannot be read"
MOVING, ASLEEP, STOPPED = "running", "asleep", "stopped"
IN_NATIVE_CALL = "asleep in native code"
MAY_WAIT_FOR_GPU = "in native code, which may be waiting for its GPU"

# Values of `Call.via`: on whose behalf a call was made, where that explains a mistake.
EVALUATION = "evaluation"
JOIN = "join"
IN_STEP = "a training step"
LOGGING = "Lightning's logging"
SYNC_BATCH_NORM = "SyncBatchNorm"

#: These operations cannot finish anywhere until every member has issued them, on any backend.
_NEEDS_EVERYONE = ("all_reduce", "all_gather", "reduce_scatter", "barrier")


class Presence(str, Enum):
    """How a snapshot was obtained."""

    LIVE = "live"  # the rank answered, or left this as its final state
    SILENT = "silent"  # it did not answer; whatever is known comes from its black box
    DEAD = "dead"  # a neighbour saw that its process is gone
    UNSEEN = "unseen"  # there was no way to ask, so its silence means nothing


class Phase(str, Enum):
    """How far a rank has come on its way out of the job."""

    RUNNING = "running"
    LEAVING = "leaving"  # inside destroy_process_group, where its collectives can still hold it
    LEFT = "left"  # destroyed its process group, and still runs
    EXITED = "exited"
    CRASHED = "crashed"  # ended on an exception of its own
    TERMINATED = "terminated"
    FAILED = "failed"  # ended because of a fault elsewhere


class Evidence(str, Enum):
    """How sure a rank is that it waits."""

    BLOCKED = "blocked"  # a thread is inside the call
    STALLED = "stalled"  # it has stood still inside torch since the call, or its GPU has
    ISSUED = "issued"  # it issued a collective, and nothing more is known
    BROKEN = "broken"  # it waited until the backend raised


@dataclass(frozen=True)
class Semantics:
    """How a backend pairs and completes calls. The defaults, for an unknown one, assume nothing."""

    #: False where the host runs ahead of a device, so that a returned call is only issued.
    wait_means_done: bool = False
    #: False where small sends and rooted collectives can finish with no receiver.
    send_needs_receiver: bool = False
    #: Whether sends and receives pair up in the order of their issue, and whether tag by tag.
    pairs_in_order: bool = False
    pairs_by_tag: bool = False
    #: Whether two different operations at one position are known never to complete.
    never_pairs_operations: bool = False
    #: Whether it aborts the process on a message of the wrong size, whoever is at fault.
    aborts_on_mismatch: bool = False


_KNOWN = {
    "gloo": Semantics(
        wait_means_done=True,
        send_needs_receiver=True,
        pairs_in_order=True,
        pairs_by_tag=True,
        never_pairs_operations=True,
        aborts_on_mismatch=True,
    ),
    "nccl": Semantics(pairs_in_order=True),
}
_CAUTIOUS = Semantics()


def semantics_of(backend: str) -> Semantics:
    return _KNOWN.get(backend, _CAUTIOUS)


@dataclass
class Announcement:
    """Something for every node to print. Its `kind` and `text` become a `Notice`."""

    #: Each topic is printed once.
    topic: str
    kind: str
    text: str
    #: The same as data, for the log in JSON.
    fields: Dict[str, Any] = field(default_factory=dict)
    #: The ranks whose machines the round looks at, to add what slows them down.
    slow_ranks: str = ""


@dataclass
class Construction:
    """A group's counts at the moment that a rank entered DDP's constructor."""

    #: How many times the rank has entered DDP's constructor on this group.
    number: int
    calls: int
    counter: Optional[int] = None


@dataclass
class Position:
    """How far a rank has come on one group. `Call.position` is something else: one call's place."""

    members: str
    backend: str
    #: Collectives issued from Python.
    calls: int = 0
    #: DDP steps begun.
    steps: int = 0
    timeout: Optional[float] = None
    #: Bounds on its calls, by channel. It lacks the channels on which ranks cannot be compared.
    issued: Dict[str, Count] = field(default_factory=dict)
    #: The bounds for each channel of sends or receives that `issued` lacks.
    unlisted_transfers: Count = field(default_factory=Count)
    #: The backward passes that it has skipped under DDP, and the step of the first.
    skipped: int = 0
    first_skipped: int = 0
    #: Whether the members may rightly make different calls, as under DDP's join().
    irregular: bool = False
    #: The latest collectives, as `history.pack` writes them.
    recent: str = ""
    #: Orders this rank's groups by their latest collectives.
    last_used: int = 0
    #: As `recent`, the collectives around the awaited one, with those that C++ has issued.
    nearby: str = ""
    #: Whether its latest call came from a thread that goes on without the trainer.
    is_used_in_background: bool = False
    #: The group's counts when this rank last entered DDP's constructor.
    construction: Optional[Construction] = None

    @property
    def semantics(self) -> Semantics:
        return semantics_of(self.backend)

    @property
    def has_positions(self) -> bool:
        """Whether each collective has a place in an order that all members share."""
        return channels.COLLECTIVES in self.issued

    @property
    def collectives(self) -> Count:
        return self.count(channels.COLLECTIVES)

    def count(self, channel: str) -> Count:
        unlisted = self.unlisted_transfers if channels.is_of_transfers(channel) else Count()
        return self.issued.get(channel, unlisted)


@dataclass
class Call:
    """One entry of the black box's ring."""

    op: str
    group: str
    #: 0 for a send, a recv, and a collective that C++ has issued.
    number: int
    state: str
    seconds_ago: float
    detail: str = ""
    site: Optional[Frame] = None
    peer: Optional[int] = None
    meeting: str = ""
    #: Its place among all of the group's collectives, DDP's included; 0 if that is unknown.
    position: int = 0
    signature: str = ""
    via: str = ""
    #: A meeting's own timeout, where it is not the group's.
    timeout: Optional[float] = None


@dataclass
class Wait:
    """A call of one rank that has not completed, or may not have."""

    #: Stays the same for as long as this wait lasts.
    key: str
    group: str
    op: str
    evidence: Evidence
    seconds: float
    #: None where the script gave this wait a limit of its own, which torch enforces.
    timeout: Optional[float]
    number: int = 0
    detail: str = ""
    #: The user's own frames, innermost first.
    frames: List[Frame] = field(default_factory=list)
    #: The other end of a send or recv, or the one rank that a meeting waits for.
    peer: Optional[int] = None
    #: For a wait that is no collective, such as new_group: the tally that members must reach.
    meeting: str = ""
    #: What its peers must have issued. Empty where that is not known.
    needs: List[Need] = field(default_factory=list)
    #: For a call that can end without some members, those that the backend is known to need.
    needed: List[int] = field(default_factory=list)
    #: Whether the script can do nothing else until it ends: no polling, no limit, no guess.
    blocks_script: bool = False
    #: Whether the backend's own record says that it has not completed.
    is_unfinished: bool = False
    signature: str = ""
    #: Bounds on the position of the collective that holds it up.
    span: Count = field(default_factory=Count)
    #: For a send or recv: its tag, and which one it is of those with this peer and tag.
    tag: int = 0
    ordinal: int = 0
    #: Whether a device carries it out, while the host may run ahead.
    runs_on_device: bool = False
    #: Whether the backend's record can miss a completion, so that other members must bear it out.
    may_be_stale: bool = False
    #: False for an asynchronous call that the script has not waited on, and may never.
    is_awaited: bool = True
    #: Whether it was issued behind another call of this rank that has not completed.
    is_queued: bool = False
    #: Whether the GPU has come to it; None where torch does not say.
    has_begun: Optional[bool] = None
    #: Whether the waiting thread is not the trainer.
    in_background: bool = False
    #: Whether the trainer goes on meanwhile.
    trainer_continues: bool = False

    @property
    def has_expired(self) -> bool:
        return self.timeout is not None and self.seconds >= self.timeout

    @property
    def is_from_anyone(self) -> bool:
        """Whether it is a recv from any rank. Closing gloo's connections does not end that."""
        return self.op == "recv" and self.peer is None

    @property
    def is_more_than_issued(self) -> bool:
        """Whether anything shows that the call has not completed: a thread, or the backend."""
        return self.evidence != Evidence.ISSUED or self.is_unfinished

    @property
    def is_known_unfinished(self) -> bool:
        """Whether the rank is, or was until an error, surely held up in the call."""
        return self.evidence in (Evidence.BLOCKED, Evidence.BROKEN) or self.cannot_be_dropped

    @property
    def cannot_be_dropped(self) -> bool:
        """Whether the rank waits, and the script or the backend shows that the call is open."""
        return self.evidence != Evidence.ISSUED and (self.blocks_script or self.is_unfinished)


@dataclass
class Error:
    """An exception that a rank has raised."""

    headline: str
    traceback: str
    frames: List[Frame]
    #: For a backend's error, which only echoes a fault elsewhere: "closed", "timeout" or "other".
    #: `OWN_DEVICE` is no echo, unless a peer has gone first.
    echo: str = ""
    #: For an exception that a library raises on every rank: the ranks on which it arose.
    origins: List[int] = field(default_factory=list)
    #: What a DataLoader was fetching, such as "sample 7".
    samples: str = ""


@dataclass(frozen=True)
class Clues:
    """What advice is drawn from. It is looked for only once the job has failed."""

    #: The names of the parameters that DDP's latest backward pass left out.
    unused_parameters: List[str] = field(default_factory=list)
    #: Where each worker of a stalled loader is, and whether that names a line of the script.
    loader_workers: List[str] = field(default_factory=list)
    loader_line: bool = False
    #: Whether each worker that fetches a sample polls for a file or a flag.
    loader_polls: bool = False
    #: The uncaught exception that has most recently ended one of its threads.
    thread_error: Optional[Error] = None
    #: For a dead rank: its cgroup's out-of-memory kills since the job began, if they are counted.
    oom_kills: Optional[int] = None
    #: Its GPU, in words.
    gpu: str = ""
    lightning: Optional[LightningLoop] = None


@dataclass
class Snapshot:
    """One rank at one moment, as it told it or as its black box shows it."""

    rank: int
    host: str = "?"
    pid: int = 0
    presence: Presence = Presence.LIVE
    phase: Phase = Phase.RUNNING
    step: int = 0
    positions: Dict[str, Position] = field(default_factory=dict)
    #: How often it has come to each meeting, which is a wait on the store and no collective.
    meetings: Dict[str, int] = field(default_factory=dict)
    waits: List[Wait] = field(default_factory=list)
    #: Where the trainer is, or where the rank left: the user's own frames, innermost first.
    frames: List[Frame] = field(default_factory=list)
    #: What the trainer does, in words, such as `LOADING`.
    activity: str = ""
    error: Optional[Error] = None
    exit_code: Optional[int] = None
    #: The signal that ended it, where one was seen.
    signal: str = ""
    #: Its GPU, as its host names it, and what is amiss on that host.
    gpu: str = ""
    signs: List[Sign] = field(default_factory=list)
    #: False where SIGTERM would end it without a trace.
    notes_sigterm: bool = True
    #: Other threads that might yet issue a collective.
    helpers: List[str] = field(default_factory=list)
    #: Its latest calls of new_group, as "name=members", with "|" between them.
    made: str = ""
    clues: Clues = field(default_factory=Clues)
    threads: Dict[str, List[Frame]] = field(default_factory=dict)
    calls: List[Call] = field(default_factory=list)
    #: For people only: device, memory, versions, timeouts and variables.
    facts: Dict[str, Any] = field(default_factory=dict)
    #: The calls of each position's `nearby`, for their lines.
    nearby_calls: List[Call] = field(default_factory=list)
    #: The line of each other thread that runs the script's own code, by the thread's name.
    side_frames: Dict[str, Frame] = field(default_factory=dict)
    #: The exception in whose `except` or `finally` it has made its latest call.
    handling: Optional[Error] = None
    #: Its way through the script. Only a rank that has gone, or whose job has failed, gives it.
    trail: Optional[Trail] = None
    #: What holds up the trainer, where that is no other rank.
    obstacle: Optional[Obstacle] = None
    #: In seconds: for how long it has been idle, how long its steps usually take, and its limit.
    idle: float = 0.0
    usual_step: float = 0.0
    stall_timeout: Optional[float] = None
    #: With a stall timeout: for how long it has done no more than a wait can explain.
    quiet: float = 0.0
    #: With a stall timeout: how many ranks it knows to have ended. `idle` counts from the last.
    ends_heard_of: int = 0
    step_time: Optional[StepTime] = None
    #: What it has found out about the job, for every node to print.
    announcements: List[Announcement] = field(default_factory=list)
    #: Whether the process is gone, or no thread, atexit function or child of it is still at work.
    has_ended: bool = False
    #: Whether its process was killed between destroy_process_group and the end of its script.
    died_after_leaving: bool = False
    #: For a process that is gone: the seconds since its last sign of life. Its waits include them.
    dead_for: float = 0.0
    #: Measured once a hang is claimed: for how long nothing of the rank has done anything but wait.
    seconds_at_rest: float = 0.0
    #: What was last seen at work, such as "thread saver".
    at_work: str = ""
    #: Whether it has lately moved data to or from a file or a connection, as a save does.
    moves_data: bool = False
    #: Whether its script was seen to compute, poll or sleep, and so may go on by itself.
    runs_on: bool = False
    #: What is left of a sleep that is no mere poll, plus a moment for what follows a sleep or work.
    sleep_left: float = 0.0
    #: Whether none of that has been measured lately, as just after an error.
    is_unmeasured: bool = False
    #: Whether torch has noted an error for which it is going to abort this rank.
    is_to_be_aborted: bool = False
    #: The UUID of its GPU, or of the whole GPU of which it has a part.
    gpu_uuid: str = ""
    #: Followed after a GPU's fault: a time, as in `Sign.at`, after which its GPU has worked.
    gpu_worked_at: float = 0.0
    #: A loss that was not finite, if the latest optimizer step was on one.
    bad_loss: Optional[BadLoss] = None
    #: Where it has loaded a state before its first step, into an optimizer or a wrapped model.
    resumed_at: Optional[Frame] = None
    last_save: Optional[Saved] = None
    gpu_use: Optional[GpuUse] = None
    #: Once its job has failed: the parameters of each model under FSDP, by their group.
    sharded_models: Dict[str, List[List[Entry]]] = field(default_factory=dict)

    def issued(self, group: str, channel: str) -> Count:
        """Bounds on its calls on a channel. They say nothing for a group that it has not made."""
        at = self.positions.get(group)
        if meeting := channels.meeting_of(channel):
            return Count.exactly(self.meetings.get(meeting, 0)) if self.positions else Count()
        return at.count(channel) if at else Count()

    @property
    def gone(self) -> bool:
        """Whether it will never issue another collective."""
        return self.presence == Presence.DEAD or self.phase != Phase.RUNNING

    @property
    def has_left(self) -> bool:
        """Whether it has gone of its own accord."""
        return self.phase in (Phase.LEAVING, Phase.LEFT, Phase.EXITED)

    @property
    def has_faulty_gpu(self) -> bool:
        faults = (sign for sign in self.signs if sign.is_gpu_fault and self.uses_gpu_of(sign))
        return not all(map(self.has_worked_since, faults))

    def uses_gpu_of(self, sign: Sign) -> bool:
        return sign.is_about(self.gpu, self.gpu_uuid)

    def has_worked_since(self, sign: Sign) -> bool:
        """Whether this rank's GPU has gone on working after a sign on its host."""
        return 0 < sign.at <= self.gpu_worked_at

    @property
    def has_failed(self) -> bool:
        return (
            self.phase in (Phase.FAILED, Phase.CRASHED)
            or bool(self.exit_code)
            or self.presence == Presence.DEAD
        )

    @property
    def can_wait(self) -> bool:
        """Whether it can still be held up by the others, and so has more to tell."""
        return self.presence != Presence.DEAD and self.phase in (Phase.RUNNING, Phase.LEAVING)

    @property
    def main_stack(self) -> list[Frame]:
        return next((s for name, s in self.threads.items() if name.startswith("MainThread")), [])

    def outline(self) -> Snapshot:
        """The part that a verdict needs. The rest is asked of the few ranks that a report shows."""
        brief = replace(self, threads={}, calls=[], facts={}, nearby_calls=[])
        brief.step_time = brief.gpu_use = None
        # A notice asks for no more, and a late rank may be held up on any of its threads.
        is_waiting = any(wait.evidence != Evidence.ISSUED for wait in self.waits)
        return replace(brief, side_frames={}) if is_waiting else brief

    def to_dict(self) -> dict[str, Any]:
        """The snapshot as a report keeps it: without the large parts, which have served."""
        plain: dict[str, Any] = to_plain(replace(self, trail=None, sharded_models={}))
        return plain


def needs_everyone_in(op: str) -> bool:
    """Whether the operation can finish on no rank until every member has issued it."""
    return op.startswith(_NEEDS_EVERYONE) or op in (DDP_BACKWARD, DDP_CONSTRUCTOR)
