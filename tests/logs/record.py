"""Run failures on plain torch and keep their logs: python tests/logs/record.py [RULE...]

A log is named RULE.RELEASE.log after the rule that it must lead to. Those that are named
RULE.written.log need real GPUs or a scheduler, and are put together from the messages' formats.
Under tests/fakegpu/with-fake-gpus it runs the failures on NCCL instead.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch

START = """\
import datetime, os, signal, time
import torch, torch.distributed as dist
from torch import nn
rank = int(os.environ.get("RANK", 0))
def init(seconds=60):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=seconds))
def ddp(module):
    return nn.parallel.DistributedDataParallel(module)
class Data(torch.utils.data.Dataset):
    def __init__(self, read): self.read = read
    def __len__(self): return 4
    def __getitem__(self, index): return self.read()
def load(read, **options):
    list(torch.utils.data.DataLoader(Data(read), num_workers=1, **options))
def kill(number):
    os.kill(os.getpid(), number)
"""
ALONE, ONE, TWO = None, ["--nproc_per_node=1"], ["--nproc_per_node=2"]
SECOND_NODE = {"RANK": "1", "WORLD_SIZE": "2"}
# torchrun's flags, the script, and variables. A list of flag lists is a job of several nodes.
FAILURES = {
    "exception": (TWO, "init()\nif rank: {}['labels']\ndist.barrier()", {}),
    "port-taken": (ONE, "init()", {}),
    "no-launcher": (ALONE, "init()", {}),
    "no-such-interface": (TWO, "init()", {"GLOO_SOCKET_IFNAME": "eth77"}),
    "master-unreachable": (ALONE, "init(3)", SECOND_NODE),
    "ranks-missing": (ALONE, "init(3)", {**SECOND_NODE, "RANK": "0"}),
    "too-many-files": (
        ONE,
        "import resource\ninit()\nresource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))\n"
        "[dist.new_group() for _ in range(40)]",
        {},
    ),
    "loader-killed": (ONE, "load(lambda: kill(signal.SIGKILL))", {}),
    "loader-shared-memory": (ONE, "load(lambda: kill(signal.SIGBUS))", {}),
    "loader-stuck": (ONE, "load(lambda: time.sleep(3), timeout=1)", {}),
    "model-differs": (TWO, "init()\nddp(nn.Linear(2, 2 + rank))\ndist.barrier()", {}),
    "unused-parameters": (
        ONE,
        "init()\nlayer = nn.Linear(2, 2)\nlayer.spare = nn.Parameter(torch.ones(1))\n"
        "model = ddp(layer)\nfor _ in range(2): model(torch.ones(2)).sum().backward()",
        {},
    ),
    "collectives-differ": (TWO, "init()\ndist.all_reduce(torch.ones(8 + 800 * rank))", {}),
    "monitored-barrier": (
        TWO,
        "init()\ntime.sleep(60 * rank)\ndist.monitored_barrier(None, datetime.timedelta(0, 1))",
        {},
    ),
    "gloo-timeout": (
        [*TWO, "--max_restarts=1"],
        "init(6)\ntime.sleep(60 * rank)\ndist.all_reduce(torch.ones(1))",
        {},
    ),
    "killed": (TWO, "init()\nif rank: kill(signal.SIGKILL)\ndist.barrier()", {}),
    "native-crash": (TWO, "init()\nif rank: kill(signal.SIGSEGV)\ndist.barrier()", {}),
    "hang-up": (ONE, "os.kill(os.getppid(), signal.SIGHUP)\ntime.sleep(60)", {}),
    "stopped": (ONE, "os.kill(os.getppid(), signal.SIGTERM)\ntime.sleep(60)", {}),
    "peer-lost": (TWO, "init()\ntime.sleep(1)\nif not rank: dist.barrier()", {}),
    "peer-lost-in-model-check": (TWO, "init()\ntime.sleep(1)\nrank or ddp(nn.Linear(2, 2))", {}),
    "worker-failed": (ONE, "raise SystemExit(3)", {}),
    "rendezvous-timeout": (
        ["--nnodes=2", "--rdzv_backend=c10d", "--rdzv_conf=join_timeout=1"],
        "",
        {},
    ),
    "rendezvous-host-lost": (
        [["--rdzv_backend=c10d", f"--rdzv_conf=is_host={n},read_timeout=20"] for n in (0, 1)],
        "if 'is_host=1' in open(f'/proc/{os.getppid()}/cmdline').read():\n"
        "    time.sleep(3); os.kill(os.getppid(), 9)\n"
        "else: time.sleep(15)",
        {},
    ),
    "exit-barrier": ([["--node_rank=1"], ["--node_rank=0"]], "time.sleep(8 * (not rank))", {}),
    "exit-barrier-without-store": (
        [["--node_rank=1"], ["--node_rank=0"]],
        "time.sleep(3 + 3 * rank)\nif not rank: os.kill(os.getppid(), 9)",
        {},
    ),
}
ON_NCCL = """\
torch.cuda.set_device(rank)
dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=8))
def reduce(size=8):
    dist.all_reduce(torch.ones(size, device="cuda"))
    torch.cuda.synchronize()
