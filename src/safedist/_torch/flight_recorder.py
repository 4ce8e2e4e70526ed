"""torch's own record of collectives, where a release has one."""

from __future__ import annotations

import json

from .groups import bindings


def unfinished_on_nccl() -> int:
    """The most collectives that any NCCL group has enqueued and not completed.

    This reads host counters. The list of collectives would query CUDA events.
    """
    dump = getattr(bindings, "_dump_nccl_trace_json", None)
    try:
        status = json.loads(dump(includeCollectives=False))["pg_status"] if dump else {}
        return max(
            int(group["last_enqueued_collective"]) - max(int(group["last_completed_collective"]), 0)
            for group in status.values()
        )
    except (KeyError, RuntimeError, TypeError, ValueError):
        return 0


def dump(backend: str) -> bytes:
    """What torchfrtrace reads, or nothing. On NCCL this can hang with the GIL held."""
    function = getattr(
        bindings, "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace", None
    )
    return bytes(function()) if function else b""
