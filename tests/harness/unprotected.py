"""Jobs that fail without safedist, and the commands that look at them."""

import contextlib
import datetime
import io
import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn

from harness import cues, plain
from harness.processes import wait_until
from safedist._commands.main import main


def train(rank, backend, fault, timeout):
    limit, device = datetime.timedelta(seconds=timeout), torch.device("cpu")
    if backend == "nccl":
        device = plain.init_nccl()
    else:
        dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(device))
    total = torch.ones(4, device=device)
    for _ in range(2):
        model(torch.ones(2, device=device)).sum().backward()
    total.sum().item()
    if timeout:
        dist.distributed_c10d._set_pg_timeout(limit)
    cues.give(f"up-{rank}")
    try:
        for step in range(2 if fault == "uneven" and rank == 2 else 3):  # loop
            if fault == "stuck" and (rank, step) == (2, 2):
                time.sleep(600)  # stuck
            loss = model(torch.ones(2, device=device)).sum()
            loss.backward()  # backward
            loss.item()
            if fault == "mismatch" and rank == 2:  # branch
                dist.barrier()  # extra
            dist.all_reduce(total)  # in step
            total.sum().item()
        dist.barrier()  # after loop
    except RuntimeError:
        if backend == "gloo":  # which writes no dump by itself
            with open(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{rank}", "wb") as file:
                file.write(torch._C._distributed_c10d._dump_fr_trace())
            cues.give(f"dumped-{rank}")
        time.sleep(600)


def start(job, backend, fault, timeout=0, nodes=1):
    """Three ranks, or two on each of several nodes, under torchrun. Returns their dumps' folder."""
    dumps = job.folder / "dumps"
    dumps.mkdir()
    env = {
        "TORCH_FR_BUFFER_SIZE": 2000,
        "TORCH_NCCL_TRACE_BUFFER_SIZE": 2000,
        "TORCH_FR_DUMP_TEMP_FILE": dumps / "trace_",
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": dumps / "trace_",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": 1,
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 4000,
    }
    job.write(train, backend=backend, fault=fault, timeout=timeout)
    for node in range(nodes):
        place = [f"--nnodes={nodes}", f"--node_rank={node}"]
        job.torchrun(*place, ranks=3 if nodes == 1 else 2, node=node, env=env)
    job.wait_for("up-0", "up-1", "up-2")
    return dumps


def line(job, mark):
    """How a report names the line of the script that ends in this comment."""
    lines = job.script.read_text().splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"# {mark}"))
    return f"train.py:{number} "


def status_when(text, pid, *flags):
    """The ranks may need a moment to come to their hang."""
    outputs = []

    def shows_it():
        outputs.append(command("status", "--pid", pid, *flags)[0])
        print(outputs[-1])
        return text in outputs[-1]

    wait_until(shows_it, repr(text), 60)
    return outputs[-1]


def command(*arguments, code=0):
    """What `safedist` prints: its output, and its messages."""
    output, messages = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(messages):
        assert main(list(map(str, arguments))) == code, messages.getvalue()
    return output.getvalue(), messages.getvalue()


def report_of(*paths):
    return json.loads(command("report", "--json", *paths)[0])
