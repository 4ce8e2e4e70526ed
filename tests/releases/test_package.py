"""The package as a whole: what importing it does, and a torch that lacks something."""

import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness.releases import RELEASE
from safedist._system.torch import cuda


def test_diagnosis_and_commands_import_no_torch():
    modules = [
        "safedist",
        "safedist._commands.main",
        "safedist._findings.diagnose",
        "safedist._job.sinks.files",
    ]
    code = f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_every_public_name_loads_without_starting_cuda(job):
    def script():
        # A build without CUDA cannot start it, so watch the ways in which torch would try.
        tried = []
        torch.cuda._lazy_init = torch.cuda.init = lambda: tried.append("to start CUDA")
        torch.cuda.is_available = torch.cuda.device_count = lambda: tried.append("to count GPUs")
        assert "init" not in vars(safedist)  # the names load on first use
        assert all(getattr(safedist, name) for name in safedist.__all__)
        assert tried == []

    job.run(script, ranks=1).assert_healthy()


def test_safedists_errors_are_runtime_errors():
    assert issubclass(safedist.SafedistError, RuntimeError)
    assert issubclass(safedist.ConfigError, safedist.SafedistError)
    assert issubclass(safedist.ModelMismatchError, safedist.SafedistError)


def test_it_is_known_whether_this_torch_enforces_nccls_timeout_unasked():
    assert cuda.enforces_timeout_by_default() == (RELEASE >= (2, 2))


def test_a_missing_private_interface_costs_one_feature_and_one_warning(job):
    def script(rank):
        del dist.ProcessGroup._get_sequence_number_for_group
        safedist.init(timeout=5)
        safedist.wrap_ddp(nn.Linear(2, 2))(torch.ones(2)).sum().backward()
        time.sleep(600 * rank)  # shown
        dist.barrier()  # shown

    job.run(script, nodes=[0, 1]).assert_verdict("rank-stuck", [1])
    warning = "has no _get_sequence_number_for_group, so seeing DDP's own collectives is off"
    assert [node.log.count(warning) for node in job.nodes.values()] == [1, 1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_what_windows_lacks_the_job_is_left_to_torch(job, ranks):
    def script():
        sys.modules.update(resource=None, fcntl=None)
        del os.register_at_fork, dist.HashStore
        safedist.on_abort(print)
        assert safedist.init("gloo").world_size == ranks
        safedist.wrap_ddp(nn.Linear(2, 2))(torch.ones(2)).sum().backward()
        safedist.barrier()
        safedist.shutdown()

    env = {"RANK": None} if ranks == 1 else {}
    job.run(script, ranks, env=env, fresh=True).assert_healthy(quiet=False)
    assert len(job.messages) == ranks
    assert "has no resource, fcntl, os.register_at_fork" in job.messages[0]
