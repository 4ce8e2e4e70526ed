"""Imports go one way. Those inside functions, and those that are only for types, count too."""

import ast
import importlib.util
import re
from pathlib import Path

import safedist

#: A package imports only from those before it.
PACKAGES = ["_base", "_core", "_system", "_record", "_findings", "_job", "_commands"]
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


def layer_of(module):
    package = module.split(".")[1]
    return PACKAGES.index(package) if package in PACKAGES else len(PACKAGES)


def is_pure(module):
    """Only a topic's probes may use a clock, a file or the record."""
    is_probe = module.rpartition(".")[2].startswith("probe")
    return module.startswith(("safedist._core.", "safedist._findings.")) and not is_probe


def test_the_top_level_holds_only_the_packages():
    assert {module.split(".")[1] for module in FILES} == {*PACKAGES, "__init__", "__main__"}


def test_a_package_imports_only_from_those_before_it():
    pairs = ((module, other) for module in FILES for other in IMPORTS[module] & FILES.keys())
    assert [(module, other) for module, other in pairs if layer_of(other) > layer_of(module)] == []


def test_no_modules_form_a_cycle():
    left = set(FILES)
    while leaves := {module for module in left if IMPORTS[module].isdisjoint(left)}:
        left -= leaves
    assert left == set()


def test_diagnosis_has_no_clock_no_files_and_no_torch():
    libraries = "__future__ abc bisect collections dataclasses difflib enum functools itertools"
    libraries += " hashlib json math re shlex statistics sys textwrap typing zlib"
    pure_parts = (
        *(f"safedist._base.{name}" for name in ("codec", "durations", "frames", "ranks", "text")),
        "safedist._base.timing",  # for its constants
        "safedist._system.launchers.",
        "safedist._system.torch_text.",
    )
    assert [
        (module, other)
        for module in filter(is_pure, FILES)
        for other in IMPORTS[module]
        if not (is_pure(other) or other.startswith(pure_parts) or other in libraries.split())
    ] == []


def test_the_files_that_the_architecture_page_names_exist():
    page = Path(__file__).parents[2] / "docs/contributing/architecture.md"
    named = re.findall(r"`(_[a-z]+/[\w/.]+)`", page.read_text())
    assert named and [path for path in named if not (ROOT / path).exists()] == []
