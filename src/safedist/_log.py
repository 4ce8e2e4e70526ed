"""safedist's own logger, which neither reads nor changes the user's logging configuration."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Iterator, MutableMapping

import structlog

from ._text import printable


class _Stderr:
    """Writes to descriptor 2: scripts mute sys.stderr, and a stuck thread may hold its lock."""

    def info(self, line: str) -> None:
        data = (line + "\n").encode(errors="backslashreplace")
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(2, data) :]

    warning = error = info


def _add_level(_: object, level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    event["level"] = level
    return event


def _for_console(_: object, level: str, event: MutableMapping[str, Any]) -> str:
    # A progress bar leaves its line open.
    start = "\n" if level != "info" and "tqdm.std" in sys.modules else ""
    return printable(f"{start}safedist: {event['message']}")


class Log:
    """Each entry has an event name and fields for programs, and a message for people."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self.configure("console")

    def configure(self, log_format: str, **context: object) -> None:
        as_json = [
            _add_level,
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
        self._logger.warning(event, message=message, **fields)

    def error(self, event: str, message: str, **fields: object) -> None:
        self._logger.error(event, message=message, **fields)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.warning("trouble", message, topic=topic)

    def trouble(self, task: str, error: BaseException) -> None:
        """Spend the one warning that a failure of safedist's own may cost."""
        self.warn_once(task, f"could not {task} ({type(error).__name__}: {error}); carrying on")

    @contextlib.contextmanager
    def guard(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.trouble(task, error)


log = Log()
