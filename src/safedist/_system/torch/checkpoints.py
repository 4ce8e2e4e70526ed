"""torch.distributed.checkpoint: the exceptions that it passes on."""

from __future__ import annotations

import traceback

from . import groups


def passes_on(error: BaseException | None) -> bool:
    """Whether it is the exception that carries those of all ranks. It is no `Exception`."""
    return type(error).__name__ == "CheckpointException"


def failures_in(error: BaseException) -> dict[int, BaseException]:
    """By rank, the exceptions that `error` passes on. Their group must still exist."""
    if not passes_on(error):
        return {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        wrapper = frame.f_locals.get("self") if "/checkpoint/" in frame.f_code.co_filename else None
        if type(wrapper).__name__ == "_DistWrapper" and vars(wrapper)["use_dist"]:
            members = groups.members_of(vars(wrapper)["group"] or groups.world())
            return {members[n]: failure for n, (failure, _) in vars(error)["_failures"].items()}
    return {}
