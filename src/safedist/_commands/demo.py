"""`safedist demo`: four real jobs under torchrun, one healthy and three broken."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Callable

from .._base.text import printable
from .._findings import kinds

_RANKS = 3
# The script, what it shows, and the report that it must end with.
_JOBS = (
    ("train.py", "A healthy job. safedist adds one line.", None),
    ("parted_ranks.py", "One rank calls all_reduce alone.", kinds.COLLECTIVE_MISMATCH),
    ("model_mismatch.py", "One rank builds a different model.", kinds.MODEL_MISMATCH),
    ("stuck_rank.py", "One rank never gets its batch.", kinds.RANK_STUCK),
)
# The demo may be started from a shell that is set up for a real job.
_NOT_INHERITED = ("SAFEDIST_", "SLURM_", "PET_", "TORCH_DISTRIBUTED_DEBUG")


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    about = "run a healthy job and three broken ones on the CPU, and show the reports"
    add_parser("demo", help=about, description=about).set_defaults(run=run)


def run(_: argparse.Namespace) -> int:
    folder = Path(tempfile.mkdtemp(prefix="safedist-demo-"))
    shutil.copytree(_examples(), folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    for number, (script, story, expected) in enumerate(_JOBS, 1):
        print(f"== {number}/{len(_JOBS)}  {story}")
        print(f"$ torchrun --nproc_per_node={_RANKS} examples/{script}", flush=True)
        log = folder / f"{Path(script).stem}.log"
        code, kind = _run_job(folder, script, log)
        if kind != expected or (code == 0) != (expected is None):
            print(printable("\n".join(log.read_text(errors="replace").splitlines()[-30:])))
            print(f"The demo failed: {script} ended with code {code}. Its whole log is {log}.")
            return 1
        print()
    print(f"The scripts, the reports and torchrun's own output are in {folder}")
    return 0


def _examples() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "_examples"
    return in_wheel if in_wheel.is_dir() else package.parents[1] / "examples"


def _run_job(folder: Path, script: str, log: Path) -> tuple[int, str | None]:
    """Show what the script and safedist say. Returns the exit code and the kind of report."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={_RANKS}"]
    command += ["--master_addr=127.0.0.1", f"--master_port={_free_port()}", "--max_restarts=0"]
    command += ["--monitor_interval=1", f"examples/{script}"]
    kind = None
    with open(log, "wb") as copy, subprocess.Popen(
        command, cwd=folder, env=_environment(), stderr=subprocess.PIPE
    ) as job:
        for line in job.stderr or ():
            copy.write(line)
            start = line.find(b'{"logger": "safedist"')
            if start >= 0:
                entry = json.loads(line[start:])
                kind = entry.get("kind", kind)
                if "kind" in entry:
                    print()
                print(printable(f"safedist: {entry['message']}"), flush=True)
    return job.returncode, kind


def _environment() -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    return {
        **inherited,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "SAFEDIST_LOG": "json",
    }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
