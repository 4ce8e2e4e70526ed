"""One call, from its issue to the end of its wait."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .descriptions import Description
    from .group import Group


def _no_work() -> None:
    return None


class OpenCall:
    """Its maker sets the attributes, since __init__ would cost every collective a call."""

    group: Group
    what: Description
    #: Its place in the black box, among the group's calls, and among all of its collectives.
    index: int
    number: int
    position: int
    state: int
    since: float
    thread: int
    options: Any = None
    #: Weak, because a Work keeps its tensors alive. Only the script's threads follow it.
    work: Any = staticmethod(_no_work)
    #: A timeout for this wait alone; 0 where torch enforces it and the script expects that.
    limit: float | None = None
    stopped_at: tuple[int, int] | None = None
    #: The tag and the ordinal of a send or recv.
    transfer = (0, 0)
    polled = 0.0
    has_future = False

    @property
    def has_returned(self) -> bool:
        """Whether torch has taken the call, though it may not have completed."""
        return self.work is not _no_work
