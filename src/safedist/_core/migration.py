"""Reading a stored state that has plain counts, from before counts became bounds."""

from __future__ import annotations

from typing import Any

from .._base.codec import decode
from . import channels
from .snapshot import DDP_BACKWARD, Snapshot

#: Such a state wrote the unknown end of a DDP step as this many collectives after its start.
_OPEN_END = 1 << 16
#: It also counted DDP's steps, and not their backward passes.
_STEPS = "steps"
_RENAMED = {"firm": "blocks_script", "is_aside": "trainer_continues"}


def read_snapshot(data: Any, name: str = "it") -> Snapshot:
    """Decode a state from a report or a black box of any release."""
    try:
        positions = {group: _position(at) for group, at in data["positions"].items()}
        waits = [_wait(wait, data) for wait in data["waits"]]
        said = [*data.get("announcements", ()), *map(_warning, data.get("warnings", {}).items())]
        data = {**data, "positions": positions, "waits": waits, "announcements": said}
    except (AttributeError, KeyError, TypeError):
        pass  # the state is damaged or has no counts, and `decode` says which field is wrong
    return decode(Snapshot, data, name)


def _warning(group_and_text: tuple[str, str]) -> dict[str, str]:
    """Such a state kept its notices of a mismatch apart from the others, by group."""
    group, text = group_and_text
    return {"topic": f"digests {group}", "kind": "completed-mismatch", "text": text}


def _position(at: dict[str, Any]) -> dict[str, Any]:
    if "issued" in at or at.get("skewed"):
        return at
    issued: dict[str, Any] = {}
    counter = at.get("enqueued") if at.get("counter") is None else at["counter"]
    if counter is not None:
        issued[channels.COLLECTIVES] = counter, counter
    elif at.get("reached"):
        issued[channels.COLLECTIVES] = max(at["reached"], 0), None
    if not at.get("irregular"):
        issued[channels.CALLS] = (at.get("calls", 0),) * 2
        issued[_STEPS] = (at.get("steps", 0),) * 2
    issued.update((channel, (n, n)) for channel, n in (at.get("transfers") or {}).items())
    unlisted = 0, None if at.get("transfers") is None else 0
    return {**at, "issued": issued, "unlisted_transfers": unlisted}


def _wait(wait: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    if "needs" in wait:
        return wait
    first, last, number = (wait.get(field, 0) for field in ("first", "last", "number"))
    is_open = not last or last - first >= _OPEN_END
    needs: list[Any] = []
    if wait.get("meeting"):
        needs = [(channels.of_meeting(wait["meeting"]), number)]
    elif wait.get("ordinal"):
        answer = "recv" if wait["op"] == "send" else "send"
        needs = [(channels.of_transfers(answer, state["rank"], wait["tag"]), wait["ordinal"])]
    elif not state["positions"].get(wait["group"], {}).get("skewed"):
        needs += [(channels.COLLECTIVES, first if is_open else last, not is_open)] * bool(first)
        needs += [(channels.CALLS, number)] * bool(number)
        if wait["op"] == DDP_BACKWARD:
            needs.append((_STEPS, state["positions"].get(wait["group"], {}).get("steps", 0), False))
    wait = {_RENAMED.get(name, name): value for name, value in wait.items()}
    return {**wait, "needs": needs, "span": (first, None if is_open else last)}
