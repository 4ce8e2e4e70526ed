"""Taking back a call that the backend never took, so that no member waits for its counterpart.

A call is recorded before it is issued, since it may never return. Only afterwards does it show
whether torch has refused its arguments, or has answered it with a fake.
"""

from __future__ import annotations

from .._host.blackbox import RAISED
from .._torch_source.errors import echo_of
from .groups import Group, OpenCall

# Python computes much faster below 2**30, so digests stay there.
PRIME = 2**25 - 39
_INVERSE_OF_31 = pow(31, -1, PRIME)


def was_refused(call: OpenCall, error: BaseException) -> bool:
    """For a call whose issue has raised. Where nothing tells, the group's counts prove nothing."""
    group = call.group
    if call.site.meeting or echo_of(error):
        return False
    if group.is_counted and call.position:
        is_refused = group.next_position() == call.position
    else:
        is_refused = _is_about_arguments(error)
    group.irregular |= not is_refused
    return is_refused


def _is_about_arguments(error: BaseException) -> bool:
    """A signal handler's error adds a frame to ours, and comes after torch has taken the call."""
    trace = error.__traceback__
    return trace is not None and trace.tb_next is None and isinstance(error, Exception)


def uncount(call: OpenCall) -> None:
    """Undo what the call has added to its group."""
    group = call.group
    call.state = RAISED
    if call.is_logged and call in group.log:
        group.log.remove(call)
    if call.is_transfer:
        _uncount_transfer(group, call)
    elif group.calls == call.number:
        _uncount_collective(group, call)
    else:
        group.irregular = True  # another thread's call has been numbered after it


def _uncount_collective(group: Group, call: OpenCall) -> None:
    group.checkpoints.pop(call.number & -call.number, None)
    group.digest = (group.digest - call.site.checksum) * _INVERSE_OF_31 % PRIME
    group.calls -= 1
    group.firsts = {name: at for name, at in group.firsts.items() if at[0] != call.number}
    group.tie = None


def _uncount_transfer(group: Group, call: OpenCall) -> None:
    if call.is_logged:
        group.unawaited_transfers -= 1
    if call.batch is not None:
        call.batch.remove(call)
    if group.transfers is not None:
        group.transfers.take_back(call.site.op, call.site.peer, call.transfer[0])
