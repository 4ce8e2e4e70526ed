"""How long a node of an elastic job may be silent."""

import pytest

from safedist._base.settings import read_settings
from safedist._commands.run.nodes import silence_allowed
from safedist._job.sinks.agent_files import WorkerInfo


@pytest.mark.parametrize(
    ("variables", "timeout", "stall_timeout", "least", "most"),
    [
        ({}, 600, 0, 120, 120),
        ({}, 20, 0, 21, 30),  # after the ranks' own timeout
        ({}, 120, 0, 121, 130),
        ({}, 600, 45, 45, 45),
        ({"SAFEDIST_STALL_TIMEOUT": "45"}, None, 0, 45, 45),
        ({"SAFEDIST_ABORT": "never"}, 600, 45, 120, 120),
    ],
)
def test_it_is_two_minutes_unless_a_limit_is_shorter(
    variables, timeout, stall_timeout, least, most
):
    info = timeout and WorkerInfo(0, 2, "", timeout, "", "", stall_timeout=stall_timeout)
    assert least <= silence_allowed(read_settings(variables), info) <= most
