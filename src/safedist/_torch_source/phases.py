"""The part of a training step that a function belongs to."""

from __future__ import annotations

import re
from types import FrameType

from .compilers import is_building_extension, is_compiling
from .frames import is_backward, is_torchs

DATA, FORWARD, BACKWARD, OPTIMIZER = "data", "forward", "backward", "optimizer"
COMPILING, SAVING = "compiling", "saving"

_SAVING = re.compile(r"/torch/distributed/checkpoint/|/safetensors/torch\.py")
_LOADERS = re.compile(r"/torch/utils/data/dataloader\.py|/torchdata/stateful_dataloader/")


def batches_yielded(frame: FrameType) -> int | None:
    """If this is the frame in which a DataLoader fetches a batch: how many it has given so far."""
    code = frame.f_code
    if code.co_name != "__next__" or not code.co_filename.endswith("/utils/data/dataloader.py"):
        return None
    return getattr(frame.f_locals.get("self"), "_num_yielded", None)


def phase_of(file: str, function: str) -> str:
    """Empty for a function that decides nothing."""
    if _LOADERS.search(file):
        return DATA
    if _SAVING.search(file) or (file.endswith("/torch/serialization.py") and function == "save"):
        return SAVING
    if not is_torchs(file):
        return ""
    if is_compiling(file, function) or is_building_extension(file, function):
        return COMPILING
    if is_backward(file):
        return BACKWARD
    if file.endswith("/nn/modules/module.py") and function == "_call_impl":
        return FORWARD
    return OPTIMIZER if "/optim/" in file else ""
