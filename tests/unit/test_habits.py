"""Which rank is habitually last."""

import pytest

from safedist._findings.pace.habits import compare_arrivals


@pytest.mark.parametrize(
    ("delays", "hosts", "last"),
    [
        ([[0, 0, 0.1]] * 8, "aaa", 2),
        ([[0, 0, 0.1]] * 3, "aaa", None),
        ([[0, 0, 0.1], [0, 0.1, 0]] * 4, "aaa", None),
        ([[0, 0, 0]] * 7 + [[9, 0, 0]], "aaa", None),
        ([[0, 0.01, 0]] * 8, "aaa", 1),
        ([[0, 0.01, 0]] * 8, "aba", None),
    ],
)
def test_a_habit_needs_repeats_and_more_than_the_clocks_error(delays, hosts, last):
    arrivals = {
        rank: [("world", "all_reduce", "", n, 20 * n + row[rank]) for n, row in enumerate(delays)]
        for rank in range(3)
    }
    habit = compare_arrivals(arrivals, dict(enumerate(hosts)), {}).habit
    assert (habit and habit.rank) == last
