"""The errors of torch's backends and of its DataLoader, and torchrun's error file."""

from __future__ import annotations

import dis
import json
import re
from dataclasses import dataclass

_FROM_BACKEND = re.compile(
    r"gloo/transport|Connection closed by peer|Gloo (all_?\w+ )?(connectFullMesh )?failed"
    r"|NCCL communicator was aborted|ncclRemoteError|ncclSystemError|remote process exited"
    r"|NCCL error.*(unhandled system|internal) error|collective operation time[d ]*out"
    r"|Operation timed out!|monitoredBarrier|rank 0 has inconsistent 0 params"
    r"|store based barrier|Socket Timeout|Wait timeout|setting up NCCL communicator"
    r"|Detected mismatch between collectives|Application timeout caused pair closure",
    re.IGNORECASE,
)
_COMMUNICATES = re.compile(
    r"/torch/(distributed/|autograd/|futures/|nn/parallel/|_ops\.py)|/torchinductor_|/safedist/_"
)
_DISTINCT = re.compile(r"gloo|nccl|^Socket Timeout$", re.IGNORECASE)
#: DDP's complaint, in a forward pass, that the last backward left parameters out.
UNFINISHED_DDP_STEP = "Expected to have finished reduction"
_STORE_ERRORS = ("DistNetworkError", "DistStoreError")
# What old torch's store client raises, with no other word.
_BARE = ("Connection reset by peer", "Broken pipe")
_CLOSED = re.compile(r"closed|reset by peer|Broken pipe|Connection refused|remote process", re.I)
_TIMEOUT = re.compile(r"time[d ]*out|monitoredBarrier", re.I)

#: What recent torch calls a DataLoader's worker processes.
WORKER_NAME = "pt_data_worker"
_WRAPPED = re.compile(r"Caught \S+ in DataLoader worker process \d+\.\nOriginal ")
_START = "Traceback (most recent call last):\n"
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)', re.MULTILINE)
_EXCEPTION = re.compile(r"^(\S.*)((?s:.*))", re.MULTILINE)


def echo_of(error: BaseException) -> str:
    """Return "closed", "timeout" or "other" if a backend's error led to `error`, else ""."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        text = str(link) if isinstance(link, RuntimeError) and _may_be_torchs(link) else ""
        if _FROM_BACKEND.search(text) or text in _BARE or type(link).__name__ in _STORE_ERRORS:
            # After a timeout gloo closes its connections, and says so in later errors.
            if "Application timeout" in text or (
                _TIMEOUT.search(text) and not _CLOSED.search(text)
            ):
                return "timeout"
            return "closed" if _CLOSED.search(text) else "other"
        link = link.__cause__ or link.__context__
    return ""


def _may_be_torchs(error: BaseException) -> bool:
    """Whether torch may have raised it. If not, its words say nothing about the job."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None or _COMMUNICATES.search(trace.tb_frame.f_code.co_filename):
        return True
    # The script also calls into torch's C++ directly, as in store.set().
    was_raised_here = trace.tb_frame.f_code.co_code[trace.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    is_distinct = type(error).__name__.startswith("Dist") or _DISTINCT.search(str(error))
    return not was_raised_here and (bool(is_distinct) or str(error) in _BARE)


@dataclass
class WorkerError:
    """The exception that a DataLoader's worker has raised."""

    headline: str
    #: File, line and function, innermost last.
    places: list[tuple[str, int, str]]


def error_of_worker(message: str) -> WorkerError | None:
    """A DataLoader worker's exception, if `message` passes one on.

    torch includes the worker's traceback as text, with the exception at its very end.
    """
    if not _WRAPPED.search(message):
        return None
    last = message.rpartition(_START)[2]
    exception = _EXCEPTION.search(last)
    if exception is None:
        return None
    frames = _FRAME.findall(last, 0, exception.start())
    return WorkerError(
        f"{exception[1]} (in a DataLoader worker){exception[2].rstrip()}",
        [(file, int(line), function) for file, line, function in frames],
    )


def error_file_text(summary: str, block: str, when: float) -> str:
    # torchrun prints py_callstack, and crashes on a timestamp that is not whole seconds.
    extra = {"py_callstack": block, "timestamp": str(int(when))}
    return json.dumps({"message": {"message": summary, "extraInfo": extra}})
