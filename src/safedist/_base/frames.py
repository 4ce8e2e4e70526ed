"""One line of a stack, and how it is printed."""

from __future__ import annotations

import os.path
from dataclasses import dataclass

from .text import shorten


@dataclass(frozen=True)
class Frame:
    """A place in the source, with the text of its line where that is known."""

    file: str
    line: int
    function: str
    code: str = ""


def name_place(frame: Frame) -> str:
    # The folder tells apart the many files that are called utils.py or __init__.py.
    name = frame.file if not os.path.isabs(frame.file) else "/".join(frame.file.split("/")[-2:])
    return f"{name}:{frame.line}"


def frame_line(frame: Frame) -> str:
    return f"{name_place(frame)} in {frame.function}    {shorten(frame.code, 100)}".rstrip()
