"""The check before DDP is built: comparing the model across ranks, and reporting a difference."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Mapping, NoReturn, TypeVar

import torch

from .._background import call_with_deadline
from .._durations import format_duration
from .._errors import ModelMismatchError, SafedistError
from .._frames import frame_line
from .._host import stacks
from .._log import log
from .._observe.observer import Observer
from .._record.groups import Group
from .._record.recorder import Recorder
from .._report.report import Report
from .._sinks.publisher import Publisher
from .._store.client import StoreClient
from .._timing import margin_for
from .._torch import ddp
from .._watchdog.reporter import Reporter
from .compare import Comparison
from .manifest import build_manifest, digest_strides, even_out_size_1_strides

_Result = TypeVar("_Result")


class _OutOfTimeError(SafedistError):
    """Raised on the store's thread. It fails the rank only if the script still waits for that."""


class ModelCheck:
    """One check on one group. It holds the script's thread, and calls the store on another."""

    def __init__(
        self,
        group: Group,
        *,
        recorder: Recorder,
        observer: Observer,
        client: StoreClient,
        reporter: Reporter,
        publisher: Publisher,
        job_timeout: float,
        is_released: Callable[[], bool],
        give_up: Callable[[str], NoReturn],
    ) -> None:
        self._group, self._recorder, self._observer = group, recorder, observer
        self._client, self._reporter, self._publisher = client, reporter, publisher
        self._job_timeout, self._give_up = job_timeout, give_up
        self._is_released = is_released

    def run(self, module: torch.nn.Module, arguments: Mapping[str, Any], verify: str) -> bool:
        """Returns whether the models are known to match."""
        group, rank = self._group, self._recorder.rank
        with self._recorder.waiting_for_members(group, "wrap_ddp") as number:
            key = f"model/{group.name}/{number}"
            comparison = Comparison(self._client, key, group.members, rank, self._enforce_timeout)
            try:
                if verify == "off":
                    self._unless_store_hangs(comparison.abstain)
                    return False
                report = self._compare(comparison, module, arguments)
            except SafedistError:
                raise
            except Exception as error:
                if not self._reporter.has_failed:
                    log.trouble("compare the model across ranks", error)
                return False
        if report is not None and verify == "warn":
            self._publisher.say_once(key, "model-mismatch", str(report), culprits=report.culprits)
        elif report is not None:
            self._refuse(report, key, comparison)
        return report is None

    def _compare(
        self, comparison: Comparison, module: torch.nn.Module, arguments: Mapping[str, Any]
    ) -> Report | None:
        try:
            manifest, with_size_1 = build_manifest(module, arguments)
        except Exception:
            self._unless_store_hangs(comparison.abstain)
            raise
        line, strides = "".join(map(frame_line, stacks.here()[:1])), digest_strides(with_size_1)
        report = self._unless_store_hangs(
            lambda: comparison.run(manifest, strides, line, self._own_state)
        )
        if not comparison.strides_agree and ddp.syncs_in_constructor(arguments):
            even_out_size_1_strides(with_size_1)
        return report

    def _refuse(self, report: Report, key: str, comparison: Comparison) -> NoReturn:
        with log.guard("report a model mismatch"):
            published = self._reporter.publish(report, occasion=key)
            report = published if published.kind == report.kind else report
            self._unless_store_hangs(comparison.await_others)
        raise ModelMismatchError(str(report))

    def _own_state(self) -> dict[str, Any]:
        return self._observer.snapshot().to_dict()

    def _enforce_timeout(self, waited: float) -> None:
        """With no backend to raise, this does so: when the watchdog says, or as torch would."""
        timeout = self._group.timeout or self._job_timeout
        if self._is_released() or waited > timeout + margin_for(timeout):
            raise _OutOfTimeError(f"not every rank reached wrap_ddp in {format_duration(timeout)}")

    def _unless_store_hangs(self, calls: Callable[[], _Result]) -> _Result:
        """DDP itself needs no store, so the script's thread must not be the one that hangs."""
        patience = min(max(self._job_timeout / 3, 3.0), 30.0)
        is_hung = functools.partial(self._client.hangs, patience)
        try:
            return call_with_deadline("store", calls, math.inf, is_hung)
        except _OutOfTimeError as error:
            reason = str(error)
        self._give_up(reason)
