"""Counting the instructions of chosen threads with valgrind, which a busy machine cannot disturb.

`variables()` gives what `run_ranks` needs to run rank 0 under callgrind. That rank then calls
`count_this_thread()` on each thread that is to count, and `count()` for each figure.
"""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_REQUESTS = """
#include <valgrind/callgrind.h>
void instrument(void) { CALLGRIND_START_INSTRUMENTATION; }
void toggle(void) { CALLGRIND_TOGGLE_COLLECT; }
void zero(void) { CALLGRIND_ZERO_STATS; }
void dump(void) { CALLGRIND_DUMP_STATS; }
"""
# Importing torch is several times faster with no instrumentation.
_CALLGRIND = ["--tool=callgrind", "--quiet", "--instr-atstart=no", "--collect-atstart=no"]


@functools.lru_cache(maxsize=None)
def _build():
    """A folder with the library that talks to valgrind, or None. It lasts until the exit."""
    if not shutil.which("valgrind") or not shutil.which("cc"):
        return None
    folder = tempfile.TemporaryDirectory(prefix="instructions-")
    command = ["cc", "-shared", "-fPIC", "-o", f"{folder.name}/requests.so", "-xc", "-"]
    built = subprocess.run(command, input=_REQUESTS, text=True, capture_output=True, check=False)
    return None if built.returncode else folder


def variables():
    """None without valgrind, its headers or a C compiler."""
    folder = _build()
    return folder and {"COUNT_INSTRUCTIONS": f"{folder.name}/requests.so", "PYTHONHASHSEED": 0}


def is_wanted():
    return "COUNT_INSTRUCTIONS" in os.environ


def _is_counted():
    return is_wanted() and os.environ["RANK"] == "0"


def _output():
    return Path(os.environ["TMPDIR"], "callgrind")


def enter_valgrind():
    """Call it first in every rank. If rank 0 is to be counted, it starts again under valgrind."""
    if _is_counted() and "vgpreload" not in os.environ.get("LD_PRELOAD", ""):
        options = [*_CALLGRIND, "--vgdb=no", f"--callgrind-out-file={_output()}"]
        os.execvp("valgrind", ["valgrind", *options, sys.executable, *sys.argv])


@functools.lru_cache(maxsize=None)
def _requests():
    library = ctypes.PyDLL(os.environ["COUNT_INSTRUCTIONS"])
    library.instrument()
    return library


def count_this_thread():
    """Once for each thread."""
    _requests().toggle()


def count(work, repeats):
    """The instructions of one call of `work`. The other ranks only keep step, and get no figure."""
    requests = _requests()
    requests.zero()
    for _ in range(repeats):
        work()
    requests.dump()
    if not _is_counted():
        return 1
    (dump,) = _output().parent.glob(f"{_output().name}.*")
    total = int(re.search(rb"^totals: (\d+)", dump.read_bytes(), re.MULTILINE).group(1))
    dump.unlink()
    return total / repeats
