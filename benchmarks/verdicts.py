"""How soon a verdict comes: python benchmarks/verdicts.py"""

import ctypes
import json
import os
import statistics
import sys
import time
from datetime import datetime, timedelta

from common import run_ranks, show

TIMEOUT, RUNS = 10, 3
PROVABLE = ("mismatch", "uneven batches", "deadlock", "deadlock in backward", "exit", "crash")
AT_TIMEOUT = ("stuck", "stuck in DDP", "frozen", "frozen alone on its host")


def rank_main(fault):
    import torch
    import torch.distributed as dist

    import safedist

    rank = int(os.environ["RANK"])
    if "alone" in fault:
        os.environ["SAFEDIST_HOST"] = f"host-{rank}"
    safedist.init(timeout=600 if fault in PROVABLE else TIMEOUT + 10)
    limit = {} if fault in PROVABLE else {"timeout": timedelta(seconds=TIMEOUT)}
    main, side = dist.new_group(**limit), dist.new_group(**limit)
    model = safedist.wrap_ddp(torch.nn.Linear(2, 2), process_group=main)
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
    time.sleep(3)  # let safedist come to rest
    dist.barrier()
    print(time.time(), flush=True)
    if rank == 2:
        if fault in ("mismatch", "deadlock", "deadlock in backward"):
            dist.barrier(main if fault == "mismatch" else side)
        elif fault == "uneven batches":
            model(torch.ones(2)).sum().backward()
        elif fault in ("exit", "crash"):
            sys.exit(0 if fault == "exit" else 1 / 0)
        elif "frozen" in fault:
            ctypes.PyDLL(None).sleep(TIMEOUT + 6)
            os._exit(1)
        time.sleep(600)
    if "DDP" in fault or "backward" in fault:
        model(torch.ones(2)).sum().backward()
    dist.barrier(main) if fault == "uneven batches" else dist.all_reduce(torch.ones(1), group=main)


def seconds_to_verdict(fault):
    results = run_ranks(__file__, [fault], 3, {"SAFEDIST_LOG": "json"})
    lines = [line for *_, stderr in results for line in stderr.splitlines()]
    reports = [json.loads(line) for line in lines if '"event": "report"' in line]
    assert reports and all(report["culprits"] == [2] for report in reports), "\n".join(lines)
    printed = min(datetime.fromisoformat(r["timestamp"].replace("Z", "+00:00")) for r in reports)
    return printed.timestamp() - max(float(stdout) for _, stdout, _ in results)


def main():
    for fault in (*PROVABLE, *AT_TIMEOUT):
        wait, target = (0, "3 s") if fault in PROVABLE else (TIMEOUT, "2 s")
        times = [seconds_to_verdict(fault) - wait for _ in range(RUNS)]
        since = "the timeout" if wait else "the hang"
        figure = f"{statistics.median(times):.1f} s, at most {max(times):.1f} s"
        show(f"From {since} to the verdict: {fault}", figure, target)


if __name__ == "__main__":
    rank_main(sys.argv[1]) if "RANK" in os.environ else main()
