"""What the commands say on stderr, beside their output."""

from __future__ import annotations

import sys

from .._base.text import printable


def say(text: str) -> None:
    print(printable(f"safedist: {text}"), file=sys.stderr)


def reason_of(error: Exception) -> str:
    """The error's words. For an OSError, without its number and its path."""
    return getattr(error, "strerror", None) or str(error)
