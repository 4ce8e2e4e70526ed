"""The names of the channels on which a rank counts its calls, within one group."""

from __future__ import annotations

#: All collectives, in the order in which the backend pairs them. A call's *position* is its place.
COLLECTIVES = "collectives"
#: Where torch gives no positions, these two remain: the collectives from Python, and DDP's.
CALLS, BACKWARD_PASSES = "calls", "backward passes"
_MEETING = "meeting: "


def of_transfers(op: str, peer: int | None, tag: int | None = None) -> str:
    """The sends to `peer` or the receives from it: with one tag, or else with any."""
    return f"{op} {peer}" if tag is None else f"{op} {peer} {tag}"


def is_of_transfers(channel: str) -> bool:
    return channel.startswith(("send ", "recv "))


def of_meeting(name: str) -> str:
    return _MEETING + name


def meeting_of(channel: str) -> str:
    """The meeting whose arrivals the channel counts, or "" for any other channel."""
    return channel[len(_MEETING) :] if channel.startswith(_MEETING) else ""
