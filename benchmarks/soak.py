"""Real jobs made at random, healthy and with one fault: python benchmarks/soak.py [COUNT [FIRST]]

Eight jobs run at once, on purpose more than a small machine can take, so ranks are also starved.
"""

import contextlib
import ctypes
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.job import Job
from harness.processes import Zygote, reserved_port

FAULTS = {
    "sleep": "rank-stuck",
    "spin": "rank-frozen",
    "raise": "rank-crashed",
    "kill": "rank-died",
    "leave": "rank-exited",
    "other call": "collective-mismatch",
    "extra batch": "collective-mismatch",
    "other group": "deadlock",
}
CALLS = ("step", "all_reduce", "async", "broadcast", "object", "barrier", "pair", "send")
SHORT_TIMEOUT = 15


def plan(seed, with_fault):
    random = Random(f"{seed} {with_fault}")
    ranks = random.randint(3 if with_fault else 2, 4)
    return {
        "ranks": ranks,
        "hosts": random.randint(1, 2),
        "buffers": random.random() < 0.5,
        # The call, two ranks that have a part in it, and a pause that the first makes before it.
        "calls": [
            (
                random.choice(CALLS),
                *random.sample(range(ranks), 2),
                random.choice([0] * 12 + [1, 3]),
                random.random() < 0.3,
            )
            for _ in range(random.randint(5, 25))
        ],
        "fault": random.choice(sorted(FAULTS)) if with_fault else None,
        "culprit": random.randrange(ranks),
        "destroys": random.random() < 0.5,
    }


def rank_main(job):
    import torch
    import torch.distributed as dist

    import safedist

    rank, fault = int(os.environ["RANK"]), job["fault"]
    safedist.init(timeout=600)
    limit = timedelta(seconds=SHORT_TIMEOUT if fault in ("sleep", "spin") else 600)
    last, other, pair = dist.new_group(timeout=limit), dist.new_group(), dist.new_group([0, 1])
    model = safedist.wrap_ddp(torch.nn.BatchNorm1d(2) if job["buffers"] else torch.nn.Linear(2, 2))
    tensor, works = torch.zeros(64), []

    def step():
        model(torch.randn(4, 2)).sum().backward()

    for call, first, second, pause, holds_gil in job["calls"]:
        if rank == first:
            (ctypes.PyDLL(None).sleep if holds_gil else time.sleep)(pause)
        {
            "step": step,
            "all_reduce": lambda: dist.all_reduce(tensor),
            "async": lambda: works.append(
                dist.all_reduce(torch.ones(3), group=other, async_op=True)
            ),
            "broadcast": lambda first=first: dist.broadcast(tensor, first),
            "object": lambda: dist.all_gather_object([None] * job["ranks"], "x" * 10**rank),
            "barrier": dist.barrier,
            "pair": lambda: rank < 2 and dist.all_reduce(tensor, group=pair),
            "send": lambda first=first, second=second: (
                rank in (first, second)
                and (dist.send(tensor, second) if rank == first else dist.recv(tensor, first))
            ),
        }[call]()
    for work in works:
        work.wait()
    dist.barrier()
    if fault and rank == job["culprit"]:
        {
            "sleep": lambda: time.sleep(600),
            "spin": lambda: sum(iter(int, 1)),
            "raise": lambda: 1 / 0,
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "leave": sys.exit,
            "other call": lambda: dist.all_reduce(tensor),
            "extra batch": step,
            "other group": lambda: dist.barrier(other),
        }[fault]()
    dist.barrier(last if fault in ("sleep", "spin") else None)
    if job["destroys"]:
        dist.destroy_process_group()


def run(job, zygote):
    with tempfile.TemporaryDirectory(prefix="soak-") as folder, reserved_port() as port:
        started = Job(Path(folder), port, zygote)
        started.script = Path(__file__).resolve()
        variables = {"PLAN": json.dumps(job), "SAFEDIST_LOG": "json"}
        try:
            for rank in range(job["ranks"]):
                # A rank that is frozen or killed needs a neighbour to speak for it.
                node = rank // 2 % job["hosts"] if job["ranks"] == 4 else 0
                started.start_rank(rank, job["ranks"], node, variables)
            with contextlib.suppress(AssertionError):
                started.wait()
            return started.codes, started.log
        finally:
            started.end()


def outcome(seed, with_fault, zygote):
    job = plan(seed, with_fault)
    codes, log = run(job, zygote)
    entries = [json.loads(line) for line in log.splitlines() if line.startswith('{"logger"')]
    verdicts = {(e["kind"], *e["culprits"]) for e in entries if e["event"] == "report"}
    noise = {e["event"] for e in entries} - {"started", "report", "long-wait", "wait-ended"}
    if with_fault:
        right = verdicts == {(FAULTS[job["fault"]], job["culprit"])} and any(codes)
        right &= None not in codes
    else:
        right = not verdicts and set(codes) == {0} and not noise - {"roll-call"}
    if not right:
        print(
            f"seed {seed}, fault {job['fault']}: codes {codes}, verdicts {verdicts}\n{log[-3000:]}"
        )
    return job["fault"] or "healthy", right


def main(count=100, first=0):
    jobs = [(seed, fault) for seed in range(first, first + count) for fault in (False, True)]
    with contextlib.closing(Zygote()) as zygote, ThreadPoolExecutor(8) as pool:
        outcomes = Counter(pool.map(lambda job: outcome(*job, zygote), jobs))
    for name in sorted({name for name, _ in outcomes}):
        print(f"{name}: {outcomes[name, True]} right, {outcomes[name, False]} wrong")
    return any(not right for _, right in outcomes)


if __name__ == "__main__":
    if "RANK" in os.environ:
        rank_main(json.loads(os.environ["PLAN"]))
    else:
        sys.exit(main(*map(int, sys.argv[1:])))
