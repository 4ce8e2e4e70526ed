"""The rules for a rank that has gone while it matters to the others."""

from .crashed import Crashed
from .died import DeviceFailed, Died
from .exited import Exited

#: Each takes a `Case`. The first that finds something decides.
DEPARTURE_RULES = (
    Crashed.find,
    Died.find,
    DeviceFailed.find,
    Exited.find,
)
