"""Recording the sends and receives that a device carries out, alone or in a batch."""

from __future__ import annotations

from typing import Any

from ..._system.torch import methods
from .groups import Group, OpenCall


def begin(call: OpenCall, is_on_device: bool) -> None:
    """Log a send or recv on a device's group, and add it to the open batch, if any."""
    group = call.group
    calls, count_before = group.batch or (None, 0)
    # Old torch counts each of them as a collective, and 2.5 each batch.
    is_batch_counted = calls is not None and group.next_position() != count_before
    if not group.traits.counts_transfers_apart or is_batch_counted:
        group.give_up_counting()
    if is_on_device:
        call.is_logged, call.batch = True, calls
        group.log.append(call)
        group.unawaited_transfers += 1
        if calls is not None:
            calls.append(call)


def take_batch(group: Group | None) -> list[OpenCall]:
    if group is None or group.batch is None:
        return []
    (calls, _), group.batch = group.batch, None
    return calls


def issued(call: OpenCall, work: Any, batch: list[OpenCall] | None) -> None:
    """Hand a returned call's work to the group. A batch does so once, as a whole."""
    if work is not None and (batch is not None or call.batch is None):
        call.group.on_transfers_issued(batch or [call], work)


def completed(call: OpenCall, work: Any) -> None:
    """Count a send or recv that has ended well on the host. `work` knows who answered."""
    counts, peer = call.group.transfers, call.site.peer
    if peer is None and work is not None:
        peer = call.group.member(methods.source_of(work))
    if counts is not None and peer is not None:
        counts.note_completed(call.site.op, peer)


def awaited(call: OpenCall) -> None:
    """Note that the script has waited on a transfer: later collectives are ordered behind it."""
    group = call.group
    if call.awaited_at is None:
        group.transfer_awaited_at = group.next_position() - 1
        for member in call.batch or [call]:
            member.awaited_at = group.transfer_awaited_at
            group.unawaited_transfers -= 1
