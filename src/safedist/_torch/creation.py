"""Hooks on the making and the destruction of groups, however the script imported them."""

from __future__ import annotations

import contextlib
import inspect
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Callable

import torch.distributed as dist

from .._diagnose.snapshot import WORLD
from .groups import c10d
from .patching import AnyFunction, Patches, missing

if TYPE_CHECKING:
    from .._watch.recorder import Recorder

_ONE_TIMEOUT = "giving new groups the job's timeout"


def govern_groups(patches: Patches, recorder: Recorder, default: timedelta, margin: float) -> None:
    """Give each new group the job's timeout unless it has its own, and record it.

    `default` is the job's timeout with the margin added. It is recognised by identity.
    """

    def defaulting(original: AnyFunction) -> AnyFunction:
        def get_default_timeout(*args: Any, **kwargs: Any) -> Any:
            return default if recorder.active else original(*args, **kwargs)

        return get_default_timeout

    def with_margin(timeout: Any) -> Any:
        if timeout is default or timeout is None or timeout is c10d.default_pg_timeout:
            return default
        with contextlib.suppress(OverflowError, TypeError):
            return timeout + timedelta(seconds=margin)
        return timeout

    def making(original: AnyFunction) -> AnyFunction:
        signature = inspect.signature(original)
        if "timeout" not in signature.parameters or len(signature.parameters) < 4:
            missing(_ONE_TIMEOUT, "_new_process_group_helper of a known shape")
            return original

        def make_group(*args: Any, **kwargs: Any) -> Any:
            if not recorder.active:
                return original(*args, **kwargs)
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            timeout = given["timeout"] = with_margin(given.get("timeout"))
            if not isinstance(timeout, timedelta):
                return original(*args, **kwargs)
            options: Any = given.get("pg_options")
            if not hasattr(c10d, "_get_default_timeout") and hasattr(options, "_timeout"):
                # Old torch ignores `timeout` when there are options, so one set there stands.
                fresh = type(options)()._timeout
                timeout = timeout if options._timeout == fresh else with_margin(options._timeout)
                options._timeout = timeout
            # The first parameters are size, rank and members, under names that have changed.
            members = list(given.values())[2]
            name = given.get("group_name") or getattr(c10d, "_group_count", "")
            with recorder.making(str(name), members, timeout.total_seconds() - margin) as adopt:
                made = original(*call.args, **call.kwargs)
                adopt(made[0] if isinstance(made, tuple) else made)
            return made

        return make_group

    def synchronising(original: AnyFunction) -> AnyFunction:
        signature = inspect.signature(original)

        def store_barrier(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            world = recorder.roster.by_name.get(WORLD)
            if not recorder.active or world is None or "timeout" not in given:
                return original(*args, **kwargs)
            timeout = given["timeout"] = with_margin(given["timeout"])
            if given.get("rendezvous_count", len(world.members)) != len(world.members):
                return original(*call.args, **call.kwargs)
            with recorder.meeting(world, "new_group", timeout=timeout.total_seconds() - margin):
                return original(*call.args, **call.kwargs)

        return store_barrier

    def numbering(original: AnyFunction) -> AnyFunction:
        def set_sequence_number(self: Any) -> None:
            with recorder.renumbering(self):
                original(self)

        return set_sequence_number

    patches.wrap(c10d, "_get_default_timeout", defaulting)
    patches.wrap(c10d, "_new_process_group_helper", making, _ONE_TIMEOUT)
    patches.wrap(c10d, "_store_based_barrier", synchronising)
    patches.wrap(dist.ProcessGroup, "_set_sequence_number_for_group", numbering)


def before_destroy(patches: Patches, callback: Callable[[], None]) -> None:
    """Call `callback` when the world group is about to be destroyed."""

    def destroying(original: AnyFunction) -> AnyFunction:
        def destroy(group: Any = None, *args: Any, **kwargs: Any) -> Any:
            if group is None or group is dist.group.WORLD:
                callback()
            return original(group, *args, **kwargs)

        return destroy

    def forgetting(original: AnyFunction) -> AnyFunction:
        def update_default(pg: Any) -> Any:
            if pg is None:
                callback()
            return original(pg)

        return update_default

    # The first runs before NCCL's teardown, which can hang. The second catches imports by name.
    patches.wrap(dist, "destroy_process_group", destroying)
    patches.wrap(c10d, "_update_default_pg", forgetting, "noticing destroy_process_group")


def init_parameters() -> frozenset[str]:
    return frozenset(inspect.signature(c10d.init_process_group).parameters)


def known_backends() -> list[str]:
    backend: Any = dist.Backend
    names = [*getattr(backend, "backend_list", ()), *getattr(backend, "_plugins", ())]
    return sorted({"gloo", "nccl", "mpi", *(name.lower() for name in names)} - {"undefined"})


def default_backend(device_type: str) -> str:
    table = getattr(dist.Backend, "default_device_backend_map", {"cuda": "nccl"})
    return str(table.get(device_type, "gloo"))
