"""Turning a function of a test into a script, so that scripts are linted like other code."""

import ast
import inspect
import os
import re
import textwrap

_FROM_LAUNCHER = {"rank": 'int(__import__("os").environ["RANK"])'}


def as_script(function, values):
    """The function's body, after the imports that it uses and the values of its variables.

    A parameter named `rank` is read from RANK. Other parameters come from `values`, and variables
    of the enclosing test are copied by their repr.
    """
    lines = textwrap.dedent(inspect.getsource(function)).splitlines(keepends=True)
    body = textwrap.dedent("".join(lines[1:]))
    given = {**inspect.getclosurevars(function).nonlocals, **values}
    assignments = [f"{name} = {value!r}\n" for name, value in given.items()]
    for name in inspect.signature(function).parameters.keys() - given.keys():
        assignments.append(f"{name} = {_FROM_LAUNCHER[name]}\n")
    return "".join([*_imports_for(function, body), *assignments, body])


def _imports_for(function, body):
    with open(os.path.abspath(function.__code__.co_filename)) as file:
        source = file.read()
    used = set(re.findall(r"\w+", body))
    for node in ast.parse(source).body:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            if (alias.asname or alias.name).partition(".")[0] in used:
                origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
                yield f"{origin}import {alias.name}{f' as {alias.asname}' * bool(alias.asname)}\n"
