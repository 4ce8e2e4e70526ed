"""Recording the calls that are not the same on all members: send, recv, monitored_barrier."""

from __future__ import annotations

import contextlib
from sys import _getframe
from typing import Any, Callable, Iterator

from ..._base.log import log
from ..._core.snapshot import POINT_TO_POINT
from ..._system.boxes.blackbox import ISSUED, ISSUING, RAISED
from ..._system.python.stacks import caller
from ..._system.torch import methods
from ..._system.torch.methods import Method
from . import transfers
from .groups import OpenCall
from .recorder import Recorder
from .sites import is_on_device, name_tensor


def begin(
    recorder: Recorder, process_group: Any, method: Method, args: Any, kwargs: Any
) -> OpenCall | None:
    """Record such a call before it is issued. None if its group is not watched."""
    try:
        group = recorder.groups.group_of(process_group) if recorder.active else None
        if group is None:
            return None
        tensor, member, tag = methods.read_transfer(args)
        # Only gloo has monitored_barrier, which takes no tensor.
        group = group.part_for(not is_on_device(tensor))
        op, detail, frame = method.op, name_tensor(tensor), _getframe(1)
        peer = None if member is None else group.member(member)
        key = (recorder.stack_of_call(frame), op, detail, peer)
        meeting = "" if op in POINT_TO_POINT else f"{op} of {group.name}"
        site = group.sites.get(key) or group.add_site(
            key, op, caller(frame), detail=detail, peer=peer, meeting=meeting
        )
        stopped_at = group.stop_counting() if group.waits_on_host else None
        if meeting:
            call = recorder.open(group, site, recorder.count_meeting(meeting))
            call.limit = 0
        else:
            call = recorder.open(group, site, 0, group.count_transfer(op, peer, tag))
        call.stopped_at = stopped_at
        if not group.waits_on_host:
            transfers.begin(call, is_on_device(tensor))
        return call
    except Exception as error:
        log.trouble("record a collective", error)
        return None


@contextlib.contextmanager
def launching(recorder: Recorder, calls: list[OpenCall]) -> Iterator[Callable[[Any], None]]:
    """Record that a batch goes to the backend, which may block. Yields a taker for its work."""
    for call in calls:
        recorder.set_state(call, ISSUING)
        recorder.long_calls[call.index] = call

    def launched(work: Any) -> None:
        for call in calls[:-1]:
            recorder.set_state(call, ISSUED)
        recorder.issued(calls[-1], work, calls)

    try:
        yield launched
    except BaseException as error:
        for call in calls[:-1]:
            recorder.set_state(call, RAISED)
        recorder.fail(calls[-1], error)
        raise
