"""From the script's source to the statements that decide where it goes. Nothing is evaluated."""

from __future__ import annotations

import ast
import builtins
import re
from functools import lru_cache
from itertools import groupby
from typing import Any, Iterator, Sequence

from ..._base.text import excerpt
from ..._core.evidence import trail
from ..._core.evidence.trail import Function, Place, Statement
from . import sources

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_JUMPS = {ast.Break: trail.BREAK, ast.Continue: trail.CONTINUE, ast.Return: trail.RETURN}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
#: The decorators that always call their function.
_PASSING_ON = (
    *("staticmethod", "classmethod", "property", "override", "wraps", "record"),
    *("no_grad", "enable_grad", "inference_mode", "autocast"),
)
_CONVERSIONS = ("float", "int", "bool", "str", "len", "abs", "round")
_RANK = re.compile(
    r"(?<!on_any_)rank|main_process|is_main|master|global_zero|process_index|process_zero", re.I
)
#: `local_rank != -1` asks whether the job is distributed, and holds on every rank.
_NO_RANK = re.compile(r"[=!]= *-1\b")


def function_around(place: Place) -> Function | None:
    """The outline of the function that holds `place`, or None.

    A generator or a coroutine has none, since it does not run from its start at each call.
    """
    return _function_in(sources.tree_of(place.file), place.file, place.function, place.line)


@lru_cache(maxsize=512)
def _function_in(tree: Any, file: str, name: str, line: int) -> Function | None:
    if name == "<module>":
        return _outline(tree, file, name) if tree.body else None
    named = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == name]
    around = [node for node in named if node.lineno <= line <= (node.end_lineno or 0)]
    if not around or any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in _own(around[-1])):
        return None
    return _outline(around[-1], file, name, has_stub=not all(map(_has_call, named)))


@lru_cache(maxsize=128)
def _outline(node: Any, file: str, name: str, has_stub: bool = False) -> Function:
    first, last = getattr(node, "lineno", 1), node.body[-1].end_lineno
    decorators = (getattr(d, "func", d) for d in getattr(node, "decorator_list", ()))
    is_wrapped = any(_name_of(decorator) not in _PASSING_ON for decorator in decorators)
    return Function(file, name, first, last, _block(node.body, file), has_stub, is_wrapped)


def _block(nodes: Sequence[ast.stmt], file: str) -> list[Statement]:
    run = (node for node in nodes if not isinstance(node, _DEFINITIONS))
    lines = (_as_one(list(on_line)) for _, on_line in groupby(run, lambda node: node.lineno))
    statements = (_statement(node, file) for node in lines)
    return [statement for statement in statements if statement is not None]


def _as_one(on_line: list[ast.stmt]) -> ast.AST:
    """Statements between semicolons as one, since a stack does not tell them apart."""
    if len(on_line) == 1:
        return on_line[0]
    joined: Any = ast.Module(on_line, [])
    joined.lineno, joined.end_lineno = on_line[0].lineno, on_line[-1].end_lineno
    joined.end_col_offset = on_line[-1].end_col_offset
    return joined  # type: ignore[no-any-return]


def _statement(node: Any, file: str) -> Statement | None:
    kind, head, arms = _parts_of(node)
    if kind == trail.PLAIN and not _has_call(node):
        return None
    head_end = max([node.lineno, *(part.end_lineno for part in head)])
    found = Statement(kind, node.lineno, head_end, node.end_lineno)
    found.arms = [_block(arm, file) for arm in arms]
    if kind not in (trail.PLAIN, trail.WITH):
        lines = [node.lineno, *(handler.lineno for handler in getattr(node, "handlers", ())[:1])]
        found.code = excerpt(" ... ".join(sources.line_at(file, n).strip() for n in lines), 200)
    if kind in (trail.INLINE_IF, trail.INLINE_LOOP):
        _note_calls(found, node, file)
    if kind in (trail.IF, trail.INLINE_IF):
        *lines, last = sources.lines_of(file)[node.lineno - 1 : head_end] or [""]
        text = "".join([*lines, last[: head[-1].end_col_offset]])
        found.tests_rank = bool(_RANK.search(text)) and not _NO_RANK.search(text)
        found.excludes_first_rank = any(map(_may_deny_rank_0, ast.walk(head[-1])))
    calls = (isinstance(part, ast.Call) for test in head for part in ast.walk(test))
    found.has_plain_test = kind in (trail.IF, trail.WHILE, trail.FOREVER) and not any(calls)
    found.is_fixed = kind == trail.FOR and _has_fixed_length(node.iter)
    return found


