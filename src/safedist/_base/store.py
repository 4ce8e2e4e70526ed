"""The job's store: calls that never wait for a key, the event counter, and a thread for both."""

from __future__ import annotations

import json
import secrets
import threading
from collections import deque
from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar

from .codec import to_json
from .log import log
from .timing import CLOCK, SHORTEST_PAUSE, Clock

_Result = TypeVar("_Result")
# torch 1.9 builds the result of `get` without the GIL, which only large values survive.
_SMALLEST_VALUE = 600
_BATCH = 512
#: However many ranks poll, together they call the store no more often in a second.
MOST_POLLS = 8000

#: The key of the event counter. It holds three counts, so that one call reads them all.
EVENTS = "events"
#: Adding one of these to the event counter raises its count by one.
ROUND, DEPARTURE, STATUS_REQUEST = 1, 1 << 24, 1 << 46


class StoreLostError(Exception):
    """A store call failed. A client is never trusted again after that."""


class StoreClient:
    """Owns one connection, for JSON values and counters. Any thread may call it, and may hang."""

    def __init__(self, store: Any, prefix: str, is_append_only: bool, clock: Clock = CLOCK) -> None:
        """A store that `is_append_only` gets larger with every `add`, as a file does."""
        self._store, self._prefix = store, prefix
        self.is_append_only, self.clock = is_append_only, clock
        self._counters: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self._busy_since: float | None = None
        self._loss: str | None = None

    @property
    def is_lost(self) -> bool:
        return self._loss is not None

    def hangs(self, patience: float) -> bool:
        """Whether the call in progress has lasted longer than `patience`."""
        since = self._busy_since
        return since is not None and self.clock.now() - since > patience

    def is_cut_off(self, patience: float = 3.0) -> bool:
        return self.is_lost or self.hangs(patience)

    def with_prefix(self, prefix: str) -> StoreClient:
        """A client with the same connection and other keys. Use only one of the two from now."""
        return StoreClient(self._store, prefix, self.is_append_only, self.clock)

    def close(self) -> None:
        self._loss = self._loss or "closed"
        if self._busy_since is None:
            self._store = None

    def add(self, key: str, amount: int = 1) -> int:
        value: int = self._call("add", self._prefix + key, amount)
        if self.is_append_only:
            self._call("set", f"{self._prefix}{key}!{secrets.token_hex(6)}", "")
        return value

    def read_counter(self, key: str) -> int:
        if not self.is_append_only:
            return int(self._call("add", self._prefix + key, 0))
        # Each `add` also sets a new key, and the number of keys can be read without writing.
        keys = self._call("num_keys")
        if self._counters.get(key, (-1, 0))[0] != keys:
            if len(self._counters) > 64:
                self._counters.clear()
            self._counters[key] = keys, self._call("add", self._prefix + key, 0)
        return self._counters[key][1]

    def set(self, key: str, value: object) -> None:
        self._call("set", self._prefix + key, to_json(value).ljust(_SMALLEST_VALUE))

    def get_existing(self, key: str) -> Any:
        """Read a key that is known to exist: a `get` that waits can hang, or spoil the client."""
        return json.loads(self._call("get", self._prefix + key))

    def get_many(self, keys: Sequence[str]) -> Iterator[Any]:
        if len(keys) < _BATCH // 8 or not hasattr(self._store, "multi_get"):
            yield from map(self.get_existing, keys)
            return
        for start in range(0, len(keys), _BATCH):
            batch = [self._prefix + key for key in keys[start : start + _BATCH]]
            yield from map(json.loads, self._call("multi_get", batch))

    def discard(self, key: str) -> None:
        """Delete a key if the store can. Nothing relies on it."""
        if not self.is_append_only:
            self._call("delete_key", self._prefix + key, optional=True)

    def await_server(self) -> None:
        """Return once the server is through with every earlier call.

        That of torch 1.9 answers an `add` before it has finished, and crashes if it is freed then.
        """
        self._call("num_keys", optional=True)

    def publish(self, key: str, value: object) -> None:
        """`set`, for a reader who cannot know whether the key exists."""
        self.set(key, value)
        self.add(f"{key}?")

    def get_if_published(self, key: str) -> Any:
        """The value that `publish` has set, or None if there is none yet."""
        return self.get_existing(key) if self.read_counter(f"{key}?") else None

    def wait_until(self, condition: Callable[[], _Result], timeout: float, pollers: int) -> _Result:
        """As `Clock.wait_until`, with pauses that spare a store which `pollers` ranks ask."""
        return self.clock.wait_until(condition, timeout, interval_for(pollers))

    def wait_for_count(
        self,
        key: str,
        total: int,
        timeout: float,
        pollers: int | None = None,
        on_pause: Callable[[], None] = lambda: None,
    ) -> bool:
        """Wait until `total` ranks have added to `key`. `on_pause` may raise to end the wait."""

        def is_complete() -> bool:
            if self.read_counter(key) >= total:
                return True
            on_pause()
            return False

        return self.wait_until(is_complete, timeout, total if pollers is None else pollers)

    def _call(self, method: str, *args: object, optional: bool = False) -> Any:
        with self._lock:
            if self._loss is not None:
                raise StoreLostError(self._loss)
            if self._store is None:
                raise StoreLostError("this backend has no store")
            self._busy_since = self.clock.now()
            try:
                return getattr(self._store, method)(*args)
            except (RuntimeError, OSError) as error:
                if optional:
                    return None
                self._loss = str(error)
                raise StoreLostError(self._loss) from None
            finally:
                self._busy_since = None


def interval_for(pollers: int) -> float:
    """The shortest pause between two polls of each of that many ranks."""
    return max(pollers / MOST_POLLS, SHORTEST_PAUSE)


class Events(NamedTuple):
    """How many events of each kind there have been in this attempt of the job."""

    rounds: int
    departures: int
    status_requests: int


def read_events(client: StoreClient) -> Events:
    status_requests, rest = divmod(client.read_counter(EVENTS), STATUS_REQUEST)
    departures, rounds = divmod(rest, DEPARTURE)
    return Events(rounds, departures, status_requests)


class StoreWorker:
    """Owns one thread, which runs the submitted tasks, then `cycle`, and then waits for `pause()`.

    It ends when it is stopped or the store is lost. Any thread may call its methods.
    """

    def __init__(
        self,
        name: str,
        purpose: str,
        cycle: Callable[[], None],
        pause: Callable[[], float],
        clock: Clock,
    ) -> None:
        """`purpose` completes the warning "could not ..."."""
        self._name, self._purpose, self._cycle, self._pause = name, purpose, cycle, pause
        self._clock = clock
        self.is_stopped = False
        self._tasks: deque[tuple[Callable[[], object], threading.Event]] = deque()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._thread = self._clock.start_thread(self._name, self._run)

    def submit(self, task: Callable[[], object]) -> threading.Event:
        """Queue `task`. The returned event is set once it has run, and never if it fails."""
        done = threading.Event()
        self._tasks.append((task, done))
        self.wake()
        return done

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self.is_stopped = True
        self.wake()
        # A thread that returns from torch's C++ while Python shuts down aborts the process.
        if self._thread is not None:
            self._clock.join(self._thread, 1.0)

    def _run(self) -> None:
        while not self.is_stopped:
            self._wake.clear()
            try:
                while self._tasks:
                    task, done = self._tasks.popleft()
                    task()
                    done.set()
                self._cycle()
            except StoreLostError:
                return
            except Exception as error:
                log.trouble(self._purpose, error)
            if not self.is_stopped:
                self._clock.wait(self._wake, self._pause())
