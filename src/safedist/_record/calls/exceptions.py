"""The exception, if any, that the script is handling while it makes a call."""

from __future__ import annotations

import sys

from ..._base.errors import SafedistError
from ..._core.snapshot import Error
from ..._system.python import stacks
from ..._system.torch_text.errors import echo_of

#: A handler that makes more calls than this is no clean-up: the script has moved into it.
_MOST_CALLS = 16


class HandledError:
    """Owns the description of the latest such exception. It runs on the script's threads."""

    def __init__(self) -> None:
        self._identity: object = None
        self._error: Error | None = None
        self._calls = self._index = 0
        #: What has ended the script with an error code, and the index of its last call.
        self._exit: tuple[Error, int] | None = None

    def note(self, index: int) -> bool:
        """Note the exception in hand before the call with that index.

        Returns whether there is one, and its handler may still be cleaning up.
        """
        _, error, trace = sys.exc_info()
        if not isinstance(error, Exception) or isinstance(error, (StopIteration, SafedistError)):
            return False
        # The exception itself is not kept, since its frames hold tensors.
        identity = id(error), id(trace), type(error)
        if identity != self._identity or index > self._index + _MOST_CALLS:
            self._identity, self._calls = identity, 0
            self._error = stacks.describe_error(error, echo_of(error))
        self._calls += 1
        self._index = index
        return self._calls <= _MOST_CALLS

    def note_training(self, index: int) -> None:
        """A training step has succeeded. If that was in a handler, the script has moved into it."""
        if self.note(index):
            self._calls = _MOST_CALLS + 1

    def note_exit(self, reason: Error, index: int) -> None:
        """The script has failed after the call with that index. Later calls only clean up."""
        self._exit = reason, index

    def during(self, index: int) -> Error | None:
        """The exception that was in hand during that call, unless it is a backend's echo."""
        is_fresh = index == self._index and self._calls <= _MOST_CALLS
        error = self._error if is_fresh else None
        if self._exit is not None and 0 < index - self._exit[1] <= _MOST_CALLS:
            error = self._exit[0]
        return error if error and not error.echo else None
