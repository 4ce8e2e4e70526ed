"""On NCCL, a rank that cannot speak may be frozen, or may wait for its GPU with the GIL held."""

import pytest

from safedist._report.judge import judge
from safedist._state.snapshot import (
    BLOCKED,
    DDP_BACKWARD,
    EXITED,
    SILENT,
    STALLED,
    UNNAMED,
    UNSEEN,
    WORLD,
    Position,
    Snapshot,
    Wait,
)


def position(**facts):
    return {WORLD: Position("0-2", "nccl", calls=1, timeout=60, **facts)}


def waiter(rank, op):
    facts = {"first": 9, "last": 9, "is_unfinished": True, "runs_on_device": True}
    wait = Wait("wait", WORLD, op, STALLED, 70, 60, **facts)
    return Snapshot(rank, positions=position(counter=9, enqueued=9), waits=[wait])


def silent(rank, **facts):
    latest = Wait("latest", WORLD, "barrier", STALLED, 71, 60, number=1, first=8, last=8)
    return Snapshot(rank, presence=SILENT, positions=position(reached=8, **facts), waits=[latest])


@pytest.mark.parametrize(
    ("op", "facts", "culprits"),
    [
        (DDP_BACKWARD, {}, [0]),
        (DDP_BACKWARD, {"is_in_backward": True, "records_native_calls": True}, []),
        (UNNAMED, {"records_native_calls": True}, [0]),
        (UNNAMED, {}, []),
    ],
)
def test_it_is_blamed_only_if_its_black_box_would_have_the_call(op, facts, culprits):
    assert judge([silent(0, **facts), waiter(1, op), waiter(2, op)]).report.culprits == culprits


def test_it_is_not_blamed_while_a_member_is_out_of_sight():
    ranks = [silent(0), waiter(1, DDP_BACKWARD), Snapshot(2, presence=UNSEEN)]
    assert judge(ranks).report.culprits == []


def test_it_is_not_missing_from_a_meeting_to_which_it_has_come():
    wait = Wait("wait", WORLD, "new_group", BLOCKED, 70, 60, number=1, meeting="making", firm=True)
    inside = {"waits": [wait], "meetings": {"making": 1}}
    ranks = [Snapshot(rank, positions=position(counter=0), **inside) for rank in (0, 1)]
    ranks.append(Snapshot(2, presence=SILENT, positions=position(reached=-1), **inside))
    report = judge(ranks).report
    assert (report.kind, report.culprits) == ("unknown", [])


@pytest.mark.parametrize(("sent", "seconds", "culprits"), [(0, 5, [1]), (1, 5, None), (1, 70, [1])])
def test_its_recv_may_have_been_answered_by_a_rank_that_has_left(sent, seconds, culprits):
    wait = Wait("wait", WORLD, "recv", BLOCKED, seconds, None, peer=1)
    ranks = [
        Snapshot(0, presence=SILENT, positions=position(), waits=[wait]),
        Snapshot(1, phase=EXITED, positions=position(transfer_totals={"send 0": sent})),
        Snapshot(2, positions=position()),
    ]
    report = judge(ranks).report
    assert (report and report.culprits) == culprits
