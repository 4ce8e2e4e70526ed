"""The times that several parts must agree on, and the clock that keeps them.

A time that concerns only one module is a constant of that module.
"""

from __future__ import annotations

import threading
import time
from time import monotonic
from typing import Callable, TypeVar

from .background import start_thread

_Result = TypeVar("_Result")

#: Seconds between the watchdog's looks: at rest, and while its rank waits.
TICK, QUICK_TICK = 0.5, 0.2
#: A watchdog that has not looked for this long cannot run.
SILENT_AFTER = 2 * TICK + 0.3
#: How often a rank at rest asks the store whether a round has begun.
EVENT_PERIOD = 1.5
#: How long the judge of a round waits for a rank's answer.
ANSWER_PATIENCE = EVENT_PERIOD + 1.0
#: Snapshots are taken up to a second apart, so a younger wait may be an artefact of that.
SETTLED = 1.5
#: A collective that a GPU has not finished may only be behind a long kernel.
#: After this long, it is worth a word.
LIKELY_AFTER = 5.0
#: A proven hang is ended once no rank has done anything but wait for this long.
QUIET_FOR = 2.0
#: So long before a timeout on a GPU, the ranks begin to measure what its end would cut short.
LAST_LOOK = 4.0
#: The stuck rank of a failed job is left to finish a sleep that has at most this long to go.
LONGEST_PAUSE = 300.0
#: A rank for which others wait is named once it has been idle for this long.
IDLE_NOTICE = 15.0
#: The longest time between two looks at whether a rank is still idle.
IDLE_PERIOD = IDLE_NOTICE / 4
#: However short the timeout, the ranks' pace is compared over at least this long.
SHORTEST_WINDOW = 6.0
#: The first pause between two tries of anything that is polled.
SHORTEST_PAUSE = 0.002


def margin_for(timeout: float) -> float:
    """How much later than the watchdog torch gives up: time for a verdict, and then for hooks."""
    return min(max(timeout / 20, 2 * ANSWER_PATIENCE), 30.0)


def notice_after(timeout: float | None) -> float:
    """How long a wait lasts before it is announced."""
    return 60.0 if timeout is None else min(60.0, timeout / 2)


def pause_after(waited: float, interval: float = SHORTEST_PAUSE, longest: float = 1.0) -> float:
    """The pause between two tries grows from `interval` to a tenth of the time already waited."""
    return max(min(waited / 10, longest), interval)


class Clock:
    """Time, pauses and threads. It has no state. Tests of the protocols pass a simulated one."""

    def now(self) -> float:
        return monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait(self, event: threading.Event, seconds: float) -> bool:
        return event.wait(seconds)

    def start_thread(self, name: str, target: Callable[[], object]) -> threading.Thread:
        return start_thread(name, target)

    def join(self, thread: threading.Thread, seconds: float) -> None:
        if thread is not threading.current_thread():
            thread.join(seconds)

    def wait_until(
        self,
        condition: Callable[[], _Result],
        timeout: float,
        interval: float = SHORTEST_PAUSE,
        longest: float = 1.0,
    ) -> _Result:
        """Return the first true result of `condition`, or its last one after `timeout`."""
        began = self.now()
        while not (result := condition()) and (waited := self.now() - began) < timeout:
            self.sleep(min(pause_after(waited, interval, longest), timeout - waited))
        return result


CLOCK = Clock()
