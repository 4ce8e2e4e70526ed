"""Imports go one way. Those inside functions, and those that are only for types, count too."""

import ast
import importlib.util
from pathlib import Path

import safedist

#: A package imports from lower layers, and from the top-level modules such as `_log`.
LAYERS = [
    "_torch_source _core",
    "_state _launchers",
    "_diagnose _store _host",
    "_report _machine",
    "_checks _explain _inspect _sinks",
    "_torch",
    "_record",
    "_observe",
    "_watchdog",
    "_job",
    "_sync _agent _doctor",
    "_model",
    "_auto",
    "_cli",
    "__init__ __main__",
]
LEVELS = {name: level for level, names in enumerate(LAYERS, 1) for name in names.split()}
LEVELS["_secrets"] = 0  # the top-level modules use it
ROOT = Path(safedist.__file__).parent
FILES = {
    ".".join(("safedist", *path.relative_to(ROOT).with_suffix("").parts)): path
    for path in ROOT.rglob("*.py")
    if path.name != "sitecustomize.py"  # it runs before safedist is imported, and is no part of it
}


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (resolve(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            for alias in node.names:
                inner = resolve(f"{base}.{alias.name}")
                yield inner if inner in FILES else resolve(base)


def resolve(name):
    return f"{name}.__init__" if f"{name}.__init__" in FILES else name


IMPORTS = {module: set(imports_of(module)) for module in FILES}


def package_of(module):
    return module.split(".")[1]


def level_of(module):
    return LEVELS.get(package_of(module), 0)


def test_every_package_has_a_layer():
    assert {package_of(m) for m in FILES if m.count(".") > 1} <= LEVELS.keys()


def test_a_package_imports_only_from_lower_layers():
    assert [
        (module, other)
        for module, others in IMPORTS.items()
        for other in others & FILES.keys()
        if package_of(other) != package_of(module) and level_of(other) >= max(level_of(module), 1)
    ] == []


def test_no_modules_form_a_cycle():
    left = set(FILES)
    while leaves := {module for module in left if IMPORTS[module].isdisjoint(left)}:
        left -= leaves
    assert left == set()


def test_the_lower_layers_need_no_torch():
    lower = (module for module in FILES if level_of(module) < LEVELS["_torch"])
    assert [m for m in lower if any(i.split(".")[0] == "torch" for i in IMPORTS[m])] == []


def test_diagnosis_has_no_clock_no_files_and_no_words():
    allowed = {"__future__", "collections", "dataclasses", "functools", "itertools", "math"}
    allowed |= {"statistics", "typing", "_diagnose", "_state", "_frames", "_ranks", "_timing"}
    allowed |= {"_torch_source", "bisect", "difflib", "re", "_core", "sys", "zlib"}
    used = {
        package_of(other) if other in FILES else other
        for module in FILES
        if package_of(module) == "_diagnose"
        for other in IMPORTS[module]
    }
    assert used <= allowed
