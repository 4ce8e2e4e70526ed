"""Comparing manifests over the store. Equal models cost each rank one digest."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from typing import Any, Callable, Sequence

from .._report.report import Report
from .._watch.link import Link, poll
from .manifest import Manifest
from .mismatch import mismatch_report

_SPREAD_PATIENCE = 3.0


class Comparison:
    """One check on one group."""

    def __init__(
        self,
        link: Link,
        key: str,
        members: Sequence[int],
        rank: int,
        interrupt: Callable[[float], None],
    ) -> None:
        """`interrupt` is given the seconds waited, and raises to end a wait."""
        self._link, self._key, self._members, self._rank = link, key, members, rank
        self._interrupt, self._began = interrupt, time.monotonic()
        self._compared = 0
        #: False if the models are equal except for strides that address nothing.
        self.strides_agree = True

    def abstain(self) -> None:
        """Take no part, and keep nobody waiting."""
        self._link.put(f"{self._key}/rank/{self._rank}", {"digest": None})
        self._link.bump(f"{self._key}/abstained")
        self._link.bump(f"{self._key}/arrived")

    def run(
        self, manifest: Manifest, strides: str, line: str, state: Callable[[], Any]
    ) -> Report | None:
        """Returns the same report on every rank if the models differ."""
        link, key, digest = self._link, self._key, manifest.digest()
        link.bump(f"{key}/strides/{strides}")
        speaks_for_variant = link.bump(f"{key}/digest/{digest}") == 1
        link.bump(f"{key}/arrived")
        self._await(lambda: link.count(f"{key}/arrived") >= len(self._members))
        self._compared = len(self._members) - link.count(f"{key}/abstained")
        if link.count(f"{key}/digest/{digest}") == self._compared:
            self.strides_agree = link.count(f"{key}/strides/{strides}") == self._compared
            return None
        if speaks_for_variant:
            link.put(f"{key}/manifest/{digest}", manifest)
        entry = {"digest": digest, "state": state() if speaks_for_variant else None}
        link.put(f"{key}/rank/{self._rank}", entry)
        # The last to post finds everything in place, and writes the report for all.
        if link.bump(f"{key}/posted") == self._compared:
            link.post(f"{key}/report", self._judge(line))
        return Report.from_dict(self._await(lambda: link.fetch(f"{key}/report")))

    def await_others(self) -> None:
        """The first exit makes a launcher end the others, so wait until all have reported."""
        key = f"{self._key}/reported"
        self._link.bump(key)
        poll(lambda: self._link.count(key) >= self._compared, _SPREAD_PATIENCE, self._compared)

    def _judge(self, line: str) -> Report:
        holders: dict[str, list[int]] = defaultdict(list)
        states = []
        for rank in self._members:
            entry = self._link.get(f"{self._key}/rank/{rank}")
            if entry["digest"] is not None:
                holders[entry["digest"]].append(rank)
                states += [entry["state"]] if entry["state"] else []
        variants = [
            (ranks, Manifest.from_dict(self._link.get(f"{self._key}/manifest/{digest}")))
            for digest, ranks in holders.items()
        ]
        report = mismatch_report(variants, line)
        report.ranks = states[:32]
        return report

    def _await(self, condition: Callable[[], Any]) -> Any:
        def check() -> Any:
            result = condition()
            if not result:
                self._interrupt(time.monotonic() - self._began)
            return result

        return poll(check, math.inf, len(self._members))
