"""A drop-in layer over torch.distributed: a hung or broken job names the rank and the line."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from . import _settings as _settings
from ._errors import ConfigError, ModelMismatchError, SafedistError
from ._version import __version__

__all__ = [
    "ConfigError",
    "Job",
    "ModelMismatchError",
    "Notice",
    "Report",
    "SafedistError",
    "Timeouts",
    "__version__",
    "attach",
    "barrier",
    "check_in_sync",
    "init",
    "main_first",
    "on_abort",
    "on_any_rank",
    "on_notice",
    "shutdown",
    "stats",
    "wrap_ddp",
]

if TYPE_CHECKING:
    from ._auto.attach import attach
    from ._job.init import init, shutdown
    from ._job.job import Job, Timeouts
    from ._job.stats import stats
    from ._model.weights import check_in_sync
    from ._model.wrap import wrap_ddp
    from ._report.notice import Notice
    from ._report.report import Report
    from ._sinks.hooks import on_abort, on_notice
    from ._sync.barrier import barrier
    from ._sync.collectives import on_any_rank
    from ._sync.main_first import main_first
else:
    # Loaded on first use, so that importing safedist does not import torch.
    _HOMES = {
        "Job": "._job.job",
        "Notice": "._report.notice",
        "Report": "._report.report",
        "Timeouts": "._job.job",
        "attach": "._auto.attach",
        "barrier": "._sync.barrier",
        "check_in_sync": "._model.weights",
        "init": "._job.init",
        "main_first": "._sync.main_first",
        "on_abort": "._sinks.hooks",
        "on_any_rank": "._sync.collectives",
        "on_notice": "._sinks.hooks",
        "shutdown": "._job.init",
        "stats": "._job.stats",
        "wrap_ddp": "._model.wrap",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'safedist' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