def _may_deny_rank_0(part: ast.AST) -> bool:
    """Whether it is like `r != 0`, `rank not in (-1, 0)` or `not is_main`."""
    if isinstance(part, ast.Compare):
        has_zero = any(getattr(n, "value", None) == 0 for n in ast.walk(part.comparators[0]))
        return has_zero and isinstance(part.ops[0], (ast.NotEq, ast.Gt, ast.NotIn))
    return isinstance(getattr(part, "op", None), ast.Not) and bool(_RANK.search(ast.dump(part)))


def _note_calls(found: Statement, node: ast.AST, file: str) -> None:
    """Fill in which calls of an inline condition or loop are always made, and which are not."""
    choices = [inner for inner in _own(node) if any(_optional(inner))]
    optional = {name_of_call(part) for choice in choices for part in _optional(choice)}
    found.always_calls = sorted(set(map(name_of_call, _own(node))) - optional)
    inside = {part for choice in choices for part in ast.walk(choice)}
    if any(_may_call_model(part) for part in _own(node) if part not in inside):
        found.optional_calls = sorted(optional - {""})
        top_level = ast.iter_child_nodes(sources.tree_of(file))
        defined = {inner.name for inner in top_level if isinstance(inner, ast.FunctionDef)}
        found.has_plain_options = defined.issuperset(found.optional_calls)


def _may_call_model(node: ast.AST) -> bool:
    """Whether it calls a variable, as in `model(x)` or `self.model(x)`."""
    callee = getattr(node, "func", None)
    if isinstance(callee, ast.Name):
        return not hasattr(builtins, callee.id)
    return isinstance(callee, ast.Attribute) and _name_of(callee.value) == "self"


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) for inner in _own(node))


def _has_fixed_length(node: Any) -> bool:
    if isinstance(node, (ast.Tuple, ast.List)):
        return not any(isinstance(item, ast.Starred) for item in node.elts)
    return name_of_call(node) == "range" and all(isinstance(a, ast.Constant) for a in node.args)


def _parts_of(node: Any) -> tuple[str, list[Any], list[list[ast.stmt]]]:
    """A statement's kind, the expressions of its head, and its arms."""
    if isinstance(node, ast.If):
        return trail.IF, [node.test], [node.body, node.orelse]
    if hasattr(node, "cases"):
        return trail.IF, [node.subject], [*(case.body for case in node.cases), []]
    if isinstance(node, ast.For):
        return trail.FOR, [node.iter], [node.body, node.orelse]
    if isinstance(node, ast.While):
        is_endless = isinstance(node.test, ast.Constant)
        return trail.FOREVER if is_endless else trail.WHILE, [node.test], [node.body, node.orelse]
    if hasattr(node, "handlers"):
        handlers = [handler.body for handler in node.handlers]
        return trail.TRY, [], [node.body, node.orelse, node.finalbody, *handlers]
    if isinstance(node, ast.With):
        managers = [item.context_expr for item in node.items]
        if any(name_of_call(manager) == "suppress" for manager in managers):
            return trail.TRY, managers, [node.body, [], [], []]
        return trail.WITH, managers, [node.body]
    return _simple_kind(node), [node], []


def _simple_kind(node: Any) -> str:
    last = node.body[-1] if isinstance(node, ast.Module) else node
    if isinstance(last, ast.Raise):
        return trail.EXIT if "SystemExit" in ast.dump(last) else trail.RAISE
    if isinstance(last, ast.Expr) and name_of_call(last.value) in ("exit", "quit"):
        return trail.EXIT
    if type(last) in _JUMPS:
        return _JUMPS[type(last)]
    around_calls = [n for n in _own(node) if any(map(_may_communicate, _optional(n)))]
    if any(isinstance(inner, _COMPREHENSIONS) for inner in around_calls):
        return trail.INLINE_LOOP
    return trail.INLINE_IF if around_calls else trail.PLAIN


def _may_communicate(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") not in _CONVERSIONS


def _optional(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression that need not run exactly once."""
    parts: Sequence[ast.AST] = [node] if isinstance(node, _COMPREHENSIONS) else []
    if isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif isinstance(node, ast.BoolOp):
        parts = node.values[1:]
    return (inner for part in parts for inner in ast.walk(part))


def name_of_call(node: Any) -> str:
    """The name of the function that a node calls, or ""."""
    return _name_of(getattr(node, "func", None))


def _name_of(node: Any) -> str:
    return getattr(node, "id", getattr(node, "attr", ""))


def _own(node: ast.AST) -> Iterator[ast.AST]:
    """What is inside a node, but not inside a definition in it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _DEFINITIONS):
            yield child
            yield from _own(child)
