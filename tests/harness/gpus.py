"""Jobs whose processes have GPUs and NCCL: the machine's own, or else those of tests/fakegpu."""

import collections
import ctypes
import glob
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from .job import Job
from .processes import Zygote, base_environment

RIG = Path(__file__).parents[1] / "fakegpu"
_STARTUP = Path(__file__).with_name("startup")
_LOOPBACK_ONLY = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
}

Call = collections.namedtuple("Call", "pid tid kind thread function")


class Gpus:
    """What a machine offers. `devices` are the names that CUDA_VISIBLE_DEVICES takes."""

    def __init__(self, variables, devices=None):
        self.is_rig, self.devices = devices is None, devices
        path = [_STARTUP, RIG / "python", base_environment()["PYTHONPATH"]]
        self.variables = {
            **variables,
            **_LOOPBACK_ONLY,
            "CUDA_VISIBLE_DEVICES": devices and ",".join(devices),
            "NCCL_HOSTID": None,
            "PYTHONPATH": os.pathsep.join(map(str, path)),
        }

    def zygote(self):
        # A process that has started CUDA cannot fork, so imports must ask NVML about the GPUs.
        return Zygote({**self.variables, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"})

    def place(self, node, ranks_before, ranks):
        """The variables for a node of `ranks` ranks, which begins at the first GPU still free."""
        if self.is_rig:  # each of its hosts has GPUs of its own
            return {}
        first = ranks_before % len(self.devices)
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(self.devices[first:] + self.devices[:first]),
            "TEST_NCCL_HOST": "{SAFEDIST_HOST}",
        }
        # Before 2.30, NCCL allows two ranks on one GPU only if it takes them for two hosts.
        if ranks > len(self.devices):
            variables["TEST_NCCL_HOST"] += "-{LOCAL_RANK}"
            variables["NCCL_MULTI_RANK_GPU_ENABLE"] = 1
        if ranks_before + ranks > len(self.devices):
            variables["NCCL_NVLS_ENABLE"] = 0
        return variables


def find_gpus():
    """Skips the test where there can be none."""
    if not dist.is_nccl_available():
        pytest.skip(f"torch {torch.__version__} is built without NCCL")
    is_wrapped = hasattr(ctypes.CDLL(None), "fakegpu_calls")
    if not is_wrapped and torch.cuda.device_count():
        count, mask = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        return Gpus({}, mask.split(",")[:count] if mask else list(map(str, range(count))))
    if torch.version.cuda is None or "/libnccl.so" not in Path("/proc/self/maps").read_text():
        pytest.skip(f"no GPU, and the rig cannot replace the NCCL in torch {torch.__version__}")
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("no GPU, and the rig needs x86-64 and g++")
    return Gpus(_build_rig())


def _build_rig():
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    command = [RIG / "with-fake-gpus", sys.executable, "-c", show]
    wrapped = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return {name: wrapped[name] for name in ("LD_PRELOAD", "LD_LIBRARY_PATH", "FAKEGPU_REPLAYS")}


class GpuJob(Job):
    def __init__(self, folder, port, zygote, gpus):
        super().__init__(folder, port, zygote)
        self.gpus, self._layout = gpus, []

    def start(self, script, ranks=2, nodes=None, env=None, fresh=False, **values):
        self._layout = nodes or [0] * ranks
        return super().start(script, ranks, nodes, env, fresh, **values)

    def start_rank(self, rank, world_size, node=0, env=None, fresh=False):
        """Without `start`, a node is taken to have the ranks started on it so far."""
        if len(self._layout) <= rank:
            self._layout += [None] * (world_size - len(self._layout))
        self._layout[rank] = node
        local_rank = self._layout[:rank].count(node)
        ranks = self._layout.count(node) + self._layout.count(None)
        before = sum(other is not None and other < node for other in self._layout)
        place = {**self.gpus.place(node, before, ranks), "LOCAL_RANK": local_rank}
        return super().start_rank(rank, world_size, node, {**place, **(env or {})}, fresh)

    def torchrun(self, *flags, ranks=2, node=0, env=None, **options):
        env = {**self.gpus.place(node, node * ranks, ranks), **(env or {})}
        return super().torchrun(*flags, ranks=ranks, node=node, env=env, **options)

    def environment(self, node, extra):
        variables = super().environment(node, {**self.gpus.variables, **(extra or {})})
        reports = glob.escape(variables.get("SAFEDIST_DIR", f"{self.folder}/safedist-reports"))
        return {
            **variables,
            "FAKEGPU_FAULTS": str(self.node(node).folder / "gpu-faults"),
            "FAKEGPU_LOG": str(self.folder / "cuda-calls"),
            "FAKEGPU_LOG_UNTIL": f"{reports}/*/*/report.json",
        }

    @property
    def calls_before_report(self):
        """On the rig, each thread's first use of each CUDA or NCCL function."""
        log = self.folder / "cuda-calls"
        lines = log.read_text().splitlines() if log.exists() else []
        return [Call(*line.split()) for line in lines]

    def assert_safedist_left_cuda_alone(self):
        """A CUDA call can block for ever on a sick GPU, and the report would never be written."""
        calls = [call for call in self.calls_before_report if call.thread.startswith("safedist")]
        assert not calls, f"safedist's threads called CUDA before the report was written: {calls}"
