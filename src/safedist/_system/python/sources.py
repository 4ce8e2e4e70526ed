"""The script's source files, which may lie on the very mount whose death is the cause of a hang."""

from __future__ import annotations

import ast
import contextlib
import linecache
import math
import os
from functools import lru_cache

from ..._base.background import Background
from ..._base.settings import STARTED_IN

_PATIENCE = 2.0
_LARGEST = 4 << 20
_lines: dict[str, list[str]] = {}
_changed_at: dict[str, float] = {}
#: While a job is watched, files are read on its threads.
reader: Background | None = None


def lines_of(file: str) -> list[str]:
    """The file's lines, or none if it is missing or does not answer."""

    def read() -> None:
        path = os.path.join(STARTED_IN, file)
        _lines[file] = linecache.getlines(path) or linecache.getlines(file)
        with contextlib.suppress(OSError):
            _changed_at[file] = os.stat(path).st_mtime

    if file not in _lines:
        reader.attempt("sources", read, _PATIENCE) if reader else read()
    return _lines.get(file, [])


def refuse_unless_python(file: str) -> None:
    """Never read this file unless it is Python source.

    It is for a name from a stranger's report, which may be that of a device or of a secret.
    """
    path = os.path.join(STARTED_IN, file)
    if file not in _lines and not (
        path.endswith(".py") and os.path.isfile(path) and os.path.getsize(path) <= _LARGEST
    ):
        _lines[file] = []


def is_older(file: str, moment: float) -> bool:
    """Whether the text of `lines_of` is from before that time. False for a missing file."""
    return bool(lines_of(file)) and _changed_at.get(file, math.inf) <= moment


def line_at(file: str, line: int) -> str:
    return "".join(lines_of(file)[line - 1 : line])


def tree_of(file: str) -> ast.AST:
    return _parse("".join(lines_of(file)))


@lru_cache(maxsize=16)
def _parse(text: str) -> ast.AST:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.parse("")  # the file has been edited since
