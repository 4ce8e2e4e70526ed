"""The doctors of one run, who share results over the store and run the trials together."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import tempfile
import time
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Sequence

from ..._base.background import call_with_deadline
from ..._base.durations import format_duration
from ..._base.errors import SafedistError
from ..._base.ranks import name_ranks
from ..._base.store import StoreClient, StoreLostError
from ..._base.text import excerpt, name_signal
from ..._job.start.plan import Plan, StoreAddress
from . import worker
from .isolate import Member, Outcome, Trial

#: Once one member has failed, the time for the others to say what they saw.
_AFTERMATH = 1.0
_ECHO = ("Connection closed by peer", "Connection reset by peer")
#: The fork server's socket is below the temporary folder, and its path has at most 107 bytes.
_LONGEST_TEMP = 70


@dataclass
class _Running:
    """One member's process in one trial, and what it has sent so far."""

    process: Any
    pipe: Any
    log: str
    trial: int
    member: int
    heard: dict[str, Any] = field(default_factory=dict)

    def has_ended(self) -> bool:
        try:
            while self.pipe.poll():
                self.heard.update(self.pipe.recv())
        except (EOFError, OSError):
            self.process.join(1.0)
            code = self.process.exitcode or 0
            how = f"died of {name_signal(-code)}" if code < 0 else f"exited with code {code}"
            self.heard.setdefault("error", f"the process {how}")
        return "result" in self.heard or "error" in self.heard


class TrialRunner:
    """Owns the processes of this doctor's members. It runs on the main thread.

    Every doctor of a run makes the same calls in the same order.
    """

    def __init__(
        self, plan: Plan, client: StoreClient, token: str, folder: str, patience: float
    ) -> None:
        self._plan, self._client, self._token, self._folder = plan, client, token, folder
        self._patience = patience
        self._numbers = itertools.count()
        # A fork of this process would inherit its store, and perhaps CUDA. A fresh interpreter
        # for each trial would spend seconds on importing torch.
        has_room = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP
        context: Any = multiprocessing.get_context("forkserver" if has_room else "spawn")
        self._context = context
        self._context.set_forkserver_preload([worker.__name__])
        warm_up = self._context.Process(target=os.getpid)
        warm_up.start()
        warm_up.join()

    def gather(self, value: Any, seconds: float = 0.0) -> list[Any]:
        """Every doctor's value, by rank."""
        key, patience, results = f"gather/{next(self._numbers)}", self._patience + seconds, None
        with contextlib.suppress(StoreLostError, TimeoutError):
            results = call_with_deadline(
                "gather", lambda: self._gather(key, value, patience), patience + 10
            )
        if results is None:
            raise SafedistError(f"the store at {self._plan.store_address} has stopped answering")
        if missing := [rank for rank, result in enumerate(results) if result is None]:
            raise SafedistError(f"the doctor on {name_ranks(missing)} has stopped answering")
        return [result["value"] for result in results]

    def run(
        self, trials: Sequence[Trial], members: Sequence[Member], backend: str, seconds: float
    ) -> list[Outcome]:
        number, master = next(self._numbers), self._plan.store_address
        if master.kind != "tcp":
            master = StoreAddress("file", os.path.join(self._folder, f"store-{number}"))
        running = []
        try:
            for index, trial in enumerate(trials):
                for rank, member in enumerate(trial.members):
                    if members[member].owner == self._plan.rank:
                        spec = worker.TrialSpec(
                            backend,
                            members[member].gpu,
                            rank,
                            len(trial.members),
                            master,
                            f"safedist/{self._token}/trial/{number}/{index}",
                            trial.variables[rank] if trial.variables else {},
                            trial.measures,
                            seconds,
                            os.path.join(self._folder, f"log-{number}-{member}"),
                        )
                        running.append(self._start(spec, index, member))
            self._wait_for_ends(running, number, seconds)
            heard = [
                (r.trial, r.member, {**r.heard, "warnings": _warnings(r.log)}) for r in running
            ]
            everything = [entry for entries in self.gather(heard, seconds) for entry in entries]
        finally:
            for r in running:
                r.process.kill()
                r.process.join(5.0)
        return [
            _outcome({m: heard for t, m, heard in everything if t == index}, seconds)
            for index in range(len(trials))
        ]

    def leave(self) -> None:
        """Say that this doctor is done. Rank 0 may host the store, so it waits for the others."""
        with contextlib.suppress(StoreLostError):
            self._client.add("parted")
            if self._plan.rank == 0:
                self._client.wait_for_count("parted", self._plan.world_size, 10.0, pollers=1)

    def _gather(self, key: str, value: Any, patience: float) -> Any:
        client, size = self._client, self._plan.world_size
        client.publish(f"{key}/{self._plan.rank}", {"value": value})
        client.add(key)
        if self._plan.rank == 0:
            client.wait_for_count(key, size, patience, pollers=1)
            client.publish(
                f"{key}/all", [client.get_if_published(f"{key}/{rank}") for rank in range(size)]
            )
        return client.wait_until(lambda: client.get_if_published(f"{key}/all"), patience + 5, size)

    def _start(self, spec: worker.TrialSpec, trial: int, member: int) -> _Running:
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=worker.main, args=(spec, theirs), daemon=True)
        process.start()
        theirs.close()
        return _Running(process, ours, spec.log, trial, member)

    def _wait_for_ends(self, running: list[_Running], number: int, seconds: float) -> None:
        began = monotonic()
        deadlines = {r.trial: began + seconds for r in running}
        pending = list(running)
        while pending:
            time.sleep(0.1)
            for r in list(pending):
                key, now = f"failed/{number}/{r.trial}", monotonic()
                if r.has_ended() or now > deadlines[r.trial]:
                    pending.remove(r)
                    self._client.add(key, int("error" in r.heard))
                elif now - began > 1.0 and self._client.read_counter(key):
                    deadlines[r.trial] = min(deadlines[r.trial], now + _AFTERMATH)


def _outcome(heard: dict[int, dict[str, Any]], seconds: float) -> Outcome:
    warnings = list(dict.fromkeys(text for said in heard.values() for text in said["warnings"]))[:3]
    errors = [(member, said) for member, said in sorted(heard.items()) if "error" in said]
    errors.sort(key=lambda entry: any(echo in entry[1]["error"] for echo in _ECHO))
    if errors:
        member, said = errors[0]
        text = excerpt(" ".join(said["error"].split()), 300)
        return Outcome(f"rank {member}: {text}", said.get("stage", "starting"), warnings)
    if late := [member for member, said in sorted(heard.items()) if "result" not in said]:
        error = f"{name_ranks(late)} did not finish within {format_duration(seconds)}"
        return Outcome(error, heard[late[0]].get("stage", "starting"), warnings)
    return Outcome(warnings=warnings, **heard[min(heard)]["result"])


def _warnings(log: str) -> list[str]:
    try:
        with open(log, errors="replace") as file:
            found = [line.partition("NCCL WARN")[2] for line in file if "NCCL WARN" in line]
    except OSError:
        return []
    return [excerpt(text.strip(), 300) for text in found[:3]]
