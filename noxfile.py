"""The tests on each supported torch: `nox`, or `nox -s torch-1.12 -- PYTEST_ARGUMENTS`."""

import os
from pathlib import Path

import nox

# torch, the Python that it is tested with, and what that torch needs besides.
RELEASES = {
    "1.9": ("3.8", "torch==1.9.1", "setuptools<60", "six"),
    "1.12": ("3.9", "torch==1.12.1", "numpy<2", "setuptools"),
    "2.5": ("3.10", "torch==2.5.1"),
    "2.13": ("3.11", "torch==2.13.0"),
    "2.16": ("3.12", "torch==2.16.0"),
}

# pyenv's shims run only the selected version, so look behind them.
pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
installed = map(str, sorted(pyenv.glob("versions/3.*/bin")))
os.environ["PATH"] = os.pathsep.join([*installed, os.environ["PATH"]])


def add_session(release, python, *requirements):
    @nox.session(name=f"torch-{release}", python=python, venv_backend="uv", reuse_venv=True)
    def tests(session):
        session.install(*requirements, "--editable", ".[test]")
        session.run("pytest", "--quiet", "--numprocesses=8", "--dist=worksteal", *session.posargs)


@nox.session(venv_backend="venv", reuse_venv=True)
def frameworks(session):
    """The releases that docs/frameworks.md names."""
    packages = ("accelerate==1.16.0", "lightning==2.6.6", "transformers==5.27.1")
    session.install("torch==2.13.0", *packages, "--editable", ".[test]")
    session.run(
        "pytest", "--quiet", "--numprocesses=3", "tests/test_frameworks.py", *session.posargs
    )


nox.options.error_on_missing_interpreters = True
for release, needs in RELEASES.items():
    add_session(release, *needs)
