"""The parts of a snapshot, for tests that write a rank's state by hand."""

from safedist._core.channels import CALLS, COLLECTIVES
from safedist._core.snapshot import WORLD, Position, Wait
from safedist._core.state import Count, Need
from safedist._findings.judge import judge


def position_after(calls, members, backend="gloo", **fields):
    """Of a rank that has issued that many collectives, all from Python."""
    issued = dict.fromkeys((COLLECTIVES, CALLS), Count.exactly(calls))
    return Position(members, backend, calls, issued=issued, **fields)


def wait_at(place, op, evidence, seconds, timeout, key="key", **fields):
    """For the world's collective at that place, which Python has issued."""
    needs = [Need(COLLECTIVES, place), Need(CALLS, place)]
    known = {"number": place, "span": Count.exactly(place), "needs": needs}
    return Wait(key, WORLD, op, evidence, seconds, timeout, **{**known, **fields})


def judge_twice(snapshots):
    """The verdict of a second look that finds what the first has found."""
    return judge(snapshots, earlier=judge(snapshots, earlier=frozenset()).claimed())
