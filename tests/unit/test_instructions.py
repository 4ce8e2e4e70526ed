import sys

import pytest

from safedist._system.python.instructions import TRUTH_TEST, operation_at


class Probe:
    """Notes what its caller's instruction is taken for, whatever is done to it."""

    def __init__(self):
        self.seen = []

    def __getattr__(self, name):
        return self

    def __call__(self, *args, **kwargs):
        caller = sys._getframe(1)
        self.seen.append(operation_at(caller.f_code, caller.f_lasti))
        return self

    __matmul__ = __call__

    def __bool__(self):
        caller = sys._getframe(1)
        self.seen.append(operation_at(caller.f_code, caller.f_lasti))
        return True


@pytest.mark.parametrize(
    ("line", "operations"),
    [
        ("x.item()", ["item"]),
        ("x.linalg.eigvals(x @ x).sum().item()", ["", "eigvals", "sum", "item"]),
        ("x.to(x.device, non_blocking=False)", ["to"]),
        ("x.solve(x.cpu(), [1, x.b])", ["cpu", "solve"]),
        ("f(x)", ["f"]),
        ("[f][0](x)", [""]),
        ("if x: pass", [TRUTH_TEST]),
    ],
)
def test_an_operation_is_named_and_not_its_line(line, operations):
    probe = Probe()
    exec(line, {"x": probe, "f": probe})
    assert probe.seen == operations
