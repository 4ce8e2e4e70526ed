"""What NCCL does to the stream when a collective fails, and who has chosen that.

torch's default leaves the stream blocked and aborts the process. torchrun selects another mode for
its workers, which cancels the collective first. The newer backend aborts only 15 s after that, and
meanwhile the script runs on with a result that was never reduced.
"""

from __future__ import annotations

import os
from typing import Mapping

from .._host import family, procfs
from . import cuda

_NAME, _OLD_NAME = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"
_CANCELS, _KEEPS_BLOCKED = "1", "3"
_SET_BY_TORCHRUN = "TORCHELASTIC_RUN_ID"


def variables_for_workers(environ: Mapping[str, str]) -> dict[str, str]:
    """For the agent, whose own value torchrun hands on in place of its default."""
    return {_NAME: _KEEPS_BLOCKED} if _NAME not in environ and _would_run_on(environ) else {}


def variables_for_rank(environ: Mapping[str, str]) -> dict[str, str]:
    """For a worker of stock torchrun. A group reads the mode when it is made."""
    is_torchruns = _SET_BY_TORCHRUN in environ and environ.get(_NAME) == _CANCELS
    if is_torchruns and _would_run_on(environ) and _NAME not in _variables_of_agent():
        return {_NAME: _KEEPS_BLOCKED}
    return {}


def _would_run_on(environ: Mapping[str, str]) -> bool:
    """Whether torchrun's mode would do that harm, without the user having asked for that mode."""
    return cuda.has_nccl() and cuda.binds_device_itself() and environ.get(_OLD_NAME) != _CANCELS


def _variables_of_agent() -> set[str]:
    """The names that torchrun was started with. It is the nearest ancestor that is no worker."""
    pid = os.getppid()
    while True:
        entries = procfs.read(f"/proc/{pid}/environ").split("\0")
        names = {entry.partition("=")[0] for entry in entries}
        if _SET_BY_TORCHRUN not in names:
            return names
        process = family.process(pid)
        pid = process.parent if process else 0
