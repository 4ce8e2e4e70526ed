"""Checks for variables that have no effect, and reading NCCL's settings wherever they are."""

from __future__ import annotations

import contextlib
import difflib
import os
from typing import Iterator, Mapping

from .checkin import Problem

_DEBUG_LEVELS = ("VERSION", "WARN", "INFO", "TRACE", "ABORT", "ATTN", "NONE")
_SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE")
# Before 2.2 torch reads these with NCCL_ in front, and nothing with TORCH_NCCL_.
_RENAMED = ("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT", "DESYNC_DEBUG")
_OFTEN_MISSPELT = (*_SWITCHES, "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
_OURS = tuple(
    f"SAFEDIST_{name}"
    for name in (
        *("ABORT", "DETECT", "DIR", "DISABLE", "HOOK_TIMEOUT"),
        *("HOST", "LOG", "MAILBOX", "RANK_PID", "TIMEOUT", "VERIFY"),
        *("STALL_TIMEOUT", "TERMINATION_LOG", "UMASK", "WEBHOOK"),
    )
)
_IGNORED = "It is ignored."


def nccl_setting(environ: Mapping[str, str], name: str) -> tuple[str, str]:
    """The value in force, and " in FILE" if it comes from one of NCCL's files."""
    if name in environ:
        return environ[name], ""
    own = environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (own, "/etc/nccl.conf"):
        with contextlib.suppress(OSError), open(path, errors="replace", newline="\n") as file:
            for line in file:
                key, _, value = line.rstrip("\n").partition("=")
                if key == name:
                    return value, f" in {path}"
    return "", ""


def idle_variables(environ: Mapping[str, str], reads_new_names: bool) -> Iterator[Problem]:
    """Variables that are misspelt, have a bad value, or are too new for this torch."""
    level = environ.get("NCCL_DEBUG", "")
    if level and level.upper() not in _DEBUG_LEVELS:
        found = f"NCCL_DEBUG={level!r} is no level of NCCL's"
        yield _problem(
            found, "NCCL logs nothing with it.", "Set NCCL_DEBUG=WARN or NCCL_DEBUG=INFO."
        )
    for name, value in environ.items():
        if name in _SWITCHES and value and not value.strip()[:1].isdigit():
            yield _problem(f"{name}={value!r} is no number", _IGNORED, f"Set {name}=1 or {name}=0.")
        elif name.startswith("TORCH_NCCL_") and not reads_new_names:
            old = name[len("TORCH_") :]
            if old[len("NCCL_") :] in _RENAMED and environ.get(old) != value:
                found = f"{name} is set, and this torch reads only {old}"
                yield _problem(found, _IGNORED, f"Set {old}={value.strip()}.")
        elif name.startswith(("NCCL_", "GLOO_", "SAFEDIST_")):
            known, cutoff = (_OURS, 0.85) if name[0] == "S" else (_OFTEN_MISSPELT, 0.96)
            meant = difflib.get_close_matches(name, known, 1, cutoff)
            if meant and meant != [name]:
                yield _problem(f"{name} is set, which nothing reads", _IGNORED, f"Set {meant[0]}.")


def _problem(found: str, why: str, fix: str) -> Problem:
    return Problem("variables", False, found, why, fix)
