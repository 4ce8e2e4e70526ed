"""One run of doctor, from the roll call and each host's health to the result."""

from __future__ import annotations

import dataclasses
import json
import os
import socket
import sys
import tempfile
from datetime import timedelta
from typing import Any, Sequence

from ..._base.background import call_with_deadline
from ..._base.codec import decode
from ..._base.errors import SafedistError
from ..._base.ranks import pack_ranks
from ..._base.settings import read_settings, variable
from ..._base.text import printable
from ..._findings.startup import checkin, probe_network
from ..._findings.startup.checkin import CheckIn, Problem, Setup
from ..._findings.startup.compare import find_problems
from ..._findings.startup.probe_machine import Health, HealthCheck
from ..._job.start.backend import Backend, choose_backend
from ..._job.start.connect import Connector
from ..._job.start.join import Joiner
from ..._job.start.membership import check_in
from ..._job.start.plan import Plan, make_plan
from ..._job.start.preflight import examine
from ..._system.launchers import detect
from ..._system.launchers.placement import number
from ..._system.torch import cuda, stores
from .isolate import SERIES, Fault, Member, Outcome, Runner, Trial, isolate_fault
from .results import DoctorResult
from .runner import TrialRunner

_HEALTH_PATIENCE = 10.0
_NO_ANSWER = "A driver or a mount hangs, and would hang a job.", "Try `nvidia-smi` and `df` there."

_TIME_TO_MEET = 120
#: init warns only of what is likely to fail. doctor is asked, so it says more.
_AMPLE_SHM = 256 << 20


def run_doctor(backend_name: str | None, seconds: float | None, as_json: bool) -> int:
    """Returns the exit code."""
    try:
        return int(not _check(backend_name, seconds, as_json).is_healthy)
    except SafedistError as error:
        if as_json:
            print(json.dumps({"schema": 1, "ok": False, "error": str(error)}))
        _say(str(error))
        return 1


def _say(text: str) -> None:
    print(printable(f"safedist doctor: {text}"), file=sys.stderr, flush=True)


def _check(backend_name: str | None, seconds: float | None, as_json: bool) -> DoctorResult:
    """Each host's first rank prints the result, but only rank 0 prints JSON."""
    settings = read_settings(os.environ, _TIME_TO_MEET)
    backend = choose_backend(backend_name, None)
    placement = detect(os.environ, settings.detect_scheduler)
    # A shell that is set up for a job has WORLD_SIZE, and yet nobody else is coming.
    environ = os.environ if placement else {}
    plan = make_plan(environ, placement, None, -1, -1, False, stores.rendezvous_schemes())
    say = _say if plan.rank == 0 else lambda text: None
    connector = Connector(plan, None, timedelta(seconds=settings.timeout), None)
    me = check_in(plan, settings.host, False, None)
    if plan.world_size > 1:
        say(f"waiting for {plan.world_size} ranks at {plan.store_address}")
    connection, answer = Joiner(plan, me, connector, settings, keeps_report=False).join()

    say("checking the hosts")
    setup = _examine(plan, backend, connector.serves)
    is_first_on_host = plan.rank == answer.on_host[0]
    me = dataclasses.replace(me, setup=setup)
    health = _begin_health_check(settings.report_root, setup.gpus) if is_first_on_host else None
    local_rank = answer.on_host.index(plan.rank) if plan.local_rank is None else plan.local_rank
    with tempfile.TemporaryDirectory(prefix="safedist-doctor-") as folder:
        runner = TrialRunner(plan, connection.client, answer.token, folder, settings.timeout)
        shared = runner.gather(_members(plan, me, backend, local_rank))
        entries = [entry for entries in shared for entry in entries]
        members = [Member(**member) for _, member in entries]
        check_ins = [decode(CheckIn, fields) for fields, _ in entries]
        result = DoctorResult(backend.name, members, find_problems(check_ins, crowded=False))
        limit = seconds or (60.0 if backend.uses_gpu else 20.0)

        def run(what: str, trials: Sequence[Trial]) -> list[Outcome]:
            say(f"trying {what}")
            return runner.run(trials, members, backend.name, limit)

        if not any(p.certain and p.check in ("gpus", "settings") for p in result.problems):
            whole = Trial(list(range(len(members))), measures=True)
            (result.outcome,) = run(f"{backend.name} on all ranks", [whole])
            if result.outcome.error:
                result.fault = _find_fault(result.outcome, whole, members, backend.name, run)
        own = (me.host, _finish_health_check(health)) if is_first_on_host else None
        _add_health(result, runner.gather(own))
        if is_first_on_host and not as_json:
            print("\n" + result.render(with_table=plan.rank == 0), flush=True)
        elif plan.rank == 0:
            print(json.dumps(result.to_dict()), flush=True)
        runner.gather(None)  # the first exit with an error makes a launcher end the others
        runner.leave()
    return result


