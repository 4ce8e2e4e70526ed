import contextlib
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safedist._base.durations import format_duration, parse_duration
from safedist._base.errors import ConfigError

seconds = st.integers(1, 10_000 * 86400)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *[(90, 90), (0.5, 0.5), (timedelta(hours=2), 7200), ("90", 90), ("90s", 90)],
        *[("10m", 600), ("2h", 7200), ("1:30:00", 5400), ("1-00:00:01", 86401)],
        *[("1h 30m", 5400), ("1.5 Hours", 5400), (' "10m"\r\n', 600)],
    ],
)
def test_accepted(value, expected):
    assert parse_duration(value, "timeout") == expected


@pytest.mark.parametrize(
    "value",
    [0, -1, True, None, "", "soon", "10:00", "5ms", "1m1h", "inf", float("nan"), 10**400, [1]],
    ids=lambda value: repr(value)[:20],
)
def test_refused_with_the_value_and_the_fix(value):
    with pytest.raises(ConfigError, match="'90s', '10m'") as caught:
        parse_duration(value, "SAFEDIST_TIMEOUT")
    assert f"SAFEDIST_TIMEOUT={value!r}" in str(caught.value)


@given(seconds)
def test_every_spelling_of_a_duration_agrees(count):
    clock = f"{count // 3600}:{count // 60 % 60:02}:{count % 60:02}"
    for spelling in (count, timedelta(seconds=count), str(count), format_duration(count), clock):
        assert parse_duration(spelling, "timeout") == count


@given(st.text() | st.text("0123456789.:-dhms ") | st.floats() | st.integers() | st.timedeltas())
def test_anything_is_a_usable_timeout_or_a_config_error(value):
    with contextlib.suppress(ConfigError):
        assert 0 < parse_duration(value, "timeout") * 1e9 < 2**63
