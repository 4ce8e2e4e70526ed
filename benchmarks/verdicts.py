"""How soon a hang is named and ended: python benchmarks/verdicts.py [--nccl] [--provable]"""

import argparse
import ctypes
import json
import os
import statistics
import sys
import time
from datetime import datetime, timedelta

from common import nccl_variables, run_ranks, show

TIMEOUT, RUNS = 10, 3
PROVABLE = ("mismatch", "uneven batches", "deadlock", "deadlock in backward", "exit", "crash")
AT_TIMEOUT = ("stuck", "stuck in DDP", "frozen", "frozen alone on its host")
#: On NCCL the host does not block in backward.
GLOO_ONLY = ("deadlock in backward",)


def rank_main(fault):
    import torch
    import torch.distributed as dist

    import safedist

    rank = int(os.environ["RANK"])
    if "alone" in fault:
        os.environ["SAFEDIST_HOST"] = f"host-{rank}"
    device = safedist.init(timeout=600 if fault in PROVABLE else TIMEOUT + 10).device
    limit = {} if fault in PROVABLE else {"timeout": timedelta(seconds=TIMEOUT)}
    main, side = dist.new_group(**limit), dist.new_group(**limit)
    model = safedist.wrap_ddp(torch.nn.Linear(2, 2).to(device), process_group=main)
    x = torch.ones(2, device=device)
    for _ in range(3):
        model(x).sum().backward()
    time.sleep(3)  # let safedist come to rest
    dist.barrier()
    print(time.time(), flush=True)
    if rank == 2:
        if fault in ("mismatch", "deadlock", "deadlock in backward"):
            dist.barrier(main if fault == "mismatch" else side)
        elif fault == "uneven batches":
            loss = model(x).sum()
            loss.backward()
            # On NCCL only a read blocks the host, and a script that runs on is not ended.
            loss.item()
        elif fault in ("exit", "crash"):
            sys.exit(0 if fault == "exit" else 1 / 0)
        elif "frozen" in fault:
            ctypes.PyDLL(None).sleep(TIMEOUT + 6)
            os._exit(1)
        time.sleep(600)
    if "DDP" in fault or "backward" in fault:
        model(x).sum().backward()
    if fault in ("uneven batches", "deadlock"):
        dist.barrier(main)
    dist.all_reduce(x, group=main)
    x.sum().item()


def time_job(fault, variables):
    """The seconds from the hang to the verdict, and from there until every rank is gone."""
    results = run_ranks(__file__, [fault], 3, {**variables, "SAFEDIST_LOG": "json"})
    gone = time.time()
    lines = [line for *_, stderr in results for line in stderr.splitlines()]
    reports = [json.loads(line) for line in lines if '"event": "report"' in line]
    assert reports and all(report["culprits"] == [2] for report in reports), "\n".join(lines)
    printed = min(datetime.fromisoformat(r["timestamp"].replace("Z", "+00:00")) for r in reports)
    hung = max(float(stdout) for _, stdout, _ in results)
    return printed.timestamp() - hung, gone - printed.timestamp()


def show_seconds(what, times, target):
    show(what, f"{statistics.median(times):.1f} s, at most {max(times):.1f} s", target)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--nccl", action="store_true", help="on GPUs, or on simulated ones")
    parser.add_argument("--provable", action="store_true", help="leave out the timeouts")
    options = parser.parse_args()
    variables = nccl_variables() if options.nccl else {}
    for fault in PROVABLE if options.provable else (*PROVABLE, *AT_TIMEOUT):
        if options.nccl and fault in GLOO_ONLY:
            continue
        verdicts, endings = zip(*(time_job(fault, variables) for _ in range(RUNS)))
        if fault in PROVABLE:
            show_seconds(f"From the hang to the verdict: {fault}", verdicts, "3 s")
            show_seconds("  and from there until every rank is gone", endings, "10 s")
        else:
            late = [seconds - TIMEOUT for seconds in verdicts]
            show_seconds(f"From the timeout to the verdict: {fault}", late, "2 s")


if __name__ == "__main__":
    rank_main(sys.argv[1]) if "RANK" in os.environ else main()
