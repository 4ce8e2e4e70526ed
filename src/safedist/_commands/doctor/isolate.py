"""What a trial is, and the search for the ranks between which one fails, and for a cure.

Each trial runs in child processes, with a time limit. If the whole job fails twice, the search
tries each node alone, and then pairs: of ranks within a failed node, or else of nodes. On a failing
pair it tries NCCL's switches and then other interfaces, and it tries what helps on all ranks.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Dict, Iterator, List, Sequence

#: The stage in which latency and bandwidth are measured.
SERIES = "a series of all_reduce"

_MOST_ROUNDS = 7
_MOST_INTERFACES = 4


@dataclass
class Member:
    """A rank of the trials."""

    host: str
    gpu: int | None
    #: The rank of the doctor that starts its processes.
    owner: int
    #: Its host's interfaces, without loopback, and the one that leads to the master.
    interfaces: list[str] = field(default_factory=list)
    route: str = ""


@dataclass
class Trial:
    """One run of the collectives on some members, named by their numbers."""

    members: list[int]
    #: Variables for each member, in the same order.
    variables: list[dict[str, str]] = field(default_factory=list)
    measures: bool = False


@dataclass
class Outcome:
    """What came of a trial. The field names are those of `--json`."""

    #: Empty if every member got the right results in time.
    error: str = ""
    #: Where it failed: "connecting", or the collective.
    stage: str = ""
    #: What NCCL warned of.
    warnings: list[str] = field(default_factory=list)
    latency: float | None = None
    #: Bytes per second through each rank's link, as nccl-tests counts its bus bandwidth.
    bandwidth: float | None = None


#: Runs trials that have no member in common, all at once. The text says what they are for.
Runner = Callable[[str, Sequence[Trial]], List[Outcome]]
#: Gives the variables to set for a member.
_Workaround = Callable[[Member], Dict[str, str]]


@dataclass
class Fault:
    """Where the collectives fail, and what helps. The field names are those of `--json`."""

    #: Pairs of members, or single ones, that fail, and how many were tried.
    failing: list[list[int]] = field(default_factory=list)
    tried: int = 0
    cures_tried: list[str] = field(default_factory=list)
    #: The workaround that helped, as NAME=value.
    cure: str = ""
    #: False if the workaround helped a failing pair, but not the whole job.
    cures_all: bool = False
    #: The same trial worked the second time.
    is_intermittent: bool = False


def numbers_by_host(members: Sequence[Member]) -> dict[str, list[int]]:
    hosts: dict[str, list[int]] = {}
    for number, member in enumerate(members):
        hosts.setdefault(member.host, []).append(number)
    return hosts


def isolate_fault(members: Sequence[Member], backend: str, run: Runner) -> Fault:
    fault, hosts = Fault(), numbers_by_host(members)
    broken = list(hosts.values())
    if len(hosts) > 1:
        outcomes = run("each host alone", [Trial(numbers) for numbers in broken])
        broken = [numbers for numbers, outcome in zip(broken, outcomes) if outcome.error]
    if broken:
        _try_pairs(fault, broken, "pairs within a host", run, len(members))
        fault.failing = [*fault.failing, *(numbers for numbers in broken if len(numbers) == 1)]
        fault.failing = fault.failing or [numbers for numbers in broken if len(hosts) > 1]
    else:
        firsts = [numbers[0] for numbers in hosts.values()]
        _try_pairs(fault, [firsts], "pairs of hosts", run, len(members))
    _find_workaround(fault, members, backend, run)
    return fault


def _find_workaround(fault: Fault, members: Sequence[Member], backend: str, run: Runner) -> None:
    """Try each workaround on one failing pair first, and only then on the whole job."""
    everyone = list(range(len(members)))
    failing = fault.failing[0] if fault.failing else everyone

    def helps(name: str, workaround: _Workaround, numbers: list[int]) -> bool:
        trial = Trial(numbers, [workaround(members[number]) for number in numbers])
        return not run(f"{len(numbers)} ranks with {name}", [trial])[0].error

    for name, workaround in _workarounds(members, failing, backend):
        fault.cures_tried.append(name)
        if helps(name, workaround, failing):
            helps_all = failing == everyone or helps(name, workaround, everyone)
            if helps_all or not fault.cure:
                fault.cure, fault.cures_all = name, helps_all
            if helps_all:
                return


def rounds_of_pairs(numbers: Sequence[int]) -> Iterator[list[list[int]]]:
    """Every pair once, in rounds in which nobody appears twice."""
    circle: list[int | None] = list(numbers)
    if len(circle) % 2:
        circle.append(None)
    for _ in range(len(circle) - 1):
        facing = zip(circle[: len(circle) // 2], reversed(circle))
        yield [sorted((a, b)) for a, b in facing if a is not None and b is not None]
        circle.insert(1, circle.pop())


def _try_pairs(fault: Fault, sets: list[list[int]], what: str, run: Runner, size: int) -> None:
    schedules = [list(rounds_of_pairs(numbers))[:_MOST_ROUNDS] for numbers in sets]
    rounds = max(map(len, schedules))
    for number in range(rounds):
        pairs = [pair for plan in schedules if number < len(plan) for pair in plan[number]]
        fault.tried += len(pairs)
        if size == 2:
            fault.failing += pairs  # that is the trial which has failed already
        elif pairs:
            outcomes = run(f"{what}, round {number + 1} of {rounds}", [Trial(p) for p in pairs])
            fault.failing += [pair for pair, outcome in zip(pairs, outcomes) if outcome.error]
    fault.failing.sort()


def _workarounds(
    members: Sequence[Member], failing: Sequence[int], backend: str
) -> Iterator[tuple[str, _Workaround]]:
    def alike(name: str, value: str) -> tuple[str, _Workaround]:
        return f"{name}={value}", lambda member: {name: value}

    spans_hosts = len({members[number].host for number in failing}) > 1
    if backend == "nccl":
        for switch in ("IB", "P2P", "SHM") if spans_hosts else ("P2P", "SHM", "IB"):
            yield alike(f"NCCL_{switch}_DISABLE", "1")
    variable = f"{backend.upper()}_SOCKET_IFNAME"
    shared = [i for i in members[0].interfaces if all(i in m.interfaces for m in members)]
    shared.sort(key=lambda name: name != members[-1].route)
    is_one_host = len({member.host for member in members}) == 1
    if is_one_host:
        yield alike(variable, "lo")
    for name in shared[:_MOST_INTERFACES]:
        yield alike(variable, name)
    routes = {member.host: member.route for member in members}
    if all(routes.values()) and len(set(routes.values())) > 1:
        each = ", ".join(f"{route} on {host}" for host, route in list(routes.items())[:8])
        yield f"{variable}={each}", lambda member: {variable: member.route}
