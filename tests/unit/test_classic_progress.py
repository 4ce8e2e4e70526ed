"""Readings of ProcessGroupNCCL's counters that simulated GPUs cannot produce at will."""

from types import SimpleNamespace

import pytest

from safedist._record.waits.progress import ClassicNccl
from safedist._system.torch import nccl_backend
from safedist._system.torch.flight_recorder import Counters
from safedist._system.torch.traits import Traits


@pytest.fixture
def look(monkeypatch):
    backend = SimpleNamespace(uid=0, options=None)
    monkeypatch.setattr(nccl_backend, "backend_of", lambda group: backend)
    source, group = ClassicNccl(Traits("nccl"), None), SimpleNamespace(is_counted=True, baseline=0)

    def look(now, issued, enqueued, completed):
        rows = {"0": Counters(enqueued, -1, completed)}
        records = SimpleNamespace(now=now, counters=lambda recorder: rows)
        return source.progress(group, issued, records).collective

    return look


def test_collectives_that_were_captured_into_a_graph_are_not_taken_for_unfinished(look):
    assert look(now=1, issued=20, enqueued=10, completed=10) is None
    assert look(now=9000, issued=20, enqueued=10, completed=10) is None
    unfinished = look(now=9001, issued=22, enqueued=22, completed=10)
    assert (unfinished.position, unfinished.since) == (21, 9000)


def test_a_call_whose_host_waited_to_connect_is_the_unfinished_one(look):
    for now in (1, 2):
        assert look(now, issued=6, enqueued=5, completed=5) is None
    assert look(now=3, issued=6, enqueued=6, completed=5).position == 6
