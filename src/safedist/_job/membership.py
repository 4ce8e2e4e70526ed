"""What the roll call has settled for this rank, and the line that says so."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Collection

from .._durations import format_duration
from .._log import log
from .._ranks import unpack_ranks
from .._settings import Settings
from .job import Job
from .plan import Plan
from .rollcall import RollCallResult


@dataclass
class Membership:
    """This rank's place in one attempt of a job, as the roll call settled it."""

    token: str
    ranks_on_host: list[int]
    report_folder: str
    launcher: str
    agent: int | None
    several_agents: bool
    hosts_store: bool
    #: The ranks that go down with the store's host.
    store_hosts: Collection[int]
    #: The name of rank 0's host.
    first_host: str
    #: What the checks at start-up have warned of.
    suspects: list[str]
    #: 0 unless the launcher or the script has named one.
    store_port: int


def local_rank_of(plan: Plan, answer: RollCallResult) -> int:
    return answer.on_host.index(plan.rank) if plan.local_rank is None else plan.local_rank


def membership_of(
    plan: Plan, settings: Settings, answer: RollCallResult, serves: bool, agent_hosts: bool
) -> Membership:
    """The store is hosted by this process if it `serves`, or by torchrun if `agent_hosts`."""
    kind = plan.store_address.kind
    with_store = answer.with_rank_0 if agent_hosts else "0"
    return Membership(
        token=answer.token,
        ranks_on_host=sorted({plan.rank, *answer.on_host}),
        report_folder=os.path.join(settings.report_root, answer.folder),
        launcher=plan.placement.launcher,
        agent=plan.placement.agent,
        several_agents=plan.placement.agents > 1,
        # A store that the script made is, by custom, served by rank 0.
        hosts_store=serves or (plan.rank == 0 and kind in ("store", "url")),
        store_hosts=unpack_ranks(with_store) if kind == "tcp" else (),
        first_host=answer.first_host,
        suspects=[str(problem) for problem in answer.suspects],
        store_port=plan.store_address.port,
    )


def announce(job: Job, plan: Plan, settings: Settings, nccl_note: str) -> None:
    seconds = {k: v.total_seconds() for k, v in vars(job.timeouts).items() if v is not None}
    ours, group, store = (format_duration(seconds[k]) for k in ("job", "process_group", "store"))
    torchs = f"and store {store}" if group == store else f"{group}, store {store}"
    launcher = plan.placement.launcher
    if not launcher and job.world_size == 1:
        launcher = "no launcher"
        if os.environ.get("SLURM_NTASKS", "1") != "1":
            launcher += "; only srun starts SLURM's tasks"
    ranks = "1 rank" if job.world_size == 1 else f"{job.world_size} ranks"
    parts = [
        f"{ranks} on {job.backend} ({launcher})" if launcher else f"{ranks} on {job.backend}",
        f"timeout {ours} (process group {torchs}, exit barrier {ours})",
        f"stall timeout {format_duration(settings.stall_timeout)}"
        if settings.stall_timeout
        else "",
        nccl_note,
        f"SAFEDIST_ABORT={settings.abort}",
    ]
    log.info(
        "started",
        "; ".join(filter(None, parts)),
        world_size=job.world_size,
        backend=job.backend,
        timeouts=seconds,
    )
