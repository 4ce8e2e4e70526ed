"""What doctor has found, as text and as JSON. Pure."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterator

from ..._base.ranks import name_ranks, pack_ranks, unpack_ranks
from ..._base.text import plural, printable, table
from ..._findings.report import paragraph
from ..._findings.startup.checkin import CHECKS, Problem
from .isolate import Fault, Member, Outcome, numbers_by_host

_MOST_ROWS, _MOST_READINGS = 16, 4
_ABOUT_WORKAROUNDS = {
    "NCCL_P2P": (
        "Peer-to-peer between the GPUs is broken, usually by the IOMMU or by PCIe ACS (`SrcValid+` "
        "in `lspci -vvv`). Turning those off fixes it at no cost in speed."
    ),
    "NCCL_SHM": "Shared memory does not work: look at the size of /dev/shm.",
    "NCCL_IB_": "InfiniBand or RoCE does not work here, and sockets are slower: tell the admins.",
}


@dataclass
class DoctorResult:
    """What one run of doctor has found. Every rank of the run has the same."""

    backend: str
    members: list[Member]
    problems: list[Problem]
    #: None if the backend cannot be started at all.
    outcome: Outcome | None = None
    fault: Fault | None = None
    #: By host, what was read of its memory, disks, GPUs and ports.
    readings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_healthy(self) -> bool:
        works = self.outcome is not None and not self.outcome.error
        return works and not any(problem.certain for problem in self.problems)

    def hosts(self) -> dict[str, dict[str, Any]]:
        return {
            host: {
                "ranks": numbers,
                "checks": {c: self._mark(c, numbers) for c in CHECKS},
                "readings": self.readings.get(host, []),
            }
            for host, numbers in numbers_by_host(self.members).items()
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "ok": self.is_healthy,
            "backend": self.backend,
            "hosts": self.hosts(),
            "problems": [
                {**vars(p), "ranks": sorted(unpack_ranks(p.ranks))} for p in self.problems
            ],
            "collectives": self.outcome and vars(self.outcome),
            "fault": self.fault and vars(self.fault),
        }

    def render(self, with_table: bool) -> str:
        lines = [*self._table(), ""] if with_table else []
        for problem in self.problems:
            lines += paragraph("Fail" if problem.certain else "Warn", str(problem))
        if self.problems:
            lines.append("")
        lines += self._collectives()
        return printable("\n".join(lines))

    def _mark(self, check: str, ranks: list[int]) -> str:
        found = [
            problem.certain
            for problem in self.problems
            if problem.check == check and not unpack_ranks(problem.ranks).isdisjoint(ranks)
        ]
        return "fail" if any(found) else "warn" if found else "ok"

    def _table(self) -> list[str]:
        hosts = list(self.hosts().items())
        hosts.sort(key=lambda entry: set(entry[1]["checks"].values()) == {"ok"})
        rows = [[h, pack_ranks(e["ranks"]), *e["checks"].values()] for h, e in hosts[:_MOST_ROWS]]
        lines = table([["host", "ranks", *CHECKS], *rows])
        if len(hosts) > _MOST_ROWS:
            lines.append(f"... and {len(hosts) - _MOST_ROWS} more hosts")
        for host, entry in hosts[:_MOST_READINGS]:
            lines += ["", f"{host}:", *(f"  {reading}" for reading in entry["readings"])]
        return lines

    def _collectives(self) -> Iterator[str]:
        outcome, fault = self.outcome, self.fault
        where = f"{self.backend} on {plural(len(self.members), 'rank')}"
        if outcome is None:
            yield f"{where} was not tried."
        elif not outcome.error:
            yield f"{where} works: all_reduce, broadcast and all_gather gave the right results."
            if outcome.latency and outcome.bandwidth:
                yield (
                    f"  all_reduce: latency {outcome.latency * 1e6:,.0f} us, "
                    f"bus bandwidth {outcome.bandwidth / 1e9:.2f} GB/s"
                )
        else:
            yield f"{where} fails in {outcome.stage}: {outcome.error}"
            for warning in outcome.warnings:
                yield from paragraph("NCCL", warning)
        if fault is not None:
            if fault.failing:
                yield from paragraph("Where", self._place(fault))
            yield from paragraph("Cure" if fault.cure else "Next", self._advice(fault))

    def _place(self, fault: Fault) -> str:
        named = "; ".join(map(self._name, fault.failing[:6]))
        if len(fault.failing) > 6:
            named += "; ..."
        pairs = [numbers for numbers in fault.failing if len(numbers) == 2]
        if fault.tried > 1 and pairs:
            named += f" ({len(pairs)} of {fault.tried} pairs fail)"
        shared = set.intersection(*map(set, pairs)) if 1 < len(pairs) < fault.tried else ()
        return named + "".join(f". All of them include {self._name([n], '')}" for n in shared) + "."

    def _name(self, numbers: list[int], before: str = "on ") -> str:
        members = [self.members[number] for number in numbers]
        if members[0].host != members[-1].host:
            return f"between {members[0].host} and {members[-1].host}"
        gpus = " and ".join(str(member.gpu) for member in members if member.gpu is not None)
        noun = "GPUs" if len(members) > 1 else "GPU"
        which = f"{noun} {gpus}" if gpus else name_ranks(numbers)
        return f"{before}{members[0].host}, {which}"

    def _advice(self, fault: Fault) -> str:
        if fault.is_intermittent:
            return "It worked the second time, so the fault comes and goes, or --timeout is short."
        if fault.cure:
            reach = "makes it work" if fault.cures_all else "helps there, but not on all ranks"
            return f"{fault.cure} {reach}. {_ABOUT_WORKAROUNDS.get(fault.cure[:8], '')}"
        tried = (
            f"None of these helped: {', '.join(fault.cures_tried)}. " if fault.cures_tried else ""
        )
        hosts = [{self.members[number].host for number in numbers} for numbers in fault.failing]
        failure = self.outcome or Outcome()
        never_connected = (
            failure.stage in ("connecting", "all_reduce") and "wrong" not in failure.error
        )
        if never_connected and hosts and all(len(names) > 1 for names in hosts):
            return (
                f"{tried}The hosts reach the master's port but not each other's other ports, which "
                "points to a firewall. The backend listens on random ports: allow all TCP between "
                "the job's hosts."
            )
        return f"{tried}Look at the error above, and on a GPU at `nvidia-smi` and `dmesg`."
