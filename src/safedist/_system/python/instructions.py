"""What the instruction does at which a thread stands. Native code has no frame that would say."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType

#: The name that `operation_at` gives to the test of an `if`, a `while` or a `not`.
TRUTH_TEST = "bool"
_NAMED = ("LOAD_METHOD", "LOAD_ATTR", "LOAD_GLOBAL", "LOAD_NAME")


@lru_cache(maxsize=64)
def operation_at(code: CodeType, offset: int) -> str:
    """The last name of what is called there, as "item" in `loss.item()`. Empty if it has none."""
    instructions = list(dis.get_instructions(code))
    done = [instruction for instruction in instructions if instruction.offset <= offset]
    if not done:
        return ""
    if done[-1].opname == "PRECALL":  # where Python 3.11 calls native functions from
        done.append(instructions[len(done)])
    opname = done[-1].opname
    if ("JUMP" in opname and "_IF_" in opname) or opname in ("TO_BOOL", "UNARY_NOT"):
        return TRUTH_TEST
    if not opname.startswith("CALL"):
        return ""
    # Undo the call and then its arguments, until only the callee is left on the stack.
    callee_slots = 2 if opname == "CALL_METHOD" or sys.version_info >= (3, 11) else 1
    slots = 1
    while True:
        undone = done.pop()
        slots -= dis.stack_effect(undone.opcode, undone.arg)
        if not done or (slots <= callee_slots and done[-1].opname not in ("PRECALL", "KW_NAMES")):
            break
    while done and done[-1].opname in ("PUSH_NULL", "EXTENDED_ARG"):
        done.pop()
    return str(done[-1].argval) if done and done[-1].opname in _NAMED else ""
