"""torch's own record of collectives, where a release has one.

A recorder is named after its backend: "gloo", "nccl" for ProcessGroupNCCL, and "nccl2".
"""

from __future__ import annotations

import json
import pickle
import sys
from typing import Any, Mapping, NamedTuple

import torch

from ..._base.frames import Frame
from .groups import bindings, release

#: The recorder of ProcessGroupNCCL, whose list of collectives queries CUDA events.
CLASSIC = "nccl"
GLOO = "gloo"
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
# torch names a dtype as C++ does.
_DTYPES = {"Byte": "uint8", "Char": "int8"}


class Counters(NamedTuple):
    """The latest numbers of one group, or -1 before the first."""

    enqueued: int
    started: int
    #: The number of the call that was retired last, which need not be the highest.
    completed: int


class Entry(NamedTuple):
    """One collective in the record."""

    group: str
    op: str
    sequence: int
    op_id: int
    is_transfer: bool
    is_retired: bool
    #: The dtype and shape of its input, if that is one tensor.
    dtype: str
    shape: list[int] | None
    #: Innermost call last; empty unless asked for.
    stack: list[Frame]


def variables_to_turn_on(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that turn the recorder on.

    From 2.5 to 2.10 it is off unless a variable, which is read once, gives it a size.
    """
    is_off = exists(CLASSIC) and release() < (2, 11)
    if not is_off or any(environ.get(name) for name in _SIZE_VARIABLES):
        return {}
    new_name, old_name = _SIZE_VARIABLES
    return {new_name if release() >= (2, 8) else old_name: "2000"}


def exists(recorder: str) -> bool:
    name = "_dump_nccl_trace_json" if recorder == CLASSIC else "_dump_fr_trace_json"
    return hasattr(bindings, name)


def counters(recorder: str) -> dict[str, Counters]:
    """Each group's counters, by a key local to the process.

    On NVIDIA's builds it takes no lock and calls no CUDA. A build for ROCm with NCCL_COMM_DUMP
    takes a mutex and calls ncclCommDump for each communicator, at which RCCL logs a warning.
    """
    if recorder == CLASSIC:
        text = bindings._dump_nccl_trace_json(includeCollectives=False)
    else:
        text = bindings._dump_fr_trace_json(includeCollectives=False, **_choose(recorder))
    return {
        key: Counters(*(int(row[f"last_{name}_collective"]) for name in Counters._fields))
        for key, row in json.loads(text).get("pg_status", {}).items()
    }


def entries(recorder: str, only_active: bool, with_stacks: bool = False) -> list[Entry]:
    """The latest collectives of all groups, oldest first. Never ask this of `CLASSIC`."""
    # These bytes come from torch in this process, and its JSON has no stacks.
    found = pickle.loads(_dump(recorder, with_stacks, only_active)).get("entries", ())
    return [_entry(fields) for fields in found]


def dump(recorder: str) -> bytes:
    """What torchfrtrace reads, or nothing. For `CLASSIC` this can hang with the GIL held."""
    if not hasattr(bindings, "_dump_nccl_trace" if recorder == CLASSIC else "_dump_fr_trace"):
        return b""
    return _dump(recorder, with_stacks=True, only_active=False)


def _dump(recorder: str, with_stacks: bool, only_active: bool) -> bytes:
    if recorder == CLASSIC and not exists(CLASSIC):
        return bytes(bindings._dump_nccl_trace())  # before 2.5 it takes no arguments
    # To name the frames torch imports its compiler, which takes seconds.
    with_stacks &= "torch._inductor" in sys.modules
    function = bindings._dump_nccl_trace if recorder == CLASSIC else bindings._dump_fr_trace
    return bytes(function(True, with_stacks, only_active, **_choose(recorder)))


def _choose(recorder: str) -> dict[str, str]:
    """The argument that names a recorder. Those for gloo and for classic NCCL take none."""
    return {} if recorder in (GLOO, CLASSIC) else {"backend": recorder}


def _entry(fields: dict[str, Any]) -> Entry:
    sizes, dtypes = fields["input_sizes"], fields["input_dtypes"]
    frames = reversed(fields.get("frames", ()))
    return Entry(
        group=fields["process_group"][0],
        op=fields["profiling_name"].partition(":")[2].partition(" ")[0],
        sequence=fields["collective_seq_id"],
        op_id=fields["op_id"],
        is_transfer=fields["is_p2p"],
        is_retired=fields["retired"],
        dtype=_dtype(dtypes[0]) if len(sizes) == 1 else "",
        shape=list(sizes[0]) if len(sizes) == 1 else None,
        stack=[Frame(frame["filename"], frame["line"], frame["name"]) for frame in frames],
    )


def _dtype(name: str) -> str:
    return str(vars(torch).get(_DTYPES.get(name, name.lower()), name)).replace("torch.", "")
