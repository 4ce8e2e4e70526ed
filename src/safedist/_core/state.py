"""What the proof is told about each rank. The sources of evidence fill it in.

A *channel* is a sequence in which calls pair up: a group's collectives, or the sends to one peer
with one tag. Only a source knows about DDP, black boxes and releases of torch. Where it is in
doubt, it widens its bounds.

- A live rank with torch's counter gives the exact count, and only a lower bound while a call is
  being issued.
- Old torch has no counter, and gives two channels: the calls from Python, and DDP's backward
  passes.
- Sends and receives are counted for the latest 64 channels, with the upper bound raised by what was
  dropped.
- A black box gives the exact count if it would hold every call, and else a lower bound.
- A group that was adopted late, or that a member has no record of, gives nothing.
"""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Optional


class Count(NamedTuple):
    """Bounds on how many calls a rank has issued on a channel. The default knows nothing."""

    least: int = 0
    #: None where there is no upper bound.
    most: Optional[int] = None

    @classmethod
    def exactly(cls, number: int) -> Count:
        return cls(number, number)

    def is_below(self, place: int) -> bool:
        return self.most is not None and self.most < place


class Need(NamedTuple):
    """A call cannot complete until a peer has issued at least `place` calls on `channel`."""

    channel: str
    place: int
    #: Whether a peer that has come that far is known to have issued its part.
    suffices: bool = True
    #: The one peer of which this is asked, where it is not asked of all.
    peer: Optional[int] = None


class Demand(NamedTuple):
    """What one call asks of other ranks. All ranks that wait in the same call have equal ones."""

    group: str
    #: The ranks that take part. The waiter may be among them.
    peers: frozenset[int]
    #: The most exact need comes first, and the first that a peer's counts decide stands.
    needs: tuple[Need, ...]
    #: How many of the peers the call can do without, as a recv from any rank can.
    spare: int = 0
    #: Whether the call is known to be unfinished, so that a dead peer will never do its part.
    is_unfinished: bool = False
    #: Whether no peer could help: one has issued another call in its place, or the backend failed.
    is_hopeless: bool = False


class Pending(NamedTuple):
    """One rank's wait for a call."""

    demand: Demand
    #: Stays the same for as long as the wait lasts.
    key: str
    #: For a wait that holds its rank, a digest of that rank's counts.
    counts: str = ""
    #: Whether the rank can issue nothing until this wait ends.
    holds: bool = False
    #: Whether the rank is measured to do nothing but wait. That is weaker than `holds`.
    is_all_it_does: bool = False
    #: Seconds until the wait times out, if it ever does.
    remaining: Optional[float] = None
    #: Whether anything can bring that timeout forward.
    can_be_hurried: bool = True

    @property
    def mark(self) -> str:
        """Equal at two looks only if nothing that the proof rests on has changed."""
        return f"{self.key} {self.counts}"


class State(NamedTuple):
    """One rank at one moment."""

    #: Takes a group and a channel.
    issued: Callable[[str, str], Count]
    waits: tuple[Pending, ...] = ()
    #: Whether it will never issue anything, and whether it may have stopped inside a call.
    is_gone: bool = False
    has_died: bool = False
    #: Whether nothing would be lost if its launcher ended it now.
    is_quiet: bool = False


Job = Mapping[int, State]
