"""Digests of a few of the batches that one DDP model gets."""

from __future__ import annotations

import zlib
from collections import deque
from types import FrameType
from typing import Any

from ..._base.frames import Frame
from ..._system.torch import host_copies, training
from .facts import Batch
from .probe_lines import line_of
from .probe_traffic import Traffic
from .same_data import PASSES

#: Many, since most elements of an input may be zero or padding.
_ELEMENTS = 4096


class Batches:
    """Owns the samples of one model's inputs. The trainer takes them, and another thread reads."""

    def __init__(self, traffic: Traffic) -> None:
        #: What is exchanged between a sampled forward pass and its backward pass.
        self._traffic, self.floats_exchanged = traffic, 0
        self.landed: list[Batch] = []
        self.line: Frame | None = None
        self._passes = 0
        #: Whether the trainer need call `note_forward`, and `note_loss`.
        self.wants_more, self.awaits_loss = True, False
        self._inputs: host_copies.Copy | None = None
        self._pending: deque[tuple[host_copies.Copy, host_copies.Copy]] = deque()

    def note_forward(self, wrapper: Any, frame: FrameType) -> None:
        if not wrapper.module.training:
            return
        self._passes += 1
        self.wants_more = self._passes < PASSES[-1]
        if self._passes in PASSES and self._inputs is None and host_copies.may_copy():
            found = map(host_copies.readable, training.inputs_in(frame))
            tensors = sorted((t for t in found if t is not None), key=lambda t: -t.numel())
            if tensors:
                self._inputs, self.line = host_copies.Copy(tensors, _ELEMENTS), line_of(frame)
                self._traffic.begin()
                self.awaits_loss = True

    def note_loss(self, loss: Any) -> None:
        if self._inputs is not None and (loss := host_copies.readable(loss)) is not None:
            self._pending.append((host_copies.Copy([loss], 1), self._inputs))
            self._traffic.read()
            self._inputs, self.awaits_loss = None, False
            self.floats_exchanged = max(self.floats_exchanged, self._traffic.floats)

    def read(self) -> None:
        while self._pending and all(copy.has_landed() for copy in self._pending[0]):
            loss, inputs = (copy.take() for copy in self._pending.popleft())
            digests = (zlib.crc32(data) for data in (b"".join(inputs), inputs[0], loss[0]))
            self.landed.append(Batch(*digests))
