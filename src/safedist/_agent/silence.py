"""How long a node of an elastic job may stand still, as in a live migration, and stay in it."""

from __future__ import annotations

from .._settings import Settings
from .._sinks.agent_files import WorkerInfo
from .._timing import margin_for

LONGEST_SILENCE = 120.0


def silence_allowed(settings: Settings, info: WorkerInfo | None) -> float:
    """`info` has the limits in force, once a worker has joined the job."""
    timeout = info.timeout if info else settings.timeout
    # Ranks that wait for the node fail by themselves at the timeout. The margin lets them do that
    # first, so that their handlers run.
    allowed = timeout + margin_for(timeout) if timeout <= LONGEST_SILENCE else LONGEST_SILENCE
    stall_timeout = (info and info.stall_timeout) or settings.stall_timeout
    return min(allowed, stall_timeout) if stall_timeout and settings.abort != "never" else allowed
