"""Saving a checkpoint at a step that every rank has reached."""

from __future__ import annotations

import functools
import os
import pickle
import threading
from time import monotonic
from typing import Any, Callable

from ..._base.log import log
from ..._base.secrets.redaction import redact
from ..._base.text import excerpt
from ..._core.evidence.training import Saved
from ..._core.snapshot import Announcement
from ..._system.torch import states
from .. import sessions
from . import contents, generators, sharded, storage, sums
from .contents import BY_RANK, RANDOM, STEP, WRITERS
from .kept import NOT_PLAIN, Kept
from .loading import SLOW_DISK
from .ownership import Ownership
from .team import Team
from .trust import Trust

SAVE, END_OF_SAVE = "checkpoint.save", "the end of checkpoint.save"
NOT_SAVED = "not-saved"
_OUT_OF_REACH = "the other ranks hold a part of the state, and can no longer be reached"


class Saver:
    """Owns the write that is under way. The trainer calls it."""

    def __init__(
        self, path: str, kept: Kept, team: Team, ownership: Ownership, trust: Trust | None
    ) -> None:
        """There is no `trust` in a job that safedist does not watch."""
        self._path, self._kept, self._team, self._trust = path, kept, team, trust
        self._ownership = ownership
        self.longest = 0.0
        self._writer: threading.Thread | None = None
        self._trouble = self._told = ""

    def save(self, step: int, waits: bool) -> bool:
        """Every rank calls it. Unless it `waits`, the script goes on while the file is written."""
        team, began = self._team, monotonic()
        if waits:
            self.await_write()
        self._kept.reshard()
        team.meet(SAVE, self._kept.size() / SLOW_DISK * waits)
        if refusal := next(filter(None, team.share(self._why_not())), ""):
            if team.rank == 0:
                self._tell(step, refusal, again=waits)
            return False
        differing = self._ownership.compare(self._kept.objects.keys() - self._kept.sharded)
        self._ownership.remember(step)
        split = sharded.split(self._kept, team) if self._kept.sharded else sharded.Split({}, {}, {})
        content = self._content(step, differing, split)
        if self._kept.sharded:
            write = functools.partial(self._write_folder, content, split)
            self._write(step, began, write, again=waits)
        elif team.is_writer:
            self._begin_write(step, began, functools.partial(self._write_file, content), waits)
        # A script may write into the folder, which is away for a moment when it is replaced.
        if not waits and not self._kept.sharded:
            return True
        self.await_write()
        team.meet(END_OF_SAVE, self._kept.size() / SLOW_DISK)
        return not any(team.share(self._trouble))

    def save_alone(self, step: int, waits: bool) -> bool:
        """Save without the other ranks, whose own states are then those of the last save."""
        kept, began = self._kept, monotonic()
        if waits:
            self.await_write()
        if not self._team.is_writer:
            return False
        is_whole = kept.is_replicated(
            p for o in kept.objects.values() for p in states.parameters_of(o)
        )
        is_split = any(map(states.is_zero, kept.objects.values())) or not is_whole
        if refusal := _OUT_OF_REACH if is_split else self._why_not():
            self._tell(step, refusal, again=waits)
            return False
        own = {name: kept.state_dict() for name, kept in kept.objects.items()}
        content = {STEP: step, **contents.on_host(own), BY_RANK: self._ownership.by_rank({})}
        write: Callable[[dict[str, Any]], None] = self._write_file
        if lost := self._ownership.lost_without_others():
            content[BY_RANK] = [{**theirs, WRITERS: lost} for theirs in content[BY_RANK]]
            # A script's last save must have its weights. Any other would push a whole one out.
            is_last = waits and storage.step_in(self._path) < step
            write = functools.partial(self._write_without, lost, is_last)
        self._begin_write(step, began, functools.partial(write, content), again=waits)
        if waits:
            self.await_write()
        return not self._trouble

    def await_write(self) -> None:
        if self._writer is not None:
            self._writer.join()

    def _why_not(self) -> str:
        if self._writer is not None and self._writer.is_alive():
            return "the write of the checkpoint before it has not ended"
        # Reading the weights waits for the GPU, and only then is a cancelled collective known.
        reason, trust = self._kept.why_not_finite(self._kept.parameters()), self._trust
        return reason or (trust.why_spoilt() or trust.why_not_now if trust else "")

    def _content(self, step: int, differing: list[str], split: sharded.Split) -> dict[str, Any]:
        """The dict that a writer saves. It is empty on the other ranks."""
        kept, team = self._kept, self._team
        whole: dict[str, Any] = {}
        for name, held in kept.objects.items():
            if states.is_zero(held):
                for writer in sorted(set(team.writers)):
                    held.consolidate_state_dict(writer)
                    whole.update({name: held.state_dict()} if writer == team.rank else {})
            elif name not in kept.sharded and (team.is_writer or name in differing):
                whole[name] = held.state_dict()
        whole = contents.on_host(whole)
        own = {**{name: whole[name] for name in differing if name in whole}, **split.own}
        own[RANDOM] = generators.present_state()
        by_rank = list(
            map(contents.from_own_bytes, team.gather(contents.to_bytes(own), team.is_writer))
        )
        return {STEP: step, **whole, **split.whole, BY_RANK: by_rank} if team.is_writer else {}

    def _begin_write(self, step: int, began: float, write: Callable[[], None], again: bool) -> None:
        # It counts as a thread of the script's, so that an exit and a failed job both wait for it.
        self._writer = threading.Thread(
            target=self._write, args=(step, began, write, again), name="checkpoint", daemon=False
        )
        self._writer.start()

    def _write(self, step: int, began: float, write: Callable[[], None], again: bool) -> None:
        try:
            write()
        except (
            OSError,
            pickle.PickleError,
            TypeError,
            AttributeError,
            storage.RefusedError,
        ) as error:
            self._trouble = excerpt(getattr(error, "strerror", None) or str(error), 300)
            if self._team.is_writer:
                self._tell(step, self._trouble, again)
        else:
            self._trouble = self._told = ""
            if self._team.is_writer:
                note_saved(self._path, step)
        self.longest = max(self.longest, monotonic() - began)

    def _write_file(self, content: dict[str, Any]) -> None:
        storage.write(self._path, content)
        self._check_plain(content)

    def _check_plain(self, content: dict[str, Any]) -> None:
        if not contents.is_loadable(content):
            message = f"resume will refuse an object in {self._path}. {NOT_PLAIN}"
            log.warn_once("plain state", message)

    def _write_without(self, lost: list[str], is_last: bool, content: dict[str, Any]) -> None:
        """Write content that has only this rank's state of the `lost` objects."""
        reason = f"each rank has its own {', '.join(lost)}, and the others can no longer be reached"
        writers = f"rank {self._team.rank}'s"
        if not is_last:
            storage.write_partial(self._path, content)
            partial = storage.partial_of(self._path)
            raise storage.RefusedError(f"{reason}. {partial} has {writers} state")
        self._write_file(content)
        log.warning("resume", f"{reason}, so step {content[STEP]} is saved with only {writers}")

    def _write_folder(self, content: dict[str, Any], split: sharded.Split) -> None:
        team = self._team
        draft = team.share(storage.new_draft(self._path))[0]
        try:
            sharded.write_tensors(split.tensors, draft)
            by_file = sums.sums_of(draft, team)
            if team.is_writer:
                storage.write_new(f"{draft}/{storage.REST}", {**content, sums.SUMS: by_file})
                storage.put_in_place(draft, self._path)
                self._check_plain(content)
        finally:
            if team.is_writer:
                storage.remove(draft)

    def _tell(self, step: int, reason: str, again: bool) -> None:
        """Periodic saves that fail for the same reason are told once."""
        if again or reason != self._told:
            self._told, text = reason, f"step {step} is not saved to {self._path}: {reason}"
            if (running := sessions.current()) is not None:
                running.tell_node(Announcement(f"{NOT_SAVED} {step}", NOT_SAVED, text))
            else:
                log.warning(NOT_SAVED, text)


def note_saved(path: str, step: int) -> None:
    if (running := sessions.current()) is not None:
        running.observer.note_save(Saved(redact(path), step, os.stat(path).st_mtime, True))
