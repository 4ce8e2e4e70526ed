"""On NCCL, a rank that cannot speak may be frozen, or may wait for its GPU with the GIL held."""

import pytest

from safedist._core.channels import BACKWARD_PASSES, CALLS, COLLECTIVES, of_meeting, of_transfers
from safedist._core.snapshot import (
    BACKWARD,
    DDP_BACKWARD,
    DDP_STEP,
    UNNAMED,
    WORLD,
    Evidence,
    Phase,
    Position,
    Presence,
    Snapshot,
    Wait,
)
from safedist._core.state import Count, Need
from safedist._findings.judge import judge
from safedist._record.calls.sites import CallSite
from safedist._system.boxes import blackbox
from safedist._system.boxes.replay import replay

NOW = 100.0
BARRIER = CallSite("barrier", WORLD, None, signature="barrier"), blackbox.RETURNED, 1, 8
STEP = CallSite(DDP_STEP, WORLD, None), blackbox.RETURNED, 1, 9
BACKWARD_PASS = CallSite(BACKWARD, WORLD, None), blackbox.RETURNED, 1, 9


def positions(collectives, calls=1, passes=0, more=()):
    counts = {COLLECTIVES: collectives, CALLS: calls, BACKWARD_PASSES: passes, **dict(more)}
    issued = {channel: Count.exactly(count) for channel, count in counts.items()}
    return {WORLD: Position("0-2", "nccl", calls, passes, timeout=60, issued=issued)}


def waiter(rank, op):
    passes = int(op == DDP_BACKWARD)
    needs = [Need(COLLECTIVES, 9), *[Need(BACKWARD_PASSES, 1, suffices=False)] * passes]
    facts = {"span": Count.exactly(9), "is_unfinished": True, "runs_on_device": True}
    wait = Wait("wait", WORLD, op, Evidence.STALLED, 70, 60, needs=needs, **facts)
    return Snapshot(rank, positions=positions(9, passes=passes), waits=[wait])


def silent(rank, calls, has_hooks=False, seconds=71):
    """`calls` are the ring's: each is a site, a state, a number and a position."""
    box = blackbox.BlackBox(None, {"snapshot": Snapshot(rank)})
    before = Snapshot(rank, positions=positions(0, calls=0))
    box.write_state({"at": 0.0, "snapshot": before, "hooked_groups": [WORLD] * has_hooks})
    for index, (site, state, *places) in enumerate(calls, 1):
        fields = state, site.size, 1, index, *places, NOW - seconds, site.encoded
        site.write(box.map, blackbox.SLOT_STARTS[index], *fields)
    return replay(blackbox.parse(bytes(box.map)), Presence.SILENT, NOW)


@pytest.mark.parametrize(
    ("op", "calls", "has_hooks", "culprits"),
    [
        (DDP_BACKWARD, [BARRIER], False, [0]),
        (DDP_BACKWARD, [BARRIER, STEP], False, [0]),
        (DDP_BACKWARD, [BARRIER, STEP, BACKWARD_PASS], True, []),
        (UNNAMED, [BARRIER], True, [0]),
        (UNNAMED, [BARRIER], False, []),
    ],
)
def test_it_is_blamed_only_if_its_black_box_would_have_the_call(op, calls, has_hooks, culprits):
    ranks = [silent(0, calls, has_hooks), waiter(1, op), waiter(2, op)]
    assert judge(ranks).report.culprits == culprits


@pytest.mark.parametrize(("place", "culprits"), [(8, []), (9, [0])])
def test_it_is_not_blamed_while_it_may_wait_for_a_member_that_is_out_of_sight(place, culprits):
    """A member that waits at 9 shows that every member has come to the barrier at 8."""
    other = waiter(1, DDP_BACKWARD)
    if place == 8:
        other.waits[0].span, other.waits[0].needs = Count.exactly(8), [Need(COLLECTIVES, 8)]
    ranks = [silent(0, [BARRIER]), other, Snapshot(2, presence=Presence.UNSEEN)]
    assert judge(ranks).report.culprits == culprits


def test_it_is_not_missing_from_a_meeting_to_which_it_has_come():
    facts = {"meeting": "making", "needs": [Need(of_meeting("making"), 1)], "blocks_script": True}
    wait = Wait("wait", WORLD, "new_group", Evidence.BLOCKED, 70, 60, number=1, **facts)
    inside = {"positions": positions(0, calls=0), "waits": [wait], "meetings": {"making": 1}}
    making = CallSite("new_group", WORLD, None, meeting="making"), blackbox.ISSUING, 1, 0
    report = judge([Snapshot(0, **inside), Snapshot(1, **inside), silent(2, [making])]).report
    assert (report.kind, report.culprits) == ("unknown", [])


@pytest.mark.parametrize(
    ("sent", "seconds", "culprits"), [(0, 5, [1]), (1, 5, None), (1, 70, None)]
)
def test_its_recv_may_have_been_answered_by_a_rank_that_has_left(sent, seconds, culprits):
    recv = CallSite("recv", WORLD, None, peer=1), blackbox.WAITING, 0, 0
    ranks = [
        silent(0, [recv], seconds=seconds),
        Snapshot(
            1, phase=Phase.EXITED, positions=positions(0, 0, more={of_transfers("send", 0): sent})
        ),
        Snapshot(2, positions=positions(0, 0)),
    ]
    report = judge(ranks).report
    assert (report and report.culprits) == culprits
