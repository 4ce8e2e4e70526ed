"""Correcting the counts, after a tie between threads or a call that the backend refused.

A call is recorded before it is issued, since it may never return. Only afterwards does it show
whether torch has refused its arguments, or has answered it with a fake.
"""

from __future__ import annotations

from typing import Any

from ..._system.boxes.blackbox import ISSUING, RAISED, SLOTS, BlackBox
from ..._system.torch import groups
from ..._system.torch_text.errors import echo_of
from .groups import Group, OpenCall

# Python computes much faster below 2**30, so digests stay there.
DIGEST_MODULUS = 2**25 - 39
_INVERSE_OF_31 = pow(31, -1, DIGEST_MODULUS)


def break_tie(box: BlackBox, latest: int, call: OpenCall, work: Any) -> None:
    """Give two threads' calls that share a position their own, now that `call` has returned.

    `latest` is the index of the ring's latest entry.
    """
    group = call.group
    tie, group.tie = group.tie, None
    if tie is None or call not in tie:
        return
    other = tie[0] if tie[1] is call else tie[1]
    if other.state == RAISED:
        return  # torch has refused it, and has not counted it
    group.may_be_reordered = True
    if not (group.comparable and group.waits_on_host):
        return
    number = groups.sequence_number_of(work)
    # Without the work's own number, the count tells only until the other call is in too.
    position = group.next_position() - 1 if number is None else number - group.baseline
    if position == call.position and other.state == ISSUING:
        later, position = other, position + 1
        group.last_call = other  # the next call may overtake it too
    elif number is not None:
        later = call
    else:
        return
    later.position = position
    if latest - later.index < SLOTS:
        box.revise_position(later.index, position)


def was_refused(call: OpenCall, error: BaseException) -> bool:
    """Whether torch has refused a call whose issue has raised.

    Where torch may have taken it, the group is marked irregular, so that its counts prove nothing.
    """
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
    """Whether torch's binding raised. A signal handler's error has one frame more."""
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
    group.digest = (group.digest - call.site.checksum) * _INVERSE_OF_31 % DIGEST_MODULUS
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
