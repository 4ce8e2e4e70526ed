"""SLURM's srun."""

from __future__ import annotations

import itertools
import os
import re
from typing import Iterator, Mapping

from ..._base.errors import ConfigError
from ..._base.settings import variable
from ..proc import procfs
from .placement import LOOPBACK, Placement, number, port_for

# SLURM numbers the batch script and salloc's shell as steps from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_HOST = re.compile(r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+(?=,|$)")


def detect(environ: Mapping[str, str]) -> Placement | None:
    if not _is_task_of_srun(environ):
        return None
    job = variable(environ, "SLURM_JOB_ID") or variable(environ, "SLURM_JOBID")
    step = _step(environ) or 0
    nodes = _first_set(environ, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    size = _first_set(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    needs_master = nodes and not variable(environ, "MASTER_ADDR")
    return Placement(
        "srun",
        number(environ, "SLURM_PROCID"),
        number(environ, size) if size else None,
        rank_variable="SLURM_PROCID",
        size_variable=size or "SLURM_NTASKS",
        local_rank=number(environ, "SLURM_LOCALID"),
        master_addr=first_host(variable(environ, nodes), nodes) if needs_master else None,
        master_port=port_for(job, step),
        hint="export it in the batch script",
        job_id=job,
        restarts=number(environ, "SLURM_RESTART_COUNT") or 0,
    )


def place_of_agent(environ: Mapping[str, str]) -> Placement | None:
    """This process's place, if srun has started one task on each of its nodes."""
    # torchrun ignores MASTER_ADDR, so the value for a job of one node may be left in it.
    if LOOPBACK.match(variable(environ, "MASTER_ADDR")):
        environ = {**environ, "MASTER_ADDR": ""}
    place = detect(environ)
    has_one_each = place is not None and place.world_size == number(environ, "SLURM_STEP_NUM_NODES")
    return place if has_one_each else None


def first_host(node_list: str, name: str) -> str:
    """The first of "gpu[08-11,14],login-a", which is where srun puts task 0."""
    match = _HOST.match(node_list)
    if match is None:
        raise ConfigError(
            f"{name}={node_list!r} is not a node list such as 'gpu[08-11,14],login-a'. "
            "Set MASTER_ADDR to the host of rank 0."
        )
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", match.group())


def _is_task_of_srun(environ: Mapping[str, str]) -> bool:
    """Whether srun started a rank. A batch script and a shell have SLURM_PROCID too."""
    step = _step(environ)
    has_rank = bool(variable(environ, "SLURM_PROCID"))
    is_step = has_rank and step is not None and step < _FIRST_SPECIAL_STEP
    return is_step and not _is_batch_script(environ) and not _is_shell(environ)


def _is_batch_script(environ: Mapping[str, str]) -> bool:
    """Whether this is a batch script, although its variables name a step.

    sbatch passes on the variables of a step from which it is called, such as an srun shell.

    Only the job's own, SLURM_PROCID, SLURM_TASK_PID and SLURMD_NODENAME are set anew.
    """
    if variable(environ, "SLURM_PROCID") != "0":
        return False
    if (title := _title_of_step_daemon(environ)).startswith("slurmstepd"):
        return ".batch" in title
    # In a container the daemon may be out of sight.
    node, nodes = variable(environ, "SLURMD_NODENAME"), variable(environ, "SLURM_STEP_NODELIST")
    return bool(node and _HOST.match(nodes)) and node not in all_hosts(nodes)


def _title_of_step_daemon(environ: Mapping[str, str]) -> str:
    """The title of the task's parent, such as "slurmstepd: [81234.batch]". Empty if unknown."""
    task = environ.get("SLURM_TASK_PID", "")
    stat = procfs.stat_of(int(task)) if task.isdecimal() else None
    return procfs.read(f"/proc/{stat.parent}/cmdline") if stat else ""


def all_hosts(node_list: str) -> Iterator[str]:
    for host in _HOST.findall(node_list):
        parts = re.split(r"\[(.*?)\]", host)
        choices = [_numbers(part) if at % 2 else [part] for at, part in enumerate(parts)]
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    """The ranges "08-10,14" are 08, 09, 10 and 14."""
    return [
        str(value).zfill(len(first))
        for first, _, last in (run.partition("-") for run in ranges.split(","))
        for value in range(int(first), int(last or first) + 1)
    ]


def _is_shell(environ: Mapping[str, str]) -> bool:
    """Whether the step is `srun --pty`. Steps started from one inherit its variables."""
    if "SLURM_PTY_PORT" not in environ:
        return False
    try:
        return os.readlink(f"/proc/{environ['SLURM_TASK_PID']}/fd/0").startswith("/dev/pts/")
    except (KeyError, OSError):
        return True


def _step(environ: Mapping[str, str]) -> int | None:
    text = variable(environ, "SLURM_STEP_ID") or variable(environ, "SLURM_STEPID")
    return int(text) if text.isascii() and text.isdigit() else None


def _first_set(environ: Mapping[str, str], *names: str) -> str:
    return next((name for name in names if variable(environ, name)), "")
