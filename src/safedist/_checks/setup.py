"""What one rank has found out about its host, and the problems that checks name."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from .._ranks import name_ranks, unpack_ranks

#: The checks, in the order of doctor's table.
CHECKS = ("shm", "interface", "address", "gpus", "files", "variables", "settings")


@dataclass
class Problem:
    check: str
    #: Whether the job cannot work. Otherwise it is only a suspect.
    certain: bool
    found: str
    why: str
    fix: str
    #: The ranks that have it, packed, and the host of the first.
    ranks: str = ""
    host: str = ""

    @property
    def headline(self) -> str:
        ranks = unpack_ranks(self.ranks)
        host = f" ({self.host})" if len(ranks) == 1 else ""
        names_them = self.check == "settings" or not ranks
        return self.found if names_them else f"on {name_ranks(ranks)}{host}, {self.found}"

    def __str__(self) -> str:
        return f"{self.headline}. {self.why} {self.fix}"


@dataclass
class Setup:
    backends: list[str] = field(default_factory=list)
    timeout: float = 0.0
    debug: str = "OFF"
    #: Whether that debug level adds collectives on this torch.
    debug_adds_collectives: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    #: The GPUs that it sees, as CUDA_VISIBLE_DEVICES names them; empty unless it uses NCCL.
    gpus: list[str] = field(default_factory=list)
    #: The index that the script has chosen, and whether it did so through device_id=.
    chosen_gpu: int | None = None
    gpu_is_fixed: bool = False
    #: Ranks of one host with the same view mean the same GPU by a name.
    gpu_view: str = ""
    #: Bytes in /dev/shm, free and in all; None where it is unknown or NCCL is kept from it.
    shm: list[int] | None = None
    #: The same for ranks that can reach each other over loopback.
    network: str = ""
    #: Set if it would give the other ranks a loopback address: a problem only across hosts.
    loopback: Problem | None = None
    problems: list[Problem] = field(default_factory=list)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Setup:
        setup = cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})
        setup.problems = [Problem(**problem) for problem in data.get("problems", ())]
        setup.loopback = Problem(**data["loopback"]) if data.get("loopback") else None
        return setup
