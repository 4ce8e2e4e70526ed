"""init and shutdown: from the script's arguments to a watched process group, and back."""

from __future__ import annotations

import inspect
import os
from datetime import timedelta
from typing import Any, Callable

import torch
import torch.distributed as dist

from .._base.errors import ConfigError, SafedistError
from .._base.log import log
from .._base.platform import is_importing_for_parent
from .._base.ranks import unpack_ranks
from .._base.settings import Settings, is_disabled, read_settings
from .._base.timing import margin_for
from .._findings.startup.probe_resources import make_room_for
from .._system.launchers import detect
from .._system.torch import cuda, flight_recorder, groups, stand_ins, stores
from . import sessions
from .job import Job, timeouts_for
from .session import Session
from .start.backend import WITHOUT_STORE, Backend, choose_backend, is_known
from .start.connect import Connector, job_prefix
from .start.join import Joiner
from .start.membership import check_in, local_rank_of, log_start, membership_of
from .start.plan import Plan, make_plan
from .start.preflight import examine


def init(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: float | timedelta | str | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: torch.device | int | None = None,
    _ranks: list[int] | None = None,
    enable_reconfigure: bool = False,
    *,
    probe: bool = False,
    stall_timeout: float | timedelta | str | None = None,
    **newer_arguments: Any,
) -> Job:
    """Use in place of `torch.distributed.init_process_group`; no argument is needed.

    `timeout` is the longest that a rank waits for the others, anywhere: seconds, a timedelta, or
    text such as "10m". SAFEDIST_TIMEOUT overrides it, and the default is 30 minutes.

    With `stall_timeout`, ranks that are idle for that long end the job, however long `timeout` is.
    SAFEDIST_STALL_TIMEOUT overrides it.

    With `probe`, it ends with one all_reduce whose result it checks; every rank must pass it.

    Raises ConfigError for a bad argument or variable, for a host that cannot take part, and for
    ranks that contradict each other.
    """
    options = {
        "group_name": group_name,
        "pg_options": pg_options,
        "_ranks": _ranks,
        "enable_reconfigure": enable_reconfigure,
        **newer_arguments,
    }
    settings = read_settings(os.environ, timeout, stall_timeout)
    with stand_ins.bypassed():
        job = _init(settings, options, backend, init_method, world_size, rank, store, device_id)
    if probe:
        _probe(job)
    return job


def shutdown() -> None:
    """Destroy the process group, if there is one, and undo every patch. Calling it is optional."""
    running = sessions.current()
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
    if running is not None:
        running.shut_down()
    stand_ins.uninstall()


