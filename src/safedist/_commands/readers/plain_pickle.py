"""Reading a pickle of plain data, such as a dump of torch's, without running any code from it."""

from __future__ import annotations

import io
import pickle
import struct
from typing import Any, Callable

from .limits import LimitError, Size

_DATA_OPCODES = (
    "PROTO FRAME STOP MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT BINUNICODE "
    "SHORT_BINUNICODE EMPTY_LIST APPEND APPENDS EMPTY_DICT SETITEM SETITEMS BINPUT LONG_BINPUT "
    "MEMOIZE BINGET LONG_BINGET"
)
_CODE_OPCODES = "GLOBAL STACK_GLOBAL INST OBJ REDUCE BUILD NEWOBJ NEWOBJ_EX EXT1 EXT2 EXT4"
_TUPLE_LENGTHS = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_DAMAGE = (pickle.UnpicklingError, struct.error, EOFError, LookupError, TypeError, AttributeError)


def load(data: bytes, size: Size) -> Any:
    """Tuples come back as lists: nested tuples, used as a key, would take for ever to hash."""
    # The unpickler in C has no table of opcodes, and allocates whatever a memo's index asks for.
    unpickler: Any = pickle._Unpickler(io.BytesIO(data))
    steps = {code: unpickler.dispatch[code] for code in _opcodes(_DATA_OPCODES)}
    steps.update(dict.fromkeys(_opcodes(_CODE_OPCODES), _refuse))
    steps.update({code[0]: _as_list(length) for code, length in _TUPLE_LENGTHS.items()})
    steps[pickle.TUPLE[0]] = unpickler.dispatch[pickle.LIST[0]]
    unpickler.dispatch = _Steps(steps, size.items)
    try:
        return unpickler.load()
    except (*_DAMAGE, UnicodeDecodeError):
        raise ValueError("it is cut off, or is not a pickle of plain data") from None


class _Steps(dict):  # type: ignore[type-arg]
    """The unpickler's table of opcodes, which counts how often it is asked."""

    def __init__(self, steps: dict[int, Callable[[Any], None]], most: int) -> None:
        super().__init__(steps)
        self._left = self._most = most

    def __getitem__(self, opcode: int) -> Any:
        self._left -= 1
        if self._left < 0:
            raise LimitError(f"it has more than the limit of {self._most:,} items")
        return super().__getitem__(opcode)


def _opcodes(names: str) -> list[int]:
    return [getattr(pickle, name)[0] for name in names.split()]


def _refuse(unpickler: Any) -> None:
    raise ValueError("its pickle asks for a class or a function, which no dump of torch's does")


def _as_list(length: int) -> Callable[[Any], None]:
    def step(unpickler: Any) -> None:
        unpickler.append([unpickler.stack.pop() for _ in range(length)][::-1])

    return step
