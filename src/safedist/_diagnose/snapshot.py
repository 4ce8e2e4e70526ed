"""What is known about one rank at one moment."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

# How a snapshot was obtained.
LIVE = "live"  # the rank answered, or left this as its last word
SILENT = "silent"  # it did not answer; whatever is known comes from its black box
DEAD = "dead"  # a neighbour saw that its process is gone
UNSEEN = "unseen"  # there was no way to ask, so its silence means nothing

# How far a rank has come.
RUNNING = "running"
LEFT = "left"  # destroyed its process group, and still runs
EXITED = "exited"
CRASHED = "crashed"  # ended on an exception of its own
TERMINATED = "terminated"
FAILED = "failed"  # ended because of a fault elsewhere

# How sure a rank is that it waits.
BLOCKED = "blocked"  # a thread is inside the call
STALLED = "stalled"  # it issued a collective, and has stood still inside torch since
ISSUED = "issued"  # it issued a collective, and nothing more is known
BROKEN = "broken"  # it waited until the backend raised

WORLD = "world"
DDP_STEP = "DDP step"
DDP_CONSTRUCTOR = "DDP's constructor"
DDP_BACKWARD = "DDP's gradient all_reduce"
DDP_FORWARD = "DDP's buffer broadcast"
END_OF_FORWARD = "the end of DDP's forward"
TIMED_BARRIER = "barrier(timeout)"
MAIN_FIRST = "main_first"
END_OF_MAIN_FIRST = "the end of main_first"
POINT_TO_POINT = ("send", "recv")
#: In place of a signal's name.
REGROUPING = "the agent, for a change of nodes"
LOADING = "waiting for a DataLoader batch"

# On whose behalf a call was made, where that explains a mistake.
EVALUATION = "evaluation"
JOIN = "join"
SYNC_BATCH_NORM = "SyncBatchNorm"


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str = ""


@dataclass
class Position:
    """How far a rank has come on one group."""

    members: str
    backend: str
    #: Collectives issued from Python.
    calls: int = 0
    #: DDP steps begun.
    steps: int = 0
    #: All collectives issued, DDP's included; None where ranks cannot compare it.
    counter: int | None = None
    timeout: float | None = None
    #: For a rank that cannot speak: the least that its counter can be, or 0.
    reached: int = 0
    #: DDP steps that reduced no gradients, and whether the latest has yet to.
    skipped: int = 0
    owes_backward: bool = False
    #: Whether the members may rightly make different calls, as under DDP's join().
    irregular: bool = False
    #: Whether the members may have begun to count at different calls.
    skewed: bool = False
    #: Sends and receives issued, by "op peer tag"; None where counting cannot pair them.
    transfers: dict[str, int] | None = None
    #: The latest collectives, as `history.pack` writes them.
    recent: str = ""
    #: Orders this rank's groups by their latest collectives.
    last_used: int = 0


@dataclass
class Call:
    """One entry of the black box's ring."""

    op: str
    group: str
    number: int
    state: str
    seconds_ago: float
    detail: str = ""
    site: Frame | None = None
    peer: int | None = None
    meeting: str = ""
    #: Its place among all of the group's collectives, DDP's included; 0 if that is unknown.
    position: int = 0
    signature: str = ""
    via: str = ""
    #: A meeting's own, where it is not the group's.
    timeout: float | None = None


@dataclass
class Wait:
    #: Stays the same for as long as this wait lasts.
    key: str
    group: str
    op: str
    evidence: str
    seconds: float
    #: None where the script gave this wait a limit of its own, which torch enforces.
    timeout: float | None
    number: int = 0
    detail: str = ""
    #: The user's own frames, innermost first.
    frames: list[Frame] = field(default_factory=list)
    #: The other end of a send or recv, or the one rank that a meeting waits for.
    peer: int | None = None
    #: For a wait that is no collective, such as new_group: the tally that members must reach.
    meeting: str = ""
    #: False while the call has not returned, so that torch may not have counted it yet.
    counted: bool = True
    #: Whether the script can do nothing else until it ends: no polling, no limit, no guess.
    firm: bool = False
    #: Whether NCCL's own counters say that it has not completed, while the script stands still.
    is_unfinished: bool = False
    signature: str = ""
    #: The positions of the collectives that it may be waiting for; 0 if they are unknown.
    first: int = 0
    last: int = 0
    #: For a send or recv: its tag, and which one it is of those with this peer and tag.
    tag: int = 0
    ordinal: int = 0

    @property
    def cannot_be_dropped(self) -> bool:
        return self.evidence != ISSUED and (self.firm or self.is_unfinished)


@dataclass
class Error:
    headline: str
    traceback: str
    frames: list[Frame]
    #: For a backend's error, which only echoes a fault elsewhere: "closed", "timeout" or "other".
    echo: str = ""


@dataclass
class Snapshot:
    rank: int
    host: str = "?"
    pid: int = 0
    presence: str = LIVE
    phase: str = RUNNING
    step: int = 0
    positions: dict[str, Position] = field(default_factory=dict)
    meetings: dict[str, int] = field(default_factory=dict)
    waits: list[Wait] = field(default_factory=list)
    #: Where the main thread is, or where the rank left: the user's own frames, innermost first.
    frames: list[Frame] = field(default_factory=list)
    activity: str = ""
    error: Error | None = None
    exit_code: int | None = None
    #: The signal that ended it, where one was seen.
    signal: str = ""
    #: False where SIGTERM would end it without a trace.
    notes_sigterm: bool = True
    #: Other threads that might yet issue a collective.
    helpers: list[str] = field(default_factory=list)
    #: Its latest calls of new_group, as "name=members", with "|" between them.
    made: str = ""
    #: What advice is drawn from, such as unused_parameters, loader_workers and oom_kills.
    clues: dict[str, Any] = field(default_factory=dict)
    threads: dict[str, list[Frame]] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    #: For people only: device, memory, versions, timeouts and variables.
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def gone(self) -> bool:
        """Whether it will never issue another collective."""
        return self.presence == DEAD or self.phase != RUNNING

    @property
    def main_stack(self) -> list[Frame]:
        return next((s for name, s in self.threads.items() if name.startswith("MainThread")), [])

    def outline(self) -> Snapshot:
        """Enough to reach a verdict. The rest is asked of the few ranks that a report shows."""
        return replace(self, threads={}, calls=[], facts={})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Snapshot:
        snapshot = cls(**data)
        snapshot.frames = _frames(data.get("frames", ()))
        snapshot.positions = {k: Position(**v) for k, v in data.get("positions", {}).items()}
        snapshot.threads = {k: _frames(v) for k, v in data.get("threads", {}).items()}
        snapshot.waits = [Wait(**_with_frames(wait)) for wait in data.get("waits", ())]
        snapshot.calls = [
            Call(**{**call, "site": call["site"] and Frame(**call["site"])})
            for call in data.get("calls", ())
        ]
        if data.get("error"):
            snapshot.error = Error(**_with_frames(data["error"]))
        return snapshot

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = _plain(self)
        return plain


def _frames(items: Any) -> list[Frame]:
    return [Frame(**item) for item in items]


def _with_frames(data: dict[str, Any]) -> dict[str, Any]:
    return {**data, "frames": _frames(data["frames"])}


def _plain(value: Any) -> Any:
    """dataclasses.asdict without its deep copies."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return _plain(vars(value)) if hasattr(value, "__dataclass_fields__") else value