def init_as_torch(original: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """The stand-in for init_process_group, which must accept all that torch accepts."""
    given = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    backend = given.pop("backend", None)
    with stand_ins.bypassed():
        if dist.is_initialized() or _torch_refuses(backend, given):
            original(*args, **kwargs)
        elif not is_known(backend):
            log.warn_once("backend", f"backend {backend!r} is unknown, so it is not watched")
            original(*args, **kwargs)
        else:
            timeout = given.pop("timeout", None)
            settings = read_settings(
                os.environ, stand_ins.timeout or timeout, stand_ins.stall_timeout
            )
            names = ("init_method", "world_size", "rank", "store", "device_id")
            own = {name: given.pop(name, None) for name in names}
            _init(settings, given, backend, **own, as_torch=True)


def _torch_refuses(backend: object, given: dict[str, Any]) -> bool:
    """Whether torch would raise an error that scripts catch, to fall back to gloo or one rank."""
    if is_known(backend) and choose_backend(backend, None).lack:
        return True
    reads_variables = given.get("store") is None and given.get("init_method") in (None, "env://")
    has_rank = given.get("rank", -1) not in (-1, None) or "RANK" in os.environ
    schedulers = read_settings(os.environ).detect_scheduler
    return reads_variables and not has_rank and detect(os.environ, schedulers) is None


def _init(
    settings: Settings,
    options: dict[str, Any],
    backend: object,
    init_method: object,
    world_size: object,
    rank: object,
    store: Any,
    device_id: object,
    as_torch: bool = False,
) -> Job:
    """`options` are the arguments that only pass through to torch."""
    disabled = is_disabled(os.environ) or is_importing_for_parent()
    if not dist.is_available():
        raise ConfigError(f"torch {torch.__version__} was built without torch.distributed.")
    if dist.is_initialized():
        raise ConfigError(
            "the process group already exists. Call safedist.init() in place of "
            "init_process_group, and safedist.shutdown() before a second init. If a framework "
            "makes the group, call safedist.attach() instead."
        )
    if store is not None and not stores.is_store(store):
        raise ConfigError(f"store={store!r} is not accepted. Pass a torch.distributed.Store.")
    chosen = choose_backend(backend, device_id, as_torch)
    options = _for_torch(options)
    if chosen.name in WITHOUT_STORE:
        if not disabled:
            log.warn_once("backend", f"backend {chosen.name!r} has no store, so it is not watched")
        options.update(init_method=init_method, world_size=world_size, rank=rank, store=store)
        return _init_unwatched(chosen, settings.timeout, 0, options)
    placement = detect(os.environ, settings.detect_scheduler)
    schemes = stores.rendezvous_schemes()
    plan = make_plan(
        os.environ, placement, init_method, world_size, rank, store is not None, schemes
    )
    if disabled:
        options.update(_store_arguments(plan, store), world_size=plan.world_size, rank=plan.rank)
        local_rank = plan.rank if plan.local_rank is None else plan.local_rank
        return _init_unwatched(chosen, settings.timeout, local_rank, options)
    log.configure(settings.log_format, rank=plan.rank)
    return _init_watched(chosen, plan, settings, store, options)


def _init_watched(
    backend: Backend, plan: Plan, settings: Settings, store: Any, options: dict[str, Any]
) -> Job:
    margin = margin_for(settings.timeout)
    nccl = backend.nccl_plan()
    timeouts = timeouts_for(settings.timeout, margin, nccl.enforced)
    previous = sessions.current()
    connector = Connector(plan, store, timeouts.store, previous.connection if previous else None)
    if previous is not None:
        previous.close_for_reinit()
    if connector.serves:
        make_room_for(2 * plan.world_size)  # safedist's client, and the socket of `free_port`
    if os.environ.get("GLOO_SOCKET_IFNAME") == "":
        del os.environ["GLOO_SOCKET_IFNAME"]  # torch 1.9 takes it for an empty list
    setup = examine(plan, backend, settings.timeout, connector.serves)
    me = check_in(plan, settings.host, backend.sits_on_first_gpu(plan.local_rank), setup)
    connection, answer = Joiner(plan, me, connector, settings).join()
    for problem in answer.suspects:
        if plan.rank == min(unpack_ranks(problem.ranks)):
            log.warning("suspect", str(problem), check=problem.check)

    local_rank = local_rank_of(plan, answer)
    device_type, gpu = backend.take_device(backend.place_of(plan.rank, local_rank), answer.crowded)
    os.environ.update(nccl.variables)
    os.environ.update(cuda.variables_for_rank(os.environ))
    if backend.uses_gpu:
        os.environ.update(flight_recorder.variables_to_turn_on(os.environ))
        # Only their names tell NCCL's spinning threads from those that work for the script.
        os.environ.setdefault("NCCL_SET_THREAD_NAME", "1")
    job = Job(plan.rank, plan.world_size, local_rank, backend.name, timeouts, device_type)
    member = membership_of(plan, settings, answer, connection.serves, connector.agent_hosts)
    started = Session(job, settings, member, connection, gpu)
    sessions.enter(started)
    try:
        dist.init_process_group(
            None if backend.is_left_to_torch else backend.name,
            timeout=started.patch_torch(margin),
            world_size=plan.world_size,
            rank=plan.rank,
            store=stores.prefixed(job_prefix(answer.token) + "torch", connection.store),
            **backend.device_argument(gpu),
            **options,
        )
    except BaseException:
        started.leave_group()
        raise
    finally:
        # After torch's init, whose own excepthook would otherwise hold back the traceback.
        started.exit_hooks.patch()
    if job.rank == 0:
        log_start(job, plan, settings, nccl.note)
    return job


def _init_unwatched(
    backend: Backend, timeout: float, local_rank: int, options: dict[str, Any]
) -> Job:
    device_type, gpu = backend.take_device(local_rank, crowded=False)
    timeouts = timeouts_for(timeout, 0, nccl_enforces=False)
    dist.init_process_group(
        backend.name, timeout=timeouts.job, **backend.device_argument(gpu), **options
    )
    return Job(
        dist.get_rank(), dist.get_world_size(), local_rank, backend.name, timeouts, device_type
    )


def _store_arguments(plan: Plan, given_store: Any) -> dict[str, Any]:
    store = plan.store_address
    if store.kind == "store":
        return {"store": given_store}
    if store.kind == "memory":
        return {"store": stores.memory_store()}
    if store.kind == "tcp":
        return {"init_method": f"tcp://{store}" + ("" if store.libuv else "?use_libuv=0")}
    return {"init_method": f"file://{store.address}" if store.kind == "file" else store.address}


def _for_torch(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that pass through. Those that this torch lacks must be at their defaults."""
    known = groups.init_parameters()
    optional = ("_ranks", "enable_reconfigure")
    for name, value in arguments.items():
        if name not in known and (value or name not in optional):
            raise ConfigError(
                f"{name}={value!r} is not accepted: init_process_group of torch "
                f"{torch.__version__} takes {', '.join(sorted(known))}."
            )
    return {name: value for name, value in arguments.items() if name in known}


def _probe(job: Job) -> None:
    total = torch.ones(1, device=job.device)
    dist.all_reduce(total)
    if total.item() != job.world_size:
        raise SafedistError(
            f"the transport gives wrong results: {job.world_size} ranks added 1 each, and rank "
            f"{job.rank} got {total.item()}. Run `safedist doctor` on these hosts."
        )
