"""wrap_ddp, and the stand-in for DDP's constructor. Both first compare the ranks' models."""

from __future__ import annotations

import contextlib
import inspect
import os
from typing import Any, Callable, Iterator, Literal, Mapping

import torch
from torch.nn.parallel import DistributedDataParallel

from ..._base.errors import ConfigError, SafedistError
from ..._base.log import log
from ..._base.settings import VERIFY, is_disabled, read_verify
from ..._core.snapshot import DDP_CONSTRUCTOR
from ..._findings import kinds
from ..._system.torch import ddp, stand_ins
from .. import sessions
from .check import ModelCheck

#: Stored with the wait in DDP's constructor.
_MODELS_MATCH = "models match"


def wrap_ddp(
    module: torch.nn.Module,
    *args: Any,
    verify: Literal["error", "warn", "off"] = "error",
    **kwargs: Any,
) -> DistributedDataParallel:
    """Use in place of `DistributedDataParallel`, with its arguments. Returns torch's own class.

    `device_ids` is filled in for a model on one GPU. The model is first compared across the
    group's ranks; if it differs, every rank raises ModelMismatchError, or with `verify="warn"`
    logs the diff and goes on. `verify="off"` skips the comparison.
    """
    if verify not in VERIFY:
        raise ConfigError(f"verify={verify!r} is not accepted. Use one of: {', '.join(VERIFY)}.")
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(f"wrap_ddp needs a torch.nn.Module, not a {type(module).__name__}.")
    call = ddp.bind_arguments(module, args, kwargs)
    gpu = _only_gpu(module)
    if gpu is not None:
        call.arguments.setdefault("device_ids", [gpu])
    is_unwatched = sessions.watching() is None and not is_disabled(os.environ)
    if is_unwatched and verify != "off" and torch.distributed.is_initialized():
        log.warn_once(
            "wrap", "the model is not compared across ranks: call safedist.init() or attach() first"
        )
    with stand_ins.bypassed(), _checked(module, call.arguments, read_verify(os.environ, verify)):
        return DistributedDataParallel(*call.args, **call.kwargs)


def construct_as_torch(original: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """For a script that has called DDP itself.

    `device_ids` stays as it is: filling it in would move inputs that the model wants on the CPU.
    """
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    module = given.get("module")
    # Without the constructor's collectives, ranks need not come here together, or at all.
    if not isinstance(module, torch.nn.Module) or not ddp.syncs_in_constructor(given):
        original(*args, **kwargs)
        return
    with _checked(module, given, read_verify(os.environ, "error")):
        original(*args, **kwargs)


@contextlib.contextmanager
def _checked(module: torch.nn.Module, given: Mapping[str, Any], verify: str) -> Iterator[None]:
    """Compare the model across ranks, and watch the constructor, which the caller runs."""
    running, arguments = sessions.watching(), ddp.with_defaults(given)
    group = running.recorder.groups.group_of(ddp.group_of(arguments)) if running else None
    if running is None or group is None:
        yield
        return
    if (gpu := _only_gpu(module)) is not None:
        group.note_gpu(gpu)
    check = ModelCheck(
        group,
        recorder=running.recorder,
        observer=running.observer,
        client=running.client,
        reporter=running.reporter,
        publisher=running.publisher,
        job_timeout=running.settings.timeout,
        is_released=running.lifecycle.is_released,
        give_up=running.lifecycle.give_up,
    )
    detail = _MODELS_MATCH if check.run(module, arguments, verify) else ""
    try:
        with running.recorder.waiting_for_members(group, DDP_CONSTRUCTOR, detail=detail) as number:
            group.note_constructor(number)
            yield
    except RuntimeError as error:
        # torch's own message can claim that the models differ when its first collective failed.
        report = running.reporter.report
        if report is not None and report.kind == kinds.TRANSPORT_STALL:
            raise SafedistError(f"{report.summary}. {report.advice}") from error
        raise


def _only_gpu(module: torch.nn.Module) -> int | None:
    """The GPU that holds all of the parameters, if there is one."""
    first = next(module.parameters(), None)
    if first is None or not first.is_cuda:
        return None
    return first.device.index if len({p.device for p in module.parameters()}) == 1 else None
