"""safedist's own logger, which neither reads nor changes the user's logging configuration."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from typing import Any, Iterator, MutableMapping

import structlog

from .secrets.redaction import redact
from .text import printable

_MOST_CAUSES = 5


class Log:
    """The logger.

    Each entry has an event name and fields for programs, and a message for people.
    """

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._troubles: list[dict[str, str]] = []
        self.configure("console")

    def configure(self, log_format: str, **context: object) -> None:
        as_json = [
            structlog.stdlib.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.JSONRenderer(),
        ]
        processors: Any = as_json if log_format == "json" else [_for_console]
        self._logger = structlog.BoundLogger(
            _Stderr(), processors, {"logger": "safedist", **context}
        )

    def info(self, event: str, message: str, **fields: object) -> None:
        self._logger.info(event, message=message, **fields)

    def warning(self, event: str, message: str, **fields: object) -> None:
        self._logger.warning(event, message=redact(message), **fields)

    def error(self, event: str, message: str, **fields: object) -> None:
        self._logger.error(event, message=message, **fields)

    def warn_once(self, topic: str, message: str, **fields: object) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.warning("trouble", message, topic=topic, **fields)

    def trouble(self, task: str, error: BaseException) -> None:
        """Spend the one warning that a failure of safedist's own may cost."""
        if task not in self._warned:
            message = redact(f"could not {task} ({_headline(error)}); carrying on")
            trace = _format_traceback(error)
            self._troubles.append({"topic": task, "message": message, "traceback": trace})
            self.warn_once(task, message, traceback=trace)

    def troubles(self) -> list[dict[str, str]]:
        """The `topic`, `message` and `traceback` of each failure so far, the oldest first."""
        return list(self._troubles)

    @contextlib.contextmanager
    def guard(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.trouble(task, error)


class _Stderr:
    """Writes to descriptor 2: scripts mute sys.stderr, and a stuck thread may hold its lock."""

    def info(self, line: str) -> None:
        data = (line + "\n").encode(errors="backslashreplace")
        with contextlib.suppress(OSError):
            while data and has_stderr():
                data = data[os.write(2, data) :]

    warning = error = info


def has_stderr() -> bool:
    """Whether descriptor 2 is still stderr.

    Once stderr is closed, the next file that the script opens gets descriptor 2.

    Python opens files as not inheritable, while a stderr, redirected or not, is inheritable.
    """
    try:
        return sys.__stderr__ is not None and os.get_inheritable(2)
    except OSError:
        return False


def _for_console(_: object, level: str, event: MutableMapping[str, Any]) -> str:
    # A progress bar leaves its line open.
    start = "\n" if level != "info" and "tqdm.std" in sys.modules else ""
    return printable(f"{start}safedist: {event['message']}")


def _format_traceback(error: BaseException) -> str:
    """The error and its causes, without the source lines, since reading a file can hang."""
    parts: list[str] = []
    cause: BaseException | None = error
    while cause is not None and len(parts) < _MOST_CAUSES:
        frames = "".join(
            f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
            for frame, line in traceback.walk_tb(cause.__traceback__)
        )
        parts.append(f"Traceback (most recent call last):\n{frames}{_headline(cause)}\n")
        cause = cause.__cause__ or cause.__context__
    return redact("\nThat led to:\n\n".join(reversed(parts)))


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


log = Log()