reduce()
"""
ONE_IS_STUCK = ON_NCCL + "time.sleep(600 * rank)\nreduce()"
NO_SIGNAL = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
NCCL_FAILURES = {
    "nccl-timeout": (TWO, ONE_IS_STUCK, NO_SIGNAL),
    "rank-behind": (TWO, ONE_IS_STUCK, {}),
    "desync-report": (TWO, ONE_IS_STUCK, {**NO_SIGNAL, "TORCH_NCCL_DESYNC_DEBUG": "1"}),
    "different-paths": (TWO, ON_NCCL + "reduce(8 + 800 * rank)", NO_SIGNAL),
}
if torch.cuda.is_available():
    # The logs of ProcessGroupNCCL2 have no counts to compare, and no desync report.
    is_classic = torch.__version__ < "2.15"
    FAILURES = {k: v for k, v in NCCL_FAILURES.items() if is_classic or k == "nccl-timeout"}
# Stock torchrun, except that its 300 s exit barrier lasts 2 s.
TORCHRUN = """\
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent as Agent
from torch.distributed.run import main
wait = Agent._exit_barrier
Agent._exit_barrier = lambda self: (setattr(self, "_exit_barrier_timeout", 2), wait(self))
main()
"""


def record(rule):
    flags, script, variables = FAILURES[rule]
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("", 0)) as holder:
        port = holder.getsockname()[1]
        if rule != "port-taken":
            holder.close()
        Path(folder, "train.py").write_text(f"{START}{script}\n")
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
        env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TMPDIR=folder)
        common = ["--max_restarts=0", "--monitor_interval=0.5", f"--rdzv_endpoint=127.0.0.1:{port}"]
        commands = [[sys.executable, "train.py"]]
        if flags is not ALONE:
            nodes = flags if isinstance(flags[0], list) else [flags]
            head = [sys.executable, "-c", TORCHRUN, *common, f"--nnodes={len(nodes)}"]
            commands = [[*head, *own, "train.py"] for own in nodes]
        logs = [Path(folder, f"{number}.log") for number in range(len(commands))]
        with contextlib.ExitStack() as files:
            processes = [
                subprocess.Popen(c, cwd=folder, env=env, stderr=files.enter_context(log.open("w")))
                for c, log in zip(commands, logs)
            ]
        deadline = time.monotonic() + 90
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.send_signal(signal.SIGTERM)
        text = logs[0].read_text().replace(folder, "/home/user/project")
    for prefix in (sys.prefix, sys.base_prefix):
        text = text.replace(prefix, "/opt/conda")
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node-a", text)
    text = re.sub(r"(?m)^.*frame #(?![01]:).*\n", "", text)
    release = ".".join(version("torch").split(".")[:2])
    Path(__file__).with_name(f"{rule}.{release}.log").write_text(text)


if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(record, sys.argv[1:] or FAILURES))