def _find_fault(
    failure: Outcome, whole: Trial, members: list[Member], backend: str, run: Runner
) -> Fault:
    """Repeat the failed trial, and then narrow it down with trials that do as much as it did.

    One that did less would pass for a workaround, and so would any if the fault comes and goes.
    """
    measures = failure.stage == SERIES

    def run_alike(what: str, trials: Sequence[Trial]) -> list[Outcome]:
        return run(what, [dataclasses.replace(trial, measures=measures) for trial in trials])

    if not run_alike("the same again", [whole])[0].error:
        return Fault(is_intermittent=True)
    return isolate_fault(members, backend, run_alike)


def _examine(plan: Plan, backend: Backend, hosts_store: bool) -> Setup:
    setup = examine(plan, backend, read_settings(os.environ).timeout, hosts_store)
    short = checkin.short_of_shared_memory(setup.shm, len(setup.gpus), _AMPLE_SHM)
    if short:
        setup.problems.append(short)
    if plan.store_address.kind == "memory":
        setup.problems += _examine_master()
    return setup


def _examine_master() -> list[Problem]:
    """What the variables of this shell would do to a job."""
    host, port = variable(os.environ, "MASTER_ADDR").strip("[]"), number(os.environ, "MASTER_PORT")
    if host and (problem := probe_network.impossible_master(host, "MASTER_ADDR")):
        return [problem]
    if host and not probe_network.resolve(host, 5.0):
        return [probe_network.unresolved_master(host, "MASTER_ADDR")]
    try:
        socket.create_server(("", port or 0)).close()
    except (OSError, OverflowError) as error:
        found = f"MASTER_PORT={port} cannot be opened here ({getattr(error, 'strerror', error)})"
        return [Problem("address", False, found, "Rank 0 listens on it.", "Choose another port.")]
    return []


def _members(
    plan: Plan, me: CheckIn, backend: Backend, local_rank: int
) -> list[tuple[CheckIn, Member]]:
    """This doctor's members: its own rank under a launcher, and else one for each GPU."""
    found = probe_network.list_interfaces() or {}
    store = plan.store_address
    master = probe_network.resolve(store.address, 5.0) if store.kind == "tcp" else None
    route = probe_network.route_to(master[0], found) if master else ""
    outward = probe_network.outward_interfaces(found)
    route = route if route in outward else ""
    gpus = cuda.gpu_count() if backend.uses_gpu else 0
    places = [(plan.rank, local_rank)]
    if plan.world_size == 1:
        places = [(rank, rank) for rank in range(gpus or 2)]
    return [
        (
            dataclasses.replace(me, rank=rank, local_rank=local),
            Member(me.host, local % gpus if gpus else None, plan.rank, outward, route),
        )
        for rank, local in places
    ]


def _begin_health_check(report_root: str, gpus: list[str]) -> HealthCheck | None:
    """Returns None if beginning the check hangs."""
    try:
        return call_with_deadline(
            "health", lambda: HealthCheck(report_root, gpus), _HEALTH_PATIENCE
        )
    except TimeoutError:
        return None


def _finish_health_check(check: HealthCheck | None) -> Health:
    if check is None:
        return _hangs("gpus", "the GPU driver or InfiniBand does not answer")
    try:
        return call_with_deadline("health", check.finish, _HEALTH_PATIENCE)
    except TimeoutError:
        return _hangs("disk", "a disk or the GPU driver does not answer")


def _hangs(check: str, found: str) -> Health:
    return Health(problems=[Problem(check, False, found, *_NO_ANSWER)])


def _add_health(result: DoctorResult, shared: Sequence[Any]) -> None:
    """`shared` has a host's name and health from its first rank, and None from the others."""
    hosts = result.hosts()
    for host, fields in filter(None, shared):
        health, ranks = decode(Health, fields), pack_ranks(hosts[host]["ranks"])
        result.readings[host] = health.readings
        result.problems += [
            dataclasses.replace(p, ranks=ranks, host=host, is_of_host=True) for p in health.problems
        ]
