"""Real jobs made at random, healthy and with one fault.

    python benchmarks/soak.py [--nccl] [COUNT [FIRST]]

Eight jobs run at once, on purpose more than a small machine can take, so ranks are also starved.
"""

import atexit
import contextlib
import ctypes
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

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
FAULTS_ON_NCCL = {
    **FAULTS,
    "own GPU": "rank-stuck",
    "abort": "rank-died",
    "destroy": "rank-exited",
}
AT_TIMEOUT = ("sleep", "spin", "own GPU")
CALLS = ("step", "all_reduce", "async", "broadcast", "object", "barrier", "pair", "send", "ring")
CALLS += ("thread", "caught")
PAUSES = ("sleep", "sleep", "GIL")
ENDINGS = ("end", "destroy", "slow exit", "saver thread")
SHORT_TIMEOUT = 15


def plan(seed, with_fault, on_nccl):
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
                random.choice((*PAUSES, "GPU", "GPU") if on_nccl else PAUSES),
            )
            for _ in range(random.randint(5, 25))
        ],
        "fault": random.choice(sorted(FAULTS_ON_NCCL if on_nccl else FAULTS))
        if with_fault
        else None,
        "culprit": random.randrange(ranks),
        "last_call": random.choice(["barrier", "all_reduce"]),
        "ending": random.choice(ENDINGS),
    }


def rank_main(job):
    import torch
    import torch.distributed as dist

    import safedist

    rank, ranks, fault = int(os.environ["RANK"]), job["ranks"], job["fault"]
    device = safedist.init(timeout=600).device
    limit = timedelta(seconds=SHORT_TIMEOUT if fault in AT_TIMEOUT else 600)
    last, other, pair = dist.new_group(timeout=limit), dist.new_group(), dist.new_group([0, 1])
    layer = torch.nn.BatchNorm1d(2) if job["buffers"] else torch.nn.Linear(2, 2)
    model = safedist.wrap_ddp(layer.to(device))
    tensor, works = torch.zeros(64, device=device), []

    def step():
        model(torch.randn(4, 2, device=device)).sum().backward()

    def keep_gpu_busy(seconds):
        import fakegpu

        fakegpu.busy(seconds)

    def work_on_own_gpu():
        while True:
            keep_gpu_busy(1)
            torch.cuda.synchronize()

    def pass_around():
        send = dist.P2POp(dist.isend, tensor, (rank + 1) % ranks)
        receive = dist.P2POp(dist.irecv, tensor.clone(), (rank - 1) % ranks)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()

    def reduce_on_a_thread():
        thread = threading.Thread(target=dist.all_reduce, args=(tensor,))
        thread.start()
        thread.join()

    def catch_an_error():
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            dist.broadcast(tensor, ranks + 1)

    def save_and_meet():
        time.sleep(2 * rank)
        dist.all_reduce(tensor)
        tensor.sum().item()

    dist.all_reduce(tensor)  # NCCL's first batch of sends needs every member
    for call, first, second, seconds, pause in job["calls"]:
        if rank == first and seconds:
            {"sleep": time.sleep, "GIL": ctypes.PyDLL(None).sleep, "GPU": keep_gpu_busy}[pause](
                seconds
            )
        {
            "step": step,
            "all_reduce": lambda: dist.all_reduce(tensor),
            "async": lambda: works.append(
                dist.all_reduce(torch.ones(3, device=device), group=other, async_op=True)
            ),
            "broadcast": lambda first=first: dist.broadcast(tensor, first),
            "object": lambda: dist.all_gather_object([None] * ranks, "x" * 10**rank),
            "barrier": dist.barrier,
            "pair": lambda: rank < 2 and dist.all_reduce(tensor, group=pair),
            "send": lambda first=first, second=second: (
                rank in (first, second)
                and (dist.send(tensor, second) if rank == first else dist.recv(tensor, first))
            ),
            "ring": pass_around,
            "thread": reduce_on_a_thread,
            "caught": catch_an_error,
        }[call]()
    for work in works:
        work.wait()
    dist.barrier()
    dist.barrier(last)
    if fault and rank == job["culprit"]:
        {
            "sleep": lambda: time.sleep(600),
            "spin": lambda: sum(iter(int, 1)),
            "own GPU": work_on_own_gpu,
            "raise": lambda: 1 / 0,
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "abort": os.abort,
            "leave": sys.exit,
            "destroy": lambda: sys.exit(dist.destroy_process_group()),
            "other call": lambda: dist.all_gather([tensor.clone() for _ in range(ranks)], tensor),
            "extra batch": step,
            "other group": lambda: dist.barrier(other),
        }[fault]()
    group = last if fault in AT_TIMEOUT else None
    # Elsewhere NCCL proves a deadlock only at the timeout, and gloo can abort on a wrong size.
    if job["last_call"] == "barrier" or fault in ("other group", "other call", "extra batch"):
        dist.barrier(group)
    else:
        dist.all_reduce(tensor, group=group)
        tensor.sum().item()
    {
        "end": lambda: None,
        "destroy": dist.destroy_process_group,
        "slow exit": lambda: atexit.register(time.sleep, 4 * (rank == 1)),
        "saver thread": threading.Thread(target=save_and_meet).start,
    }[job["ending"]]()


def run(job, make_job):
    with make_job() as started:
        started.script = Path(__file__).resolve()
        variables = {"PLAN": json.dumps(job), "SAFEDIST_LOG": "json"}
        for rank in range(job["ranks"]):
            # A rank that is frozen or killed needs a neighbour to speak for it.
            node = rank // 2 % job["hosts"] if job["ranks"] == 4 else 0
            started.start_rank(rank, job["ranks"], node, variables)
        with contextlib.suppress(AssertionError):
            started.wait()
        return started.codes, started.log


def outcome(seed, with_fault, on_nccl, make_job):
    job = plan(seed, with_fault, on_nccl)
    codes, log = run(job, make_job)
    entries = [json.loads(line) for line in log.splitlines() if line.startswith('{"logger"')]
    verdicts = {(e["kind"], *e["culprits"]) for e in entries if e["event"] == "report"}
    noise = {e["event"] for e in entries} - {"started", "report", "long-wait", "wait-ended"}
    if with_fault:
        right = verdicts == {(FAULTS_ON_NCCL[job["fault"]], job["culprit"])} and any(codes)
        right &= None not in codes
    else:
        right = not verdicts and set(codes) == {0} and not noise - {"roll-call"}
    if not right:
        print(f"seed {seed}, fault {job['fault']} on rank {job['culprit']}: codes {codes}")
        messages = "\n".join(e["message"] for e in entries if e["event"] != "started")
        print(f"verdicts {verdicts}\n{(messages or log)[-2000:]}", flush=True)
    return job["fault"] or "healthy", right


def main():
    from seeded_jobs import job_maker, parse_seeds

    seeds, on_nccl = parse_seeds(default_count=100)
    jobs = [(seed, with_fault) for seed in seeds for with_fault in (False, True)]
    with job_maker(on_nccl) as make_job, ThreadPoolExecutor(8) as pool:
        outcomes = Counter(pool.map(lambda job: outcome(*job, on_nccl, make_job), jobs))
    for name in sorted({name for name, _ in outcomes}):
        print(f"{name}: {outcomes[name, True]} right, {outcomes[name, False]} wrong")
    return any(not right for _, right in outcomes)


if __name__ == "__main__":
    if "RANK" in os.environ:
        rank_main(json.loads(os.environ["PLAN"]))
    else:
        sys.exit(main())
