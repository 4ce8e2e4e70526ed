"""attach."""

from __future__ import annotations

import os
from datetime import timedelta

import torch.distributed as dist

from .._durations import parse_duration
from .._job import sessions
from .._job.adopt import watch_existing_group
from .._job.job import Job
from .._log import log
from .._settings import is_disabled, read_settings
from .._torch import groups, stand_ins
from . import protection


def attach(
    timeout: float | timedelta | str | None = None,
    *,
    stall_timeout: float | timedelta | str | None = None,
) -> Job | None:
    """Watch the process group that a framework makes, and compare the models that it wraps.

    Call it on every rank, best at the top of the script: the group is then made as by `init`, and
    None is returned. If the group exists, it is watched from here on, and its Job is returned.

    `timeout` replaces the framework's, and SAFEDIST_TIMEOUT overrides both. `stall_timeout` is as
    for `init`.
    """
    seconds = None if timeout is None else parse_duration(timeout, "timeout")
    stall = None if stall_timeout is None else parse_duration(stall_timeout, "stall_timeout")
    if is_disabled(os.environ) or not dist.is_available():
        return None
    protection.install()
    stand_ins.timeout = seconds or stand_ins.timeout
    stand_ins.stall_timeout = stall or stand_ins.stall_timeout
    if not dist.is_initialized():
        return None
    if (running := sessions.watching()) is not None:
        kept = running.settings
        wanted = read_settings(os.environ, seconds or kept.timeout, stall or kept.stall_timeout)
        if (wanted.timeout, wanted.stall_timeout) != (kept.timeout, kept.stall_timeout):
            log.warn_once("attach", "the job is watched already, and keeps its timeout")
        return running.job
    backend = str(dist.get_backend())
    if backend in ("mpi", "fake"):
        log.warn_once("backend", f"backend {backend!r} has no store, so it is not watched")
        return None
    store = groups.default_store()
    in_force = groups.timeout_in_force(groups.world()) or store.timeout.total_seconds()
    settings = read_settings(os.environ, seconds or in_force, stand_ins.stall_timeout)
    return watch_existing_group(settings, in_force, store)
