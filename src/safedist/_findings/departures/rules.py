"""Which departure explains a job's failure, if one does."""

from __future__ import annotations

from ..case import Case, first_finding
from ..finding import Finding
from .crashed import find_crash
from .died import find_death, find_device_failure
from .exited import find_early_exit


def departure(case: Case) -> Finding | None:
    """A rank has gone, and it matters to the others."""
    return first_finding((find_crash, find_death, find_device_failure, find_early_exit), case)
