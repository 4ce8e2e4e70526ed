"""Which of the script's threads trains, and what a wait on another one means for it."""

from __future__ import annotations

import threading
from typing import Collection, Mapping, Sequence

from .._background import all_threads, is_started_by_script
from .._frames import Frame
from .._host import stacks
from .._host.blackbox import SLOTS
from .._record.recorder import Recorder
from .._record.steps import Steps
from .._text import redact
from .._torch_source.frames import is_harmless, waits_for_thread
from .stillness import Stillness
from .thread_waits import is_parked

_MOST_SHOWN = 3


class ScriptThreads:
    """Owns the list of threads as of the latest `look`. Used only under the observer's lock."""

    def __init__(self, recorder: Recorder, steps: Steps, still: Stillness) -> None:
        self._recorder, self._steps, self._still = recorder, steps, still
        self._listed: list[threading.Thread] = []
        self._threads: dict[int, threading.Thread] = {}
        #: The thread that communicates. Ray Train, servers and executors train off the main one.
        self.trainer = still.main

    def look(self) -> None:
        recorder, main = self._recorder, self._still.main
        # A thread that is only starting has no ident yet.
        if (listed := all_threads()) != self._listed or 0 in self._threads:
            self._listed = listed
            self._threads = {t.ident or 0: t for t in listed if is_started_by_script(t)}
        latest = {t: c.index for t, c in list(recorder.current.items()) if t in self._threads}
        if self._steps.thread in self._threads:
            self.trainer = self._steps.thread
        elif not latest or latest.get(main, -SLOTS) > recorder.latest - SLOTS:
            self.trainer = main
        else:
            self.trainer = max(latest, key=latest.__getitem__)

    def owner(self, thread: int) -> int:
        """The script's thread behind a call. On a GPU, backward issues them on one of torch's."""
        return thread if thread in self._threads else self.trainer

    def holds_up_script(self, ident: int, is_transfer: bool) -> bool:
        """A daemon thread may wait for ever while the script goes on and finishes."""
        thread = self._threads.get(ident)
        if thread is not None and not thread.daemon:
            return True
        if thread is not None and is_transfer:
            # A listener is the only one to communicate while the script computes.
            is_trainer = ident == self.trainer and self._has_issued_collectives(ident)
            return is_trainer or self._is_joined(thread)
        return ident == self.trainer or not self.is_aside(ident)

    def is_aside(self, thread: int) -> bool:
        """Whether the trainer goes on while this thread waits."""
        trainer_waits = waits_for_thread(self._still.spot(self.trainer).file)
        return thread != self.trainer and not trainer_waits

    def at_work(
        self, threads: Mapping[int, Sequence[Frame]], waiting: Collection[int]
    ) -> list[int]:
        """The threads beside the trainer that may yet save or upload something by themselves."""
        return [
            ident
            for ident, stack in threads.items()
            if ident in self._threads and ident != self.trainer and ident not in waiting
            if stack and not is_harmless(stack) and not self._awaits_threads(ident, stack)
            if not is_parked(ident, stack)
        ]

    def expected_to_call(self, threads: Mapping[int, Sequence[Frame]]) -> int:
        """The trainer, unless it only awaits another thread, which has made the latest call."""
        stack = threads.get(self.trainer, ())
        awaits = any(frame.function in ("join", "result", "_shutdown") for frame in stack[-3:])
        if not awaits or stack[-1].file != threading.__file__:
            return self.trainer
        latest = {t: c.index for t, c in list(self._recorder.current.items()) if t in self._threads}
        return max(latest, key=latest.__getitem__, default=self.trainer)

    def does_the_work(self, thread: int) -> bool:
        """Whether it is the trainer, or the main thread has only set up the groups for it."""
        latest = self._recorder.current.get(self._still.main)
        has_only_set_up = self.trainer == self._still.main and bool(latest and latest.site.meeting)
        return thread == self.trainer or (has_only_set_up and self._outlives_trainer(thread))

    def name_of(self, thread: int) -> str:
        return self._threads[thread].name

    def _outlives_trainer(self, thread: int) -> bool:
        return thread in self._threads and not self._threads[thread].daemon

    def lines(self, threads: Mapping[int, Sequence[Frame]]) -> dict[str, Frame]:
        """Where the other threads are that run the script's own code, those that call first."""
        found: dict[str, Frame] = {}
        callers = self._recorder.current
        for ident, thread in sorted(self._threads.items(), key=lambda t: t[0] not in callers):
            own = [frame for frame in threads.get(ident, ()) if stacks.is_script(frame.file)]
            if own and ident != self.trainer and len(found) < _MOST_SHOWN:
                found[redact(thread.name)] = own[-1]
        return found

    def _has_issued_collectives(self, thread: int) -> bool:
        """Whether it was the last to do so on some group."""
        calls = (group.last_call for group in self._recorder.groups.all())
        return thread == self._steps.thread or any(call and call.thread == thread for call in calls)

    def _awaits_threads(self, ident: int, stack: Sequence[Frame]) -> bool:
        return ident == self._still.main and waits_for_thread(stack[-1].file)

    def _is_joined(self, thread: threading.Thread) -> bool:
        if self._still.spot(self._still.main).file != threading.__file__:
            return False
        return stacks.runs_method_of(stacks.frame_of(self._still.main), thread)
