"""Hearing of a `raise SystemExit` that ends the script, for which Python has no hook.

The interpreter reads the exception's `code` once it has left the script's last frame. A property
in that attribute's place sees this, and passes every access on.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from typing import Any, Callable

_SLOT: Any = vars(SystemExit)["code"]


def watch(on_exit: Callable[[SystemExit], None]) -> Callable[[], None]:
    """Have `on_exit` called with that exception. Returns the function that undoes this."""

    def read(error: SystemExit) -> object:
        if sys._getframe().f_back is None:
            on_exit(error)
        return _SLOT.__get__(error)

    _put(property(read, _SLOT.__set__, _SLOT.__delete__))
    return lambda: _put(_SLOT)


def _put(attribute: object) -> None:
    """As `SystemExit.code = attribute`, which Python refuses for a built-in class."""
    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = attribute
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(SystemExit)
