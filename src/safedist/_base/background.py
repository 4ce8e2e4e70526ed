"""safedist's own threads: starting them, telling them from the script's, and giving up on them.

Any use of a file or of the store can hang, so it runs on one of these under a deadline.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from concurrent.futures import Future
from typing import Callable, TypeVar

_Result = TypeVar("_Result")

#: Every thread of safedist's has a name that begins so.
THREAD_PREFIX = "safedist"
#: `threading.enumerate` as it is before safedist hides its own threads from the script.
all_threads = threading.enumerate
_SLICE = 0.25
_this_thread = threading.local()


def threads_of_script() -> list[threading.Thread]:
    return [thread for thread in all_threads() if not thread.name.startswith(THREAD_PREFIX)]


def is_started_by_script(thread: threading.Thread) -> bool:
    """Whether neither safedist nor C++ started it. Python names a thread of C++ "Dummy-"."""
    return not thread.name.startswith((THREAD_PREFIX, "Dummy-"))


def native_id_of(thread: int) -> int:
    """The kernel's number for a thread. Python's note of it is wrong after a fork."""
    if thread == threading.main_thread().ident:
        return os.getpid()
    return next((t.native_id or 0 for t in all_threads() if t.ident == thread), 0)


def own_native_ids() -> list[int]:
    """The kernel's numbers for safedist's threads."""
    return [t.native_id or 0 for t in all_threads() if t.name.startswith(THREAD_PREFIX)]


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        _this_thread.is_own = True
        target()

    thread = threading.Thread(target=run, name=f"{THREAD_PREFIX}-{name}", daemon=True)
    thread.start()
    return thread


def is_own_thread() -> bool:
    """Whether safedist started the calling thread. It takes no lock, unlike a look at names."""
    return hasattr(_this_thread, "is_own")


def call_with_deadline(
    name: str,
    function: Callable[[], _Result],
    seconds: float,
    gives_up: Callable[[], object] = lambda: False,
) -> _Result:
    """Call `function` on a thread of its own, and return its result or raise its exception.

    Raises TimeoutError after `seconds`, or once `gives_up` is true, which is asked four times a
    second. The thread is then left to hang.
    """
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    def has_ended(pause: float) -> bool:
        thread.join(pause)
        return outcome.done()

    thread = start_thread(name, run)
    if not _wait_in_slices(has_ended, seconds, gives_up):
        raise TimeoutError(f"the {name} has not answered")
    return outcome.result()


class Background:
    """A few threads that take tasks from any other. One that hangs is replaced.

    It is for what must still work while Python exits, when a new thread may be refused.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._pid: int | None = os.getpid()
        #: For each topic, the task that has overrun its time.
        self._late: dict[str, threading.Event] = {}
        #: Lets a caller that waits show that it is alive.
        self.while_waiting: Callable[[], None] = lambda: None
        self._threads = [start_thread("tasks", self._serve) for _ in range(3)]

    def submit(self, task: Callable[[], object]) -> threading.Event:
        """Run `task` soon, and return an event that is set at its end. Its errors are dropped."""
        done = threading.Event()

        def run() -> None:
            with contextlib.suppress(Exception):
                task()
            done.set()

        if self._pid == os.getpid():
            self._tasks.put(run)
        else:
            run()
        return done

    def attempt(self, topic: str, task: Callable[[], object], seconds: float) -> bool:
        """Run `task`, and return whether it ended in time.

        While an earlier task of its topic hangs, it is not even begun.
        """
        if topic in self._late and not self._late[topic].is_set():
            return False
        done = self.submit(task)
        if not _wait_in_slices(done.wait, seconds, self.while_waiting):
            self._late[topic] = done
            self.add_thread()
        return done.is_set()

    def await_late(self, topic: str, seconds: float) -> None:
        if topic in self._late:
            self._late[topic].wait(seconds)

    def add_thread(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._threads.append(start_thread("tasks", self._serve))

    def stop(self) -> None:
        """End the threads. Later tasks run on their callers' threads."""
        self._pid = None
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(0.05)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()


def _wait_in_slices(
    wait: Callable[[float], bool], seconds: float, gives_up: Callable[[], object]
) -> bool:
    """Whether `wait` succeeded in time. Counting slices leaves out time spent suspended."""
    while not wait(min(_SLICE, seconds)):
        seconds -= _SLICE
        if seconds <= 0 or gives_up():
            return False
    return True
