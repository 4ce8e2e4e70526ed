"""The store, reduced to calls that never wait for a key and are safe on every torch."""

from __future__ import annotations

import json
import secrets
import threading
import time
from typing import Any, Callable, Iterator, Sequence

from .._report.report import to_json

# torch 1.9 builds the result of `get` without the GIL, which only large values survive.
_SMALLEST_VALUE = 600
_BATCH = 512


class StoreLostError(Exception):
    """A store call failed. A client is never trusted again after that."""


class Link:
    def __init__(self, store: Any, prefix: str, grows: bool) -> None:
        """`grows` marks a store that gets larger with every `add`, as a file does."""
        self._store, self._prefix, self.grows = store, prefix, grows
        self._counts: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self.lost: Exception | None = None
        #: When the call in progress began, or None.
        self.busy_since: float | None = None

    def under(self, prefix: str) -> Link:
        """The same client with other keys. Use only one of the two from here on."""
        return Link(self._store, prefix, self.grows)

    def close(self) -> None:
        self.lost = self.lost or StoreLostError("closed")
        if self.busy_since is None:
            self._store = None

    def bump(self, key: str, amount: int = 1) -> int:
        value: int = self._call("add", self._prefix + key, amount)
        if self.grows:
            self._call("set", f"{self._prefix}{key}!{secrets.token_hex(6)}", "")  # see `count`
        return value

    def count(self, key: str) -> int:
        if not self.grows:
            return int(self._call("add", self._prefix + key, 0))
        # Each bump adds a key, and the number of keys can be read without writing.
        keys = self._call("num_keys")
        if self._counts.get(key, (-1, 0))[0] != keys:
            if len(self._counts) > 64:
                self._counts.clear()
            self._counts[key] = keys, self._call("add", self._prefix + key, 0)
        return self._counts[key][1]

    def put(self, key: str, value: object) -> None:
        self._call("set", self._prefix + key, to_json(value).ljust(_SMALLEST_VALUE))

    def get(self, key: str) -> Any:
        """Read a key that is known to exist: a `get` that waits can hang, or spoil the client."""
        return json.loads(self._call("get", self._prefix + key))

    def get_many(self, keys: Sequence[str]) -> Iterator[Any]:
        if len(keys) < _BATCH // 8 or not hasattr(self._store, "multi_get"):
            yield from map(self.get, keys)
            return
        for start in range(0, len(keys), _BATCH):
            batch = [self._prefix + key for key in keys[start : start + _BATCH]]
            yield from map(json.loads, self._call("multi_get", batch))

    def discard(self, key: str) -> None:
        """Not every store can delete a key, and none needs to."""
        if not self.grows:
            self._call("delete_key", self._prefix + key, optional=True)

    def post(self, key: str, value: object) -> None:
        """`put`, for a reader who cannot know whether the key exists."""
        self.put(key, value)
        self.bump(f"{key}?")

    def fetch(self, key: str) -> Any:
        """What was posted, or None."""
        return self.get(key) if self.count(f"{key}?") else None

    def _call(self, method: str, *args: object, optional: bool = False) -> Any:
        with self._lock:
            if self.lost is not None:
                raise StoreLostError(str(self.lost))
            if self._store is None:
                raise StoreLostError("this backend has no store")
            self.busy_since = time.monotonic()
            try:
                return getattr(self._store, method)(*args)
            except (RuntimeError, OSError) as error:
                if optional:
                    return None
                self.lost = error.with_traceback(None)
                raise StoreLostError(str(error)) from None
            finally:
                self.busy_since = None


def poll(condition: Callable[[], Any], seconds: float, ranks: int) -> Any:
    """Return the first true result of `condition`, or its last one after `seconds`.

    The pauses grow with the wait and with the number of `ranks` that poll, to spare the store.
    """
    began = time.monotonic()
    while not (result := condition()) and (waited := time.monotonic() - began) < seconds:
        time.sleep(min(pause_after(waited, ranks), seconds - waited))
    return result


def pause_after(waited: float, ranks: int, longest: float = 1.0) -> float:
    """However many `ranks` poll, together they do so no more than 8,000 times a second."""
    return max(min(waited / 10, longest), ranks / 8000, 0.002)
