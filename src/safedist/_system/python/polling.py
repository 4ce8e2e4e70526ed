"""Telling from the script's source that a line waits for a file to appear."""

from __future__ import annotations

import ast

from ..._base.frames import Frame
from . import sources
from .outline import name_of_call

_LOOKS = {"exists", "isfile", "is_file", "isdir", "is_dir", "listdir", "iterdir", "glob"}


def polls_for_file(frame: Frame) -> bool:
    """Whether the line is the look or the sleep of a loop that looks for a file and sleeps."""
    nodes = ast.walk(sources.tree_of(frame.file))
    loops = [node for node in nodes if isinstance(node, (ast.While, ast.For))]
    around = [loop for loop in loops if loop.lineno <= frame.line <= (loop.end_lineno or 0)]
    if not around:
        return False
    calls = [node for node in ast.walk(around[-1]) if isinstance(node, ast.Call)]
    looks = {call.lineno for call in calls if name_of_call(call) in _LOOKS}
    sleeps = {call.lineno for call in calls if name_of_call(call) == "sleep"}
    return bool(looks and sleeps) and frame.line in looks | sleeps
