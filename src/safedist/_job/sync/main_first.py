"""main_first: a block that one rank runs before the others, with its waits on the store."""

from __future__ import annotations

import contextlib
import os
import threading
from datetime import timedelta
from typing import Any, Iterator

import torch.distributed as dist

from ..._base.codec import decode
from ..._base.durations import parse_duration
from ..._base.errors import SafedistError, attach_report
from ..._base.log import log
from ..._base.settings import read_settings
from ..._base.store import StoreLostError
from ..._base.text import file_name, shorten
from ..._core.snapshot import END_OF_MAIN_FIRST, MAIN_FIRST, Phase, Snapshot
from ..._findings.judge import report_crash
from ..._system.launchers import detect
from ..._system.python import stacks
from .. import sessions
from .barrier import GroupStore, barrier, own_group, store_of

_thread = threading.local()


@contextlib.contextmanager
def main_first(
    timeout: float | timedelta | str | None = None, *, per_node: bool = False
) -> Iterator[bool]:
    """Run the block on rank 0, and then on the others. Yields True on the rank that goes first.

    With `per_node`, the lowest rank of each host goes first. `timeout` is for this wait alone. If
    the first rank raises, the others raise SafedistError at once. The block must issue no
    collective, and all ranks leave it together.
    """
    seconds = None if timeout is None else parse_duration(timeout, "timeout")
    world, outer = own_group(None), getattr(_thread, "turn", None)
    if world is None or outer is not None:
        # The first rank is ahead already, and may be the only one that comes here.
        yield True if outer is None else outer.is_first
        return
    turn = _Turn(store_of(world), seconds, per_node)
    turn.await_first()
    _thread.turn = turn
    try:
        yield turn.is_first
    except BaseException as error:
        turn.abandon(error)
        raise
    finally:
        _thread.turn = None
    turn.finish()


class _Turn:
    """One rank's way through one block, on the script's thread."""

    def __init__(self, group_store: GroupStore, timeout: float | None, per_node: bool) -> None:
        self._store, self._client = group_store, group_store.client()
        self._timeout = timeout or group_store.job_timeout()
        self.is_first, self._first, self._followers = _find_first(per_node)
        self._key, self._previous = group_store.next_key(MAIN_FIRST)

    def await_first(self) -> None:
        if self.is_first:
            return
        signs = f"{self._key}/{self._followers}", f"{self._key}/failure?"
        try:
            with self._store.waiting(MAIN_FIRST, self._timeout, self._first) as wait_until:
                wait_until(lambda: any(map(self._client.read_counter, signs)))
            failure = self._client.get_if_published(f"{self._key}/failure")
            if failure:
                self._leave(stays=False)
                raise _echo(failure)
        except StoreLostError as error:
            log.trouble("give main_first its own timeout", error)
            barrier()

    def finish(self) -> None:
        try:
            self._release()
        except StoreLostError as error:
            log.trouble("give main_first its own timeout", error)
            barrier()
        with contextlib.suppress(StoreLostError):
            self._leave(stays=True)
            # On another node, the first rank may have failed meanwhile.
            if failure := self._client.get_if_published(f"{self._key}/failure"):
                raise _echo(failure)

    def abandon(self, error: BaseException) -> None:
        """Keep nobody waiting: the script may catch the error and go on."""
        is_failure = not (isinstance(error, SystemExit) and not error.code)
        with contextlib.suppress(StoreLostError):
            if self.is_first and is_failure:
                self._client.publish(f"{self._key}/failure", _state_after(error))
            self._release()
            self._leave(stays=False)

    def _release(self) -> None:
        if self.is_first:
            with self._store.waiting(MAIN_FIRST, self._timeout):
                self._client.add(f"{self._key}/{self._followers}")

    def _leave(self, stays: bool) -> None:
        # The next collective would have waited for the job's timeout, so this never allows less.
        timeout = max(self._timeout, self._store.job_timeout())
        if self._store.meet(END_OF_MAIN_FIRST, timeout, stays):
            self._client.discard(f"{self._previous}/failure?")
        if self.is_first and stays:
            self._client.discard(f"{self._key}/{self._followers}")


def _find_first(per_node: bool) -> tuple[bool, int | None, str]:
    """Whether this rank goes first, who does if that is known, and a name for all who follow it."""
    rank, running = dist.get_rank(), sessions.watching()
    if per_node and running is not None:
        first = min(running.member.ranks_on_host)
        return rank == first, first, str(first)
    settings = read_settings(os.environ)
    placement = detect(os.environ, settings.detect_scheduler) if per_node else None
    if placement is None or placement.local_rank is None or placement.rank != rank:
        return rank == 0, 0, "0"
    return placement.local_rank == 0, None, f"{file_name(settings.host)}-{placement.agent}"


def _state_after(error: BaseException) -> Snapshot:
    running = sessions.watching()
    state = running.observer.snapshot().outline() if running else Snapshot(dist.get_rank())
    state.phase, state.error = Phase.CRASHED, stacks.describe_error(error, "")
    return state


def _echo(failure: dict[str, Any]) -> SafedistError:
    state = decode(Snapshot, failure)
    assert state.error is not None
    headline = shorten(state.error.headline, 300)
    return attach_report(
        SafedistError(f"rank {state.rank} failed inside main_first with {headline}"),
        report_crash(state),
    )
