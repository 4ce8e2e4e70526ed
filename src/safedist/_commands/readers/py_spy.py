"""The stacks of another Python process, as py-spy reads them from its memory."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Mapping

from ..._base.errors import ConfigError
from ..._base.frames import Frame
from ..._base.text import shorten
from ..._system.proc.descriptors import link

_PATIENCE = 10.0


class UnreadableError(Exception):
    """py-spy could not read this process, or not this time."""


@dataclass
class Thread:
    """One thread at one moment."""

    name: str
    #: The kernel's number for it, or 0 if that is unknown.
    task: int
    holds_gil: bool
    #: Innermost call last.
    stack: list[Frame]
    #: Only if asked for: the text of each frame's variables, by function and name.
    variables: dict[tuple[str, str], str]


def threads_of(pid: int, with_variables: bool = False) -> list[Thread]:
    command = [_find_program(), "dump", "--json", "--nonblocking", f"--pid={pid}"]
    command += ["--locals"] if with_variables else []
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        raise UnreadableError("py-spy did not answer") from None
    if done.returncode and "permission denied" in done.stderr.lower():
        raise ConfigError(
            f"process {pid} may not be traced by you. Run this with sudo, or have the admins set "
            "kernel.yama.ptrace_scope=0; a container needs --cap-add SYS_PTRACE."
        )
    if done.returncode:
        raise UnreadableError(shorten(done.stderr.strip().partition("\n")[0], 200))
    folder = link(pid, "cwd")
    return [
        Thread(
            thread["thread_name"] or "",
            pid if thread["thread_name"] == "MainThread" else thread["os_thread_id"] or 0,
            thread["owns_gil"],
            [
                Frame(_in_full(folder, frame["filename"]), frame["line"], _name(frame))
                for frame in reversed(thread["frames"])
            ],
            {
                (_name(frame), variable["name"]): variable["repr"]
                for frame in thread["frames"]
                for variable in frame["locals"] or ()
            },
        )
        for thread in json.loads(done.stdout)
    ]


def _find_program() -> str:
    beside_python = os.path.dirname(sys.executable)
    program = shutil.which("py-spy") or shutil.which("py-spy", path=beside_python)
    if program is None:
        raise ConfigError("--pid reads the ranks' stacks with py-spy. Run: pip install py-spy")
    return program


def _name(frame: Mapping[str, Any]) -> str:
    """From Python 3.11 on, py-spy puts the class in front."""
    return str(frame["name"]).rpartition(".")[2]


def _in_full(folder: str, file: str) -> str:
    return file if file.startswith("<") else os.path.join(folder, file)
