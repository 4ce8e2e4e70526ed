"""The warning for an `attach` after which no process group came."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import sys

from ..._base.log import log

_has_seen_group = False


def note_group() -> None:
    global _has_seen_group
    _has_seen_group = True


def warn_at_exit() -> None:
    # Helpers run the top of the script, or Ray's setup hook, too, and rightly have no group.
    is_importing_for_parent = getattr(multiprocessing.current_process(), "_inheriting", False)
    is_child = is_importing_for_parent or multiprocessing.parent_process() is not None
    if not is_child and "RAY_RAYLET_PID" not in os.environ:
        atexit.register(_warn, os.getpid())


def _warn(pid: int) -> None:
    if _has_seen_group or pid != os.getpid() or hasattr(sys, "last_value"):
        return
    if "ray.train" in sys.modules:
        fix = (
            "Ray makes the group in its workers, so call it there: "
            'ray.init(runtime_env={"worker_process_setup_hook": "safedist.attach"})'
        )
    elif "multiprocessing.popen_fork" in sys.modules:
        return  # it has started children, which may have been the ranks, as with mp.spawn
    else:
        fix = "Call it in each process that calls init_process_group"
    log.warn_once(
        "unused", f"attach() protected nothing, since this process made no process group. {fix}"
    )
