"""Several ranks in one process, on a made-up clock and a store in memory.

The threads are real, but only one runs at a time. It gives way when it sleeps or waits, and before
each store call; a seed decides how long such a call takes, and so who gets in between two.

- `simulation` itself is the clock, on which waits take no real time. `client = simulation.client()`
  is a rank's connection to the store.
- `task = simulation.start_thread(name, function)` starts a rank, optionally `after=` some seconds.
- `simulation.run([task, ...])` runs those ranks to their end and returns their results.
  `simulation.run(seconds)` runs for that long.
- Setting `client.link.is_cut` or `.hangs` to True breaks a connection, and `client.link.pause`
  delays a call.
"""

import random
import threading
from collections import Counter

from safedist._base.store import StoreClient
from safedist._base.timing import Clock


class Ended(BaseException):
    """Unwinds a thread that is still there when the simulation is over."""


class Task:
    def __init__(self, name, wake_at):
        self.name, self.wake_at, self.event = name, wake_at, None
        self.turn, self.ended = threading.Semaphore(0), threading.Event()
        self.result = None


class Simulation(Clock):
    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.values, self.counters = {}, Counter()
        self._now, self._tasks, self._errors = 1000.0, [], []
        self._running, self._is_over = None, False
        self._yielded = threading.Semaphore(0)

    def now(self):
        return self._now

    def sleep(self, seconds):
        self.wait(None, seconds)

    def wait(self, event, seconds):
        task = self._running
        if self._is_over:
            raise Ended
        task.event, task.wake_at = event, self._now + seconds
        self._yielded.release()
        task.turn.acquire()
        if self._is_over:
            raise Ended
        return event is not None and event.is_set()

    def start_thread(self, name, target, after=0.0):
        task = Task(name, self._now + after)
        self._tasks.append(task)
        threading.Thread(target=self._live, args=(task, target), daemon=True).start()
        return task

    def join(self, thread, seconds):
        if thread is not self._running:
            self.wait(thread.ended, seconds)

    def client(self, prefix=""):
        """A connection of its own. Its `link` can be made slow, cut or hung."""
        return SimulatedClient(Link(self), prefix)

    def run(self, until, limit=600.0):
        """Run until the tasks in the list `until` have ended, or for that many seconds."""
        is_timed = not isinstance(until, list)
        deadline = self._now + (until if is_timed else limit)
        while is_timed or not all(task.ended.is_set() for task in until):
            ready = [t for t in self._tasks if t.event is not None and t.event.is_set()]
            task = self.random.choice(ready) if ready else self._earliest(deadline)
            if task is None:
                assert is_timed, f"still running: {[t.name for t in until if not t.ended.is_set()]}"
                self._now = deadline
                return None
            self._now = self._now if ready else max(self._now, task.wake_at)
            self._give_turn(task)
            if self._errors:
                raise self._errors[0]
        return [task.result for task in until]

    def close(self):
        self._is_over = True
        while self._tasks:
            self._give_turn(self._tasks[0])

    def _earliest(self, deadline):
        due = [task for task in self._tasks if task.wake_at <= deadline]
        return min(due, key=lambda task: task.wake_at, default=None)

    def _give_turn(self, task):
        self._running = task
        task.turn.release()
        assert self._yielded.acquire(timeout=20), f"{task.name} blocks without the clock"

    def _live(self, task, target):
        task.turn.acquire()
        try:
            task.result = None if self._is_over else target()
        except Ended:
            pass
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._tasks.remove(task)
            task.ended.set()
            self._yielded.release()


class Link:
    """One connection to the store. As torch's does, it keeps counters and values apart."""

    def __init__(self, simulation):
        self.simulation = simulation
        self.is_cut = self.hangs = False
        #: Called before each call with its method and key; returns seconds to pause, or None.
        self.pause = lambda method, key: None

    def set(self, key, value):
        self._arrive().values[key] = value

    def get(self, key):
        assert key in self._arrive().values, f"get({key!r}) would wait for a missing key"
        return self.simulation.values[key]

    def add(self, key, amount):
        self._arrive().counters[key] += amount
        return self.simulation.counters[key]

    def num_keys(self):
        return len(self._arrive().values) + len(self.simulation.counters)

    def delete_key(self, key):
        self._arrive().values.pop(key, None)
        self.simulation.counters.pop(key, None)

    def _arrive(self):
        while self.hangs:
            self.simulation.sleep(1.0)
        if self.is_cut:
            raise RuntimeError("Connection reset by peer")
        return self.simulation


class SimulatedClient(StoreClient):
    """It pauses between two calls, where it holds no lock."""

    def __init__(self, link, prefix):
        super().__init__(link, prefix, False, link.simulation)
        self.link = link

    def with_prefix(self, prefix):
        return SimulatedClient(self.link, prefix)

    def _call(self, method, *args, optional=False):
        chance = self.clock.random
        usual = chance.uniform(0, 0.05) if chance.random() < 0.1 else chance.uniform(0, 0.001)
        self.clock.sleep(self.link.pause(method, args[0] if args else "") or usual)
        return super()._call(method, *args, optional=optional)
