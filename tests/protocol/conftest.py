import pytest

from harness.simulation import Simulation
from safedist._base.log import log


@pytest.fixture(params=range(8), ids="seed {}".format)
def simulation(request, monkeypatch):
    """Each seed gives another order of the ranks' steps. An error that safedist absorbs fails."""

    def raise_again(task, error):
        raise error

    monkeypatch.setattr(log, "trouble", raise_again)
    started = Simulation(request.param)
    yield started
    started.close()
