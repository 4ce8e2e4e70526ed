"""How much the script's own collectives exchange. That tells local SGD from a mistake."""

from __future__ import annotations

import math
import re
import threading
from functools import lru_cache
from typing import Iterator

from ..._core.snapshot import DDP_BACKWARD, DDP_FORWARD, LOGGING, SYNC_BATCH_NORM
from ..._record.calls.registry import GroupRegistry
from ..._record.calls.sites import CallSite
from .facts import MOST_LOGGED

_TENSOR = re.compile(r"(\w+)\[([\d, ]*)\]")
#: What these exchange is neither weights nor a part of the loss.
_ASIDE = (LOGGING, SYNC_BATCH_NORM)


class Traffic:
    """Owns the most that one line has exchanged since `begin`. Any thread may `read`.

    Weights may be averaged bucket by bucket, so a line's all_reduce calls add up within a pass.
    """

    def __init__(self, groups: GroupRegistry) -> None:
        self._groups, self._lock = groups, threading.RLock()
        #: Each site's calls at `begin`, and at the latest backward pass if that was followed.
        self._at_begin: dict[CallSite, int] = {}
        self._at_pass: dict[CallSite, int] | None = None
        self.floats = self.bytes = 0
        self.is_following = False

    def begin(self) -> None:
        with self._lock:
            self._at_begin, self._at_pass = self._calls(), None
            self.floats = self.bytes = 0

    def note_pass(self, is_followed: bool) -> None:
        """Following takes time, and only replicas that DDP does not average need it."""
        if self._at_pass is not None:
            self.read()
        self._at_pass, self.is_following = self._calls() if is_followed else None, is_followed

    def read(self) -> None:
        with self._lock:
            for site in self._sites():
                if site.tally[0] != self._at_begin.get(site, 0):
                    self._take_in(site)

    def _take_in(self, site: CallSite) -> None:
        (dtype, size), at_pass = _dtype_and_size(site.detail), self._at_pass
        if at_pass is not None and site.op == "all_reduce" and size > MOST_LOGGED:
            size *= max(site.tally[0] - at_pass.get(site, 0), 1)
        if "float" in dtype:
            self.floats = max(self.floats, size)
        # Frameworks broadcast bytes for their random state and their settings.
        elif dtype.endswith("int8") and site.op != "broadcast":
            self.bytes = max(self.bytes, size)

    def _calls(self) -> dict[CallSite, int]:
        return {site: site.tally[0] for site in self._sites()}

    def _sites(self) -> Iterator[CallSite]:
        for group in self._groups.all():
            for site in list(group.sites.values()):
                if site.op not in (DDP_BACKWARD, DDP_FORWARD) and site.via not in _ASIDE:
                    yield site


@lru_cache(maxsize=1024)
def _dtype_and_size(detail: str) -> tuple[str, int]:
    tensor = _TENSOR.match(detail)
    return (tensor[1], math.prod(map(int, re.findall(r"\d+", tensor[2])))) if tensor else ("", 0)
