"""Where `safedist status` leaves its requests. It has a thread, since a file system can hang.

A request is an empty file ID.ask. A job that has seen it writes ID.TOKEN.wait, then ID.TOKEN.json.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque

from .._background import start_thread
from .._codec import to_json
from .._host.folder import ANSWER_SCHEMA, REQUESTS
from .._log import log
from .._store.client import StoreLostError
from .status_round import StatusRound

_PERIOD = 0.5
_REMEMBERED = 16


class StatusServer:
    """Owns the thread that looks for requests and answers them."""

    def __init__(
        self, status_round: StatusRound, token: str, report_folder: str, world_size: int
    ) -> None:
        self._round, self._token, self._report_folder = status_round, token, report_folder
        # The report folder may be on a file system that every host of the job shares.
        self._shared_period = max(2 * _PERIOD, world_size / 256)
        self._seen: set[str] = set()
        self._claimed: deque[str] = deque()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def open(self, node_folder: str | None, report_root: str) -> None:
        self._thread = start_thread("status", lambda: self._run(node_folder, report_root))

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join(1.0)

    def _run(self, node_folder: str | None, report_root: str) -> None:
        due = time.monotonic() + self._shared_period * (os.getpid() % 97) / 97
        local = [os.path.join(node_folder, REQUESTS)] if node_folder else []
        shared = os.path.join(report_root, REQUESTS)
        while not self._closed.wait(_PERIOD):
            folders = local
            if time.monotonic() >= due:
                due = time.monotonic() + self._shared_period - _PERIOD / 2
                folders = [*local, shared]
            for folder in folders:
                # There is nearly always no folder, and an exception costs more than a look.
                if os.access(folder, os.F_OK):
                    with log.guard("answer `safedist status`"):  # noqa: SIM117
                        with contextlib.suppress(OSError, StoreLostError):
                            self._serve(folder)

    def _serve(self, folder: str) -> None:
        for name in os.listdir(folder):
            request, _, suffix = name.partition(".")
            if suffix == "ask" and request not in self._seen:
                self._seen = {request, *(self._seen if len(self._seen) < 1024 else ())}
                if self._round.claim(request):
                    self._claimed.append(request)
                    if len(self._claimed) > _REMEMBERED:
                        self._round.forget(self._claimed.popleft())
                    self._answer(os.path.join(folder, request))

    def _answer(self, stem: str) -> None:
        draft = f"{stem}.{self._token}.wait"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "w") as file:
            ranks = self._round.collect()
            answer = {"schema": ANSWER_SCHEMA, "folder": self._report_folder, "ranks": ranks}
            file.write(to_json(answer))
        os.rename(draft, f"{stem}.{self._token}.json")
