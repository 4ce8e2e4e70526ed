"""The problems of a whole job, from each rank's setup, and the report that refuses it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import islice
from typing import Callable, Hashable, Iterator, Sequence, Tuple

from ..._base.durations import format_duration
from ..._base.ranks import minority, name_ranks, pack_ranks, unpack_ranks
from ..._base.text import plural
from .. import causes, kinds
from ..machine.cause import blaming
from ..report import Report
from .checkin import CheckIn, Problem, Setup, pick_gpu, short_of_shared_memory

_MOST_PROBLEMS, _MOST_VARIANTS = 12, 4
_Ranks = Sequence[Tuple[CheckIn, Setup]]


def find_problems(check_ins: Sequence[CheckIn], crowded: bool) -> list[Problem]:
    """The job's problems, the certain ones first. Ranks with the same problem share one entry.

    `crowded` is as for `pick_gpu`.
    """
    ranks = [(c, c.setup) for c in sorted(check_ins, key=lambda c: c.rank) if c.setup is not None]
    hosts: dict[str, list[tuple[CheckIn, Setup]]] = defaultdict(list)
    for check_in, setup in ranks:
        hosts[check_in.host].append((check_in, setup))
    found = [(c, problem) for c, setup in ranks for problem in setup.problems]
    found += _loopback(ranks)
    for neighbours in hosts.values():
        found += _on_host(neighbours, crowded)
    alike: dict[Hashable, list[tuple[CheckIn, Problem]]] = defaultdict(list)
    for check_in, problem in found:
        # How much of /dev/shm is free differs from host to host.
        alike[problem.check == "shm" or problem.found, problem.certain].append((check_in, problem))
    problems = [
        replace(same[0][1], ranks=pack_ranks(c.rank for c, _ in same), host=same[0][0].host)
        for same in alike.values()
    ]
    problems += _differences(ranks)
    return sorted(problems, key=lambda problem: not problem.certain)[:_MOST_PROBLEMS]


def refusal(problems: Sequence[Problem], line: str) -> Report | None:
    """The report on a job that cannot work. `line` is where it called init."""
    certain = [problem for problem in problems if problem.certain]
    if not certain:
        return None
    report = Report(
        kinds.BAD_CONFIG,
        sorted({rank for problem in certain for rank in unpack_ranks(problem.ranks)}),
        certain[0].headline,
        f"{certain[0].why} {certain[0].fix}",
        [line] if line else [],
        warnings=[str(problem) for problem in problems if problem is not certain[0]],
    )
    # A host shows no GPU when its driver is broken, too.
    cause = causes.UNKNOWN if certain[0].check == "gpus" else causes.CODE
    return blaming(report, cause, [problem.host for problem in certain if problem.host])


def _loopback(ranks: _Ranks) -> list[tuple[CheckIn, Problem]]:
    """The ranks that would advertise a loopback address, in a job of several networks."""
    if len({setup.network for _, setup in ranks if setup.network}) < 2:
        return []
    found = [(c, setup.network, setup.loopback) for c, setup in ranks if setup.loopback]
    # Of two ranks only one listens, so a single such host can get away with it.
    certain = len({network for _, network, problem in found if problem.certain}) > 1
    return [(c, replace(problem, certain=certain)) for c, _, problem in found]


def _on_host(ranks: _Ranks, crowded: bool) -> Iterator[tuple[CheckIn, Problem]]:
    """The problems of the ranks of one host: a GPU that several use, and too little /dev/shm."""
    users: dict[tuple[str, str], list[tuple[CheckIn, Setup]]] = defaultdict(list)
    for position, (check_in, setup) in enumerate(ranks):
        if setup.gpus:
            local_rank = position if check_in.local_rank is None else check_in.local_rank
            moves = crowded and not setup.gpu_is_fixed
            index = pick_gpu(local_rank, len(setup.gpus), setup.chosen_gpu, moves)
            users[setup.gpu_view, setup.gpus[index % len(setup.gpus)]].append((check_in, setup))
    for (_, gpu), sharing in users.items():
        if len(sharing) > 1 and not all(setup.may_share_gpu for _, setup in sharing):
            problem = _shared_gpu(gpu, len(ranks), sharing[0][1])
            yield from ((check_in, problem) for check_in, _ in sharing)
    short = short_of_shared_memory(ranks[0][1].shm, sum(map(len, users.values())))
    if short is not None:
        yield from ((check_in, short) for check_in, _ in ranks)


def _shared_gpu(gpu: str, local_ranks: int, setup: Setup) -> Problem:
    why = "NCCL refuses two ranks on one GPU, with 'Duplicate GPU detected' or 'the same GPU'."
    if local_ranks > len(setup.gpus):
        count = len(setup.gpus)
        found = f"{local_ranks} ranks share a host where they see {plural(count, 'GPU')}"
        fix = f"Start one rank for each GPU (--nproc_per_node={count}), or make more GPUs visible."
        return Problem("gpus", False, found, why, fix)
    fix = "Call torch.cuda.set_device(local_rank) on each rank, or leave the choice to safedist."
    return Problem("gpus", False, f"GPU {gpu} is used by more than one rank", why, fix)


def _differences(ranks: _Ranks) -> Iterator[Problem]:
    setups = [setup for _, setup in ranks]
    share_a_backend = not setups or bool(set.intersection(*(set(s.backends) for s in setups)))
    yield from _differ(
        ranks,
        "the backend",
        lambda setup: "+".join(setup.backends),
        "Ranks on different backends cannot connect.",
        "Pass the same backend on every rank. Without one, a host that sees no GPU picks gloo.",
        certain=not share_a_backend,
    )
    yield from _differ(
        ranks,
        "TORCH_DISTRIBUTED_DEBUG",
        lambda setup: setup.debug,
        "At DETAIL, torch adds collectives that ranks at another level never join.",
        "Set it to the same value on every node.",
        certain=len({setup.debug_adds_collectives for setup in setups}) > 1,
    )
    for name in ("torch", "nccl", "safedist"):
        yield from _differ(
            ranks,
            f"the version of {name}",
            lambda setup, name=name: setup.versions.get(name, ""),  # type: ignore[misc]
            "Different releases may be unable to talk to each other.",
            "Use one environment on every node.",
            certain=name == "safedist",  # its releases use different keys of the store
        )
    yield from _differ(
        ranks,
        "the timeout",
        lambda setup: format_duration(setup.timeout) if setup.timeout else "",
        "The shortest one can end the job.",
        "Give every node the same timeout= and SAFEDIST_TIMEOUT.",
    )


def _differ(
    ranks: _Ranks,
    what: str,
    value_of: Callable[[Setup], str],
    why: str,
    fix: str,
    certain: bool = False,
) -> Iterator[Problem]:
    """A problem, if `value_of` differs between ranks. An empty value is unknown, and is skipped."""
    variants: dict[str, list[int]] = defaultdict(list)
    for check_in, setup in ranks:
        if value := value_of(setup):
            variants[value].append(check_in.rank)
    if len(variants) > 1:
        shown = (f"{value} on {name_ranks(having)}" for value, having in variants.items())
        found = f"{what} differs: {', '.join(islice(shown, _MOST_VARIANTS))}"
        yield Problem("settings", certain, found, why, fix, pack_ranks(minority(variants.values())))
