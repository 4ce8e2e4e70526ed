"""A call's site is found again only from the very stack that it was added from."""

import random
import sys

from safedist._record.calls.sites import Routes, StackTable
from safedist._system.boxes.blackbox import BlackBox
from safedist._system.torch.methods import WRAPPER_FRAMES


def call(routes, site=None, key="all_reduce", wrappers=WRAPPER_FRAMES):
    """Stands in for the patch, below torch's wrappers. With a site, it adds what is missing."""
    if wrappers:
        return call(routes, site, key, wrappers - 1)
    found = routes.find(key)
    if found is None and site is not None:
        routes.add(key, sys._getframe(), site)
    return found


def through(way, routes, site=None):
    """Each letter of `way` is a frame that stands at one of two lines."""
    if not way:
        return call(routes, site)
    if way[0] == "a":
        return through(way[1:], routes, site)
    return through(way[1:], routes, site)


def test_stacks_that_share_frames_are_told_apart():
    routes, chance, seen = Routes(), random.Random(0), set()
    for _ in range(500):
        way = "".join(chance.choices("ab", k=chance.randrange(6)))
        found = through(way, routes, f"site {way}")
        assert found == (f"site {way}" if way in seen else None)
        seen.add(way)
    assert routes.size == len(seen)


def test_each_key_has_sites_of_its_own():
    routes = Routes()
    found = [call(routes, f"site of {key}", key) for key in "abab"]
    assert found == [None, None, "site of a", "site of b"]


def test_a_deep_recursion_is_found_at_every_depth():
    routes = Routes()
    found = [through("a" * depth, routes, depth) for depth in [*range(200), *range(200)]]
    assert found == [None] * 200 + list(range(200))


def test_two_functions_that_call_at_the_same_offset_are_told_apart(monkeypatch):
    def one(routes):
        return call(routes, "one")

    def other(routes):
        return call(routes, "other")

    def frame_of_script(frame):
        while frame.f_code is call.__code__:
            frame = frame.f_back
        return frame

    monkeypatch.setattr("safedist._record.calls.sites.caller", frame_of_script)
    routes = Routes()
    found = [function(routes) for function in (one, one, other, other)]
    assert found == [None, "one", None, "other"]


def test_the_usual_stack_is_not_taken_for_another():
    table, chance = StackTable(BlackBox(None, {})), random.Random(0)

    def numbers(way):
        if not way:
            frame = sys._getframe(1)
            return table.number_of_usual(frame), table.number_of(frame)
        if way[0] == "a":
            return numbers(way[1:])
        return numbers(way[1:])

    found = [
        numbers("".join(chance.choices("ab", k=chance.randrange(3))) + "a") for _ in range(200)
    ]
    assert all(usual == exact for usual, exact in found)
    assert len(set(found)) == 7
