"""The tests on each supported torch: `nox`, or `nox -s torch-1.12 -- PYTEST_ARGUMENTS`."""

import os
from pathlib import Path

import nox

# torch, the Python that it is tested with, and what that torch needs besides.
RELEASES = {
    "1.9": ("3.8", "torch==1.9.1", "setuptools<60", "six"),
    "1.12": ("3.9", "torch==1.12.1", "numpy<2", "setuptools"),
    "2.5": ("3.10", "torch==2.5.1"),
    "2.8": ("3.11", "torch==2.8.0"),
    "2.13": ("3.11", "torch==2.13.0"),
    "2.14": ("3.11", "torch==2.14.1"),
    "2.16": ("3.15", "torch==2.16.0"),
}
# One release for each of torch's NCCL backends: ProcessGroupNCCL and ProcessGroupNCCL2.
NCCL_RELEASES = ("2.14", "2.16")
# Not a path, so that a file among the arguments narrows the run.
NCCL_TESTS = ("--override-ini=testpaths=tests/nccl", "--numprocesses=6")

# pyenv's shims run only the selected version, so look behind them.
pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
installed = [*map(str, sorted(pyenv.glob("versions/3.*/bin")))]
installed += map(str, Path(".nox").resolve().glob("python-*/bin"))  # from .ci/run
os.environ["PATH"] = os.pathsep.join([*installed, os.environ["PATH"]])
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def add_session(release, python, *requirements):
    @nox.session(name=f"torch-{release}", python=python, venv_backend="uv", reuse_venv=True)
    def tests(session):
        session.install(*requirements, "--editable", ".[test]")
        # uv compiles nothing. This does it once, where each worker would do it for itself.
        session.run_install("python", "-m", "pytest", "--collect-only", silent=True)
        session.run("pytest", "--quiet", "--numprocesses=8", "--dist=worksteal", *session.posargs)


def add_nccl_session(release):
    @nox.session(name=f"nccl-{release}", python=False, default=False)
    def tests(session):
        """tests/nccl alone, in the environment of the release's own session."""
        session.notify(f"torch-{release}", [*NCCL_TESTS, *session.posargs])


@nox.session(venv_backend="venv", reuse_venv=True)
def frameworks(session):
    """The releases that docs/start/frameworks.md names."""
    packages = ("accelerate==1.16.0", "lightning==2.6.6", "transformers==5.27.1")
    session.install("torch==2.13.0", *packages, "--editable", ".[test]")
    session.run(
        "pytest",
        "--quiet",
        "--numprocesses=3",
        "tests/launchers/test_frameworks.py",
        *session.posargs,
    )


nox.options.error_on_missing_interpreters = True
for release, needs in RELEASES.items():
    add_session(release, *needs)
for release in NCCL_RELEASES:
    add_nccl_session(release)
