"""How soon an elastic job trains again after losing a node: python benchmarks/resume.py"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import free_port, show

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "elastic.py"
# torchrun spends a restart on a lost node, so it is given some.
LAUNCHERS = {
    "torchrun --max_restarts=3": ["torch.distributed.run", "--max_restarts=3"],
    "safedist run": ["safedist", "run"],
}
LOSSES = {
    "is killed": signal.SIGKILL,
    "gets SIGTERM": signal.SIGTERM,
    "falls silent": signal.SIGSTOP,
}
PATIENCE = 150


def family(agent):
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text()
        return [agent.pid, *map(int, children.split())]
    return []


def wait_for(text, log):
    deadline = time.monotonic() + PATIENCE
    while text not in log.read_text() and time.monotonic() < deadline:
        time.sleep(0.05)
    return text in log.read_text()


def time_to_resume(launcher, number, folder):
    log, port, agents = Path(folder, "steps"), free_port(), []
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    with open(log, "a") as output:
        for node in range(2):
            command = [sys.executable, "-m", *launcher, "--nnodes=1:2", "--rdzv_backend=c10d"]
            command += [f"--rdzv_endpoint=127.0.0.1:{port}", f"--rdzv_conf=is_host={int(not node)}"]
            command += ["--rdzv_id=resume", EXAMPLE, folder, "--steps=100000"]
            env = {**os.environ, **variables, "SAFEDIST_HOST": f"node-{node}", "TMPDIR": folder}
            agents.append(
                subprocess.Popen(
                    command, cwd=folder, env=env, stdout=output, stderr=subprocess.DEVNULL
                )
            )
    try:
        assert wait_for("step 20 on 2 ranks", log), "the job did not start"
        began = time.monotonic()
        for pid in family(agents[1])[: 1 if number == signal.SIGTERM else None]:
            os.kill(pid, number)
        resumed = wait_for("on 1 ranks", log)
        return f"{time.monotonic() - began:.1f} s" if resumed else f"not within {PATIENCE} s"
    finally:
        for agent in agents:
            for pid in family(agent) if agent.poll() is None else ():
                os.kill(pid, signal.SIGKILL)
            agent.wait()


if __name__ == "__main__":
    for loss, number in LOSSES.items():
        for name, launcher in LAUNCHERS.items():
            with tempfile.TemporaryDirectory(prefix="bench-") as folder:
                figure = time_to_resume(launcher, number, folder)
            has_target = name.startswith("safedist") and number != signal.SIGSTOP
            show(f"A node {loss}: {name}", figure, "25 s" * has_target)
