"""The latest file that the script has saved, and whether it has loaded any."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import replace
from typing import Callable

from ..._base.secrets.redaction import redact
from ..._core.evidence.training import Saved
from ..._system.python.objects import instances_of
from ..._system.torch import writers
from ..._system.torch.patching import Patches
from .probe_renames import Renames


class Checkpoints:
    """Owns the patches on the writers. Any thread of the script's may save."""

    def __init__(self, step: Callable[[], int], note_save: Callable[[Saved], None]) -> None:
        self._step, self._note_save = step, note_save
        self._writers: writers.Writers | None = None
        self._begun: dict[str, Saved] = {}
        self._renames = Renames(note_save)
        self.may_have_loaded = False
        #: What the attempt before this one had saved.
        self.before_restart: Saved | None = None

    def patch(self, patches: Patches) -> None:
        self._writers = writers.Writers(patches, self._begin, self._finish)
        patches.on_undo(self._renames.close)

    def patch_new_libraries(self) -> None:
        if self._writers is not None:
            self._writers.patch_imported()

    def note_restart(self) -> None:
        """A model that is older than the watch may have been loaded unseen."""
        self.may_have_loaded |= bool(instances_of(writers.MODULE))

    def note_load(self, *_: object, **__: object) -> None:
        self.may_have_loaded = True

    def recall(self, saved: Saved) -> None:
        # `from_pretrained` reads safetensors in a way that cannot be seen.
        is_hidden = saved.path.endswith(".safetensors") and "huggingface_hub" in sys.modules
        if saved.step and saved.is_finished and not is_hidden:
            self.before_restart = saved

    def _begin(self, name: str) -> None:
        self._renames.forget()
        path = redact(os.path.abspath(name))
        if path != os.devnull:
            self._begun = {
                **dict(list(self._begun.items())[-8:]),
                name: Saved(path, self._step(), time.time(), is_after_load=self.may_have_loaded),
            }
            self._note_save(self._begun[name])

    def _finish(self, name: str) -> None:
        if (saved := self._begun.pop(name, None)) is not None:
            self._note_save(saved := replace(saved, is_finished=True))
            self._renames.follow(os.path.abspath(name), saved)
