"""Other threads' stacks where there is no GIL. The copies can be made on any Python."""

import sys
import threading
from pathlib import Path

import pytest

import safedist
from safedist._system.python import frame_copies, stacks


@pytest.fixture
def sleeper(monkeypatch):
    """A thread that waits at a given depth, on a Python that is said to have no GIL."""
    arrived, release, threads = threading.Event(), threading.Lock(), []

    def descend(depth):
        descend(depth - 1) if depth else (arrived.set(), release.acquire())

    def start(depth):
        threads.append(threading.Thread(target=descend, args=[depth], name="saver"))
        threads[0].start()
        arrived.wait()
        return threads[0].ident

    monkeypatch.setattr(frame_copies, "has_gil", lambda: False)
    monkeypatch.delattr(sys, "_current_frames")
    with release:
        yield start
    threads[0].join()


@pytest.mark.parametrize("depth", [2, 200])
def test_a_copy_has_the_lines_and_says_where_it_is_cut(sleeper, monkeypatch, depth):
    monkeypatch.setattr(frame_copies, "_PAUSES_THREADS", True)
    thread = sleeper(depth)
    stack = stacks.all_stacks()[thread]
    assert any(frame.function == "descend" and "arrived.set()" in frame.code for frame in stack)
    assert (stack[0].file == frame_copies.UNKNOWN) == (depth == 200)


def test_a_thread_that_cannot_be_read_is_neither_absent_nor_idle(sleeper, monkeypatch):
    monkeypatch.setattr(frame_copies, "_PAUSES_THREADS", False)
    thread = sleeper(0)
    found = stacks.all_stacks()
    assert [frame.file for frame in found[thread]] == [frame_copies.UNKNOWN]
    assert "thread saver" in stacks.helpers(found, [])
    assert stacks.spots([thread])[thread] != stacks.spots([thread])[thread]


def test_only_one_module_lists_the_frames_of_other_threads():
    files = Path(safedist.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "._current_frames" in file.read_text()] == ["stacks.py"]
