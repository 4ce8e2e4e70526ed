"""Blanking this process's secrets, and whatever else looks like one."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import sys
from functools import lru_cache
from typing import Iterable, Mapping
from urllib.parse import quote, quote_plus

from .patterns import REDACTED, blank_patterns, blank_private_keys
from .values import Value, is_readable, secrets_among, values_in


class _Redactor:
    """Owns the spellings of one set of secrets. Any thread may call it."""

    def __init__(self, secrets: set[str]) -> None:
        words = {s for s in secrets if len(s) <= 12 and s.isalnum() and is_readable(s)}
        # A password such as "postgres" stays inside a path or a longer name.
        alone = rf"(?<![\w/<])(?:{'|'.join(sorted(words))})(?![\w/]|\.\w)"
        self._words = re.compile(alone) if words else None
        spellings = {spelling for secret in secrets - words for spelling in _spellings(secret)}
        self._spellings = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))

    def blank(self, text: str) -> str:
        # A private key is known by its lines, so they must still be there.
        text = blank_private_keys(text)
        for spelling in self._spellings:
            text = text.replace(spelling, REDACTED)
        return blank_patterns(self._words.sub(REDACTED, text) if self._words else text)


def redact(text: str, environ: Mapping[str, str] | None = None) -> str:
    """Blank the secrets of this process, or else of `environ`, and what looks like a credential.

    Call it before the text is shortened: half a secret can no longer be recognised.
    """
    if environ is None:
        return _of_this_process().blank(text)
    return _Redactor(secrets_among(_as_values(environ.items()))).blank(text)


def redact_lines(lines: Iterable[str]) -> list[str]:
    """As `redact`, for the lines of source that the stacks of an idle job show again and again."""
    redactor = _of_this_process()
    return [_blank_line(redactor, line) for line in lines]


_blank_line = lru_cache(maxsize=512)(_Redactor.blank)


def _spellings(secret: str) -> set[str]:
    data = secret.encode(errors="replace")
    quoted = repr(secret)[1:-1], repr(data)[2:-1], json.dumps(secret)[1:-1]
    return {secret, *quoted, quote(data), quote(data, safe=""), quote_plus(data)}


def _of_this_process() -> _Redactor:
    return _redactor_for(_variables_now(), tuple(map(str, sys.argv)))


def _variables_now() -> tuple[tuple[str, str], ...]:
    # Another thread may be changing the environment.
    return tuple((name, os.environ.get(name, "")) for name in list(os.environ))


@lru_cache(maxsize=1)
def _redactor_for(variables: tuple[tuple[str, str], ...], arguments: tuple[str, ...]) -> _Redactor:
    return _Redactor(secrets_among([*_AT_START, *_as_values(variables), *values_in(arguments)]))


def _as_values(variables: Iterable[tuple[str, str]]) -> list[Value]:
    return [Value(name, text) for name, text in variables]


def _values_at_start() -> list[Value]:
    """The values at import. A script may take a secret out of its environment, and keep it."""
    values = [Value("HOST", socket.gethostname()), *_as_values(_variables_now())]
    with contextlib.suppress(OSError):
        values.append(Value("DIR", os.getcwd()))
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        values += [Value(name, text) for name, _, text in entries]
    return [*values, *values_in(list(map(str, sys.argv)))]


_AT_START = _values_at_start()
