"""A sharded state in two parts: its tensors, and an outline with a note in the place of each.

The outline is saved like any other state. So a load needs no guess at what a fresh object lacks.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch

from ..._system.torch import checkpoints, cuda, shards
from ..._system.torch.checkpoints import Path
from . import contents

#: In a note, the tensor's key in the folder.
_KEY = "tensor in the folder"


def replaced(state: Any, path: Path, replace: Callable[[Path, Any], Any]) -> Any:
    """A copy of the state at `path`, with what `replace` gives for each tensor or note."""
    if isinstance(state, torch.Tensor) or is_note(state):
        return replace(path, state)
    if isinstance(state, Mapping):
        return {key: replaced(item, (*path, str(key)), replace) for key, item in state.items()}
    if type(state) in (list, tuple):
        return type(state)(replaced(item, (*path, at), replace) for at, item in enumerate(state))
    return state


def is_note(value: Any) -> bool:
    return isinstance(value, dict) and _KEY in value


def note_of(tensor: Any, path: Path) -> dict[str, Any]:
    layout = shards.layout_of(tensor)
    return {
        _KEY: checkpoints.key_of(path),
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).replace("torch.", ""),
        "layout": layout,
        "on gpu": layout is None and tensor.is_cuda,
    }


def stand_in(note: Mapping[str, Any]) -> torch.Tensor:
    """It has the shape and the dtype, and no memory."""
    return torch.empty(note["shape"], dtype=getattr(torch, note["dtype"]), device="meta")


def with_empty_tensors(
    outline: Any, counterpart: Callable[[Path], Any], by_key: dict[str, Any], may_reuse: bool
) -> Any:
    """The state, with tensors that are still to be filled. They are added to `by_key`.

    `counterpart` gives the model's tensor that the one at a path belongs to, if there is one.
    """

    def make(path: Path, note: Any) -> Any:
        if not is_note(note):
            return note
        beside, wanted = counterpart(path), stand_in(note)
        fits = isinstance(beside, torch.Tensor) and beside.shape == wanted.shape
        # A parameter that was whole when it was saved may be split now.
        layout = note["layout"] or ([0] if fits and wanted.dim() else None)
        if may_reuse and fits:
            tensor = beside
        elif layout is not None and shards.is_distributed(beside):
            tensor = shards.new_part(note["shape"], wanted.dtype, layout, beside)
        else:
            device = "cuda" if note["on gpu"] and cuda.is_in_use() else "cpu"
            tensor = torch.empty_like(wanted, device=device)
        by_key[note[_KEY]] = tensor
        return tensor

    return replaced(contents.as_it_was(outline), (), make)
