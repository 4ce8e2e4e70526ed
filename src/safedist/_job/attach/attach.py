"""attach, and watching a process group that was made without safedist."""

from __future__ import annotations

import dataclasses
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..._base.durations import format_duration, parse_duration
from ..._base.log import log
from ..._base.settings import is_disabled, read_settings
from ..._base.store import StoreClient
from ..._base.timing import margin_for
from ..._record.calls.registry import GroupRegistry, unique_name
from ..._system.launchers import detect
from ..._system.torch import cuda, groups, stand_ins, stores
from .. import sessions
from ..job import Job, timeouts_for
from ..session import Session
from ..start.backend import WITHOUT_STORE, device_type_for
from ..start.connect import Connector
from ..start.join import Joiner
from ..start.membership import check_in, local_rank_of, log_start, membership_of
from ..start.plan import make_plan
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
    if backend in WITHOUT_STORE:
        log.warn_once("backend", f"backend {backend!r} has no store, so it is not watched")
        return None
    return _watch_existing_group(backend, seconds)


def _watch_existing_group(backend: str, timeout: float | None) -> Job:
    world, store = groups.world(), groups.default_store()
    in_force = groups.timeout_in_force(world) or store.timeout.total_seconds()
    settings = read_settings(os.environ, timeout or in_force, stand_ins.stall_timeout)
    margin = margin_for(settings.timeout)
    uses_gpu = "nccl" in groups.backends_of(world) and cuda.gpu_count() > 0
    placement = detect(os.environ, settings.detect_scheduler)
    size, rank = dist.get_world_size(), dist.get_rank()
    plan = make_plan(os.environ, placement, None, size, rank, True, ["env"])
    log.configure(settings.log_format, rank=rank)
    mode = cuda.variables_for_rank(os.environ)
    os.environ.update(mode)  # for the groups that are made from here on
    if mode and uses_gpu and rank == 0:
        log.warn_once(
            "error-mode",
            "torchrun has told this group to cancel a failed collective, after which the script "
            "runs on with a wrong result: call safedist.attach() before the group is made",
        )
    if not groups.set_timeout(world, settings.timeout + margin):
        if settings.timeout > in_force and rank == 0:
            log.warn_once(
                "attach",
                f"this torch cannot raise a live group's timeout, so {format_duration(in_force)} "
                "holds: call safedist.attach() before the group is made",
            )
        settings = dataclasses.replace(settings, timeout=min(settings.timeout, in_force))
    timeouts = dataclasses.replace(
        timeouts_for(settings.timeout, margin, uses_gpu and cuda.enforces_timeout_by_default()),
        process_group=timedelta(seconds=groups.timeout_in_force(world) or in_force),
    )
    store.set_timeout(timeouts.store)
    if (previous := sessions.current()) is not None:
        previous.close_for_reinit()
    connector = Connector(plan, stores.server_of(store), timeouts.store, None)
    # The group works, so the checks of the host could only refuse a job wrongly.
    me = check_in(plan, settings.host, on_first_gpu=False, setup=None)
    connection, answer = Joiner(plan, me, connector, settings).join()
    device_type = "cuda" if uses_gpu else device_type_for(backend)
    job = Job(rank, size, local_rank_of(plan, answer), backend, timeouts, device_type)
    member = membership_of(plan, settings, answer, connection.serves, agent_hosts=False)
    started = Session(job, settings, member, connection, cuda.chosen_gpu() if uses_gpu else None)
    sessions.enter(started)
    with log.guard("watch the groups that exist"):
        _adopt_groups(started.recorder.groups, started.client, settings.timeout, in_force)
    started.patch_torch(margin)
    started.exit_hooks.patch()
    if rank == 0:
        note = "safedist enforces the timeout, which NCCL on this torch may ignore"
        log_start(job, plan, settings, note if uses_gpu and timeouts.nccl is None else "")
    return job


def _adopt_groups(
    registry: GroupRegistry, client: StoreClient, timeout: float, worlds_timeout: float
) -> None:
    """Take in the groups that all of their members acknowledge as this job's.

    Counting starts here, which is sound where every member has issued equally much so far.
    """
    offered = [(pg, _key_of(pg), groups.sequence_number(pg)) for pg in _candidates()]
    for _, key, issued in offered:
        client.add(key)
        client.add(f"{key}/{issued}")
    client.add("attach/counted")
    client.wait_for_count("attach/counted", dist.get_world_size(), min(timeout, 60))
    for process_group, key, issued in offered:
        size, is_world = process_group.size(), process_group is groups.world()
        if not is_world and client.read_counter(key) != size:
            continue  # some of its members are processes outside the job
        own = groups.timeout_in_force(process_group) or worlds_timeout
        is_default = own == worlds_timeout or own in groups.default_timeouts()
        wanted = timeout if is_default or is_world else own
        if not groups.set_timeout(process_group, wanted + margin_for(wanted)):
            wanted = min(wanted, own)
        group = registry.adopt(process_group, wanted)
        if issued is not None and client.read_counter(f"{key}/{issued}") == size:
            registry.attach(group, process_group)
            group.irregular = group.skewed = False


def _candidates() -> list[Any]:
    """The groups that meet on the job's store, and list this rank at the place that it has."""
    return [
        group
        for group in groups.registered()
        if len(members := groups.members_of(group)) == group.size()
        if members[group.rank()] == dist.get_rank()
        if stores.share_server(groups.store_of(group), groups.default_store())
    ]


def _key_of(process_group: Any) -> str:
    members = groups.members_of(process_group)
    return f"attach/{unique_name(groups.name_of(process_group), members)}"
