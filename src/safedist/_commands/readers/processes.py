"""Finding the ranks of torch jobs among this host's processes."""

from __future__ import annotations

import contextlib
import os
import socket
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Iterator

from ..._base.errors import ConfigError
from ..._system.launchers.other_process import Seat, local_rank_in, seat_in
from ..._system.proc import procfs
from ..._system.proc.procfs import numbers_in
from ..._system.torch_text import frames as torch_frames
from .limits import MOST_RANKS
from .py_spy import UnreadableError, threads_of


@dataclass
class LocalJob:
    """The ranks of one job that are on this host."""

    name: str
    world_size: int
    #: By rank.
    pids: dict[int, int] = field(default_factory=dict)
    #: The ranks that torchrun or mp.spawn has started here, and whose processes are gone.
    ended: set[int] = field(default_factory=set)
    #: Whether the numbers are only those that mp.spawn has given on this host.
    is_spawned: bool = False


class Processes:
    """This host's processes, from one look at /proc."""

    def __init__(self) -> None:
        found = filter(None, map(procfs.process, numbers_in("/proc")))
        self._parents = {p.pid: p.parent for p in found if p.pid != os.getpid()}
        self._environs = {pid: procfs.environ_of(pid) for pid in self._parents}
        self._with_torch = {pid for pid in self._parents if procfs.has_library(pid, "libtorch")}

    def own_jobs(self) -> list[LocalJob]:
        """This user's jobs whose ranks are known by a launcher's variables."""
        return [job for job in self._jobs() if procfs.is_own(min(job.pids.values()))]

    def jobs_of(self, pid: int) -> list[LocalJob]:
        """The jobs that `pid` belongs to, as a rank, a process below one, or a launcher."""
        if pid not in self._parents:
            raise ConfigError(f"--pid={pid}: this host has no such process. Give a rank's pid.")
        if not self._environs[pid] and not procfs.is_own(pid):
            raise ConfigError(f"--pid={pid} is another user's process. Run this with sudo.")
        line, jobs = [pid, *self._ancestors(pid)], self._jobs()
        own = [job for job in jobs if set(line) & set(job.pids.values())]
        below = [j for j in jobs if any(pid in self._ancestors(p) for p in j.pids.values())]
        # mp.spawn's children have their parent's variables, if any.
        parents = [p for p in self._with_torch if p in line[:3] or pid in self._ancestors(p)]
        alone = all(len(job.pids) == 1 for job in own or below)
        spawned = list(filter(None, map(self._spawned_by, parents))) if alone else []
        if not (found := spawned or own or below):
            raise ConfigError(
                f"--pid={pid} is no rank of a torch job, and has none below it. A rank is known "
                "by RANK and WORLD_SIZE, by the variables of srun or mpirun, or by mp.spawn."
            )
        return found

    def _ancestors(self, pid: int) -> Iterator[int]:
        while (pid := self._parents.get(pid, 0)) in self._parents:
            yield pid

    def _children(self, pid: int) -> list[int]:
        """The children of `pid` that have loaded torch."""
        return sorted(child for child in self._with_torch if self._parents[child] == pid)

    def _jobs(self) -> list[LocalJob]:
        seats = {pid: seat for pid, env in self._environs.items() if (seat := seat_in(env))}
        # srun and Kubeflow give torchrun itself a rank, which is not that of its workers.
        launchers = {
            above
            for pid, seat in seats.items()
            for above in self._ancestors(pid)
            if seats.get(above, seat)[1:] != seat[1:]
        }
        seats = {pid: seat for pid, seat in seats.items() if pid not in launchers}
        # A rank's workers inherit its variables, or have those that the script has set.
        outer = seats.keys() & self._with_torch
        seats = {pid: seat for pid, seat in seats.items() if outer.isdisjoint(self._ancestors(pid))}
        seats.update(self._seats_under_lightning())
        started: dict[str, set[int]] = defaultdict(set)
        for seat in seats.values():
            started[seat.job].add(seat.rank)
        jobs: dict[str, LocalJob] = {}
        ranks = (
            pid for pid in seats.keys() & self._with_torch if seats[pid].world_size <= MOST_RANKS
        )
        for pid in sorted(ranks):
            seat = seats[pid]
            job = jobs.setdefault(seat.job, LocalJob(seat.job, seat.world_size))
            job.pids[seat.rank] = pid
            job.ended |= set(seat.local_ranks[: seat.world_size]) - started[seat.job]
        return sorted(jobs.values(), key=lambda job: job.name)

    def _seats_under_lightning(self) -> dict[int, Seat]:
        """A node's first rank starts the others, and was itself started with no variables."""
        local = {p: found for p in self._with_torch if (found := local_rank_in(self._environs[p]))}
        seats = {}
        for parent in {self._parents[pid] for pid in local} & self._with_torch - local.keys():
            children = {pid: local[pid] for pid in self._children(parent) if pid in local}
            count = max(seat.rank for seat, _ in children.values()) + 1
            for pid, (seat, node) in children.items():
                seats[pid] = seat._replace(rank=node * count + seat.rank)
                seats[parent] = seat._replace(rank=node * count)
        return seats

    def _spawned_by(self, parent: int) -> LocalJob | None:
        """The job that `parent` has started with mp.spawn, if any."""
        job = LocalJob(f"{socket.gethostname()}:{parent}", 0, is_spawned=True)
        for pid in self._children(parent):
            with contextlib.suppress(UnreadableError):
                for thread in threads_of(pid, with_variables=True):
                    index = torch_frames.index_under_spawn(thread.stack, thread.variables)
                    if index is not None and index < MOST_RANKS:
                        job.pids[index] = pid
        if not job.pids:
            return None
        job.world_size = max(job.pids) + 1
        with contextlib.suppress(UnreadableError):
            for thread in threads_of(parent, with_variables=True):
                count = min(torch_frames.count_of_spawn(thread.variables), MOST_RANKS)
                job.world_size = max(job.world_size, count)
        # Python's resource tracker has no torch, so any other child is a rank that was not read.
        if len(self._children(parent)) == len(job.pids):
            job.ended = set(range(job.world_size)) - job.pids.keys()
        return job
