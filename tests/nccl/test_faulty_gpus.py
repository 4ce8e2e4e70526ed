"""A GPU breaks, and every node names it and its host. NVML and the faults are the rig's."""

import os
import signal
import sys
import time

import fakegpu
import pytest
import torch
import torch.distributed as dist

import safedist
from harness import cues, servers

pytestmark = pytest.mark.rig_only
pytest.importorskip("pynvml")


def assert_blames_gpu(job, host, *words):
    for node in job.nodes.values():
        report = node.report
        assert (report["cause"], report["culprit_hosts"]) == ("machine", [host])
        assert [word for word in words if word not in report["cause_summary"]] == []
        assert f"Cause: the machine {host}" in node.log
        assert f"{words[0]} of {host}" in report["advice"]
        assert f"Exclude {host}" in report["advice"]


def test_an_ecc_error_names_the_host_and_the_gpu(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        x.item()
        time.sleep(0.5)  # torch's watchdog would otherwise be the first to meet the error
        if rank == 2:
            fakegpu.fail_memory()
            torch.cuda.synchronize()  # shown
        dist.all_reduce(x)
        x.item()

    gpu_job.run(script, nodes=[0, 1, 1]).assert_verdict("rank-crashed", [2])
    assert "uncorrectable ECC error" in gpu_job.report["summary"]
    assert_blames_gpu(gpu_job, "node-1", "GPU 1", "Xid 48", "1 uncorrectable ECC error")


@pytest.mark.parametrize(("xid", "cause"), [(79, "machine"), (31, "unknown")])
def test_a_neighbour_speaks_for_a_rank_that_its_gpu_has_killed(gpu_job, xid, cause):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        x.item()
        if rank == 2:
            fakegpu.add_fault("xid", xid)
            os.abort()
        dist.all_reduce(x)
        x.item()

    gpu_job.run(script, nodes=[0, 1, 1]).assert_verdict("rank-died", [2])
    assert gpu_job.report["cause"] == cause
    assert all(f"reported Xid {xid}" in " ".join(n.log.split()) for n in gpu_job.nodes.values())
    if cause == "machine":
        assert_blames_gpu(gpu_job, "node-1", "GPU 1", "Xid 79")


@pytest.mark.parametrize("switch", [{"FAKEGPU_NVML_ORDER": "reversed"}, {"FAKEGPU_MIG": 1}])
def test_a_gpu_is_found_by_its_uuid(gpu_job, switch):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        x.item()
        if rank == 1:
            fakegpu.add_fault("recovery")
            raise RuntimeError("CUDA error: unspecified launch failure")
        dist.all_reduce(x)
        x.item()

    gpu_job.run(script, env={"CUDA_VISIBLE_DEVICES": "3,0", **switch})
    gpu = "GPU 3" if "FAKEGPU_NVML_ORDER" in switch else "GPU 0"
    assert_blames_gpu(gpu_job, "node-0", gpu, "GPU-fa4e0000-", "needs a reset")
    assert gpu_job.report["ranks"][0]["gpu_uuid"].startswith("GPU-fa4e000")


def test_a_fault_after_which_the_gpu_went_on_working_decides_nothing(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=6).device)
        for step in range(100):
            if (rank, step) == (1, 10):
                fakegpu.add_fault("xid", 48)
            if (rank, step) == (1, 35):
                fakegpu.add_fault("ecc")
            dist.all_reduce(x)
            x.item()
            time.sleep(0.1)
        if rank == 1:
            time.sleep(3600)  # shown
        dist.all_reduce(x)
        x.item()

    gpu_job.run(script).assert_verdict("rank-stuck", [1])
    assert gpu_job.report["cause"] == "unknown"
    assert "ago, and went on working" in gpu_job.log


def test_the_agent_speaks_for_a_rank_that_was_alone(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        x.item()
        if rank == 1:
            fakegpu.add_fault("xid", 79)
            fakegpu.add_fault("lost")
            os.abort()
        dist.all_reduce(x)
        x.item()
        time.sleep(600)  # torch may free the stream first, and a script that then ends exits with 0

    gpu_job.write(script)
    with servers.chat() as chat:
        for node in range(2):
            place = ["--nnodes=2", f"--node_rank={node}", "--retry-exit-code=75"]
            env = {**chat.variables, "FAKEGPU_DEAD_PEER": "error"}
            gpu_job.agent(*place, ranks=1, node=node, env=env)
        assert gpu_job.wait().codes == [75, 75]
    assert [node.report["culprits"] for node in gpu_job.nodes.values()] == [[1], [1]]
    assert_blames_gpu(gpu_job, "node-1", "GPU 0", "Xid 79", "no longer answers")
    assert [post["cause"] for post in chat.posts] == ["machine"]


def test_a_lost_gpu_explains_a_collective_that_never_ends(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=5).device)
        dist.all_reduce(x)
        x.item()
        if rank == 1:
            fakegpu.wedge()
            fakegpu.add_fault("lost")
        dist.all_reduce(x)
        x.item()

    gpu_job.run(script, nodes=[0, 1])
    assert_blames_gpu(gpu_job, "node-1", "GPU 0", "no longer answers")


@pytest.mark.parametrize("fault", ["ecc", "hang"])
def test_a_bug_stays_a_bug_beside_a_faulty_gpu_or_a_driver_that_hangs(gpu_job, fault):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        dist.all_reduce(x)
        x.item()
        fakegpu.add_fault(fault)
        x.item() / (1 - rank)  # shown
        dist.all_reduce(x)
        x.item()

    gpu_job.run(script).assert_verdict("rank-crashed", [1])
    assert gpu_job.report["cause"] == "code"


def test_a_throttled_gpu_is_no_alarm(gpu_job):
    def script():
        x = torch.ones(1, device=safedist.init(timeout=600).device)
        fakegpu.add_fault("throttle", 0x40)
        dist.all_reduce(x)
        x.item()

    gpu_job.run(script).assert_healthy()


def test_ras_names_a_rank_that_the_store_cannot_reach(gpu_job):
    def script(rank):
        x = torch.ones(1, device=safedist.init(timeout=5).device)
        dist.all_reduce(x)
        x.item()
        cues.give(f"joined-{rank}")
        if rank == 0:
            cues.wait_for("joined-1", "joined-2")
        if rank < 2:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(x)
        x.item()

    def status():
        return servers.ras_status(3, {2: gpu_job.processes[2].pid}, dead=[1], silent=[0])

    with servers.ras(status) as ras:
        env = {"NCCL_RAS_ENABLE": 1, "NCCL_RAS_ADDR": ras.address}
        gpu_job.run(script, nodes=[0, 1, 2], env=env)
    gpu_job.assert_verdict("rank-died", [1], nodes=[2])
    assert "192.0.2.1" in gpu_job.report["advice"]


def test_doctor_shows_a_gpus_faults(gpu_job):
    (gpu_job.node(0).folder / "gpu-faults").write_text("0 ecc 2\n1 remap 1\n1 throttle 64\n")
    gpu_job.start_command([sys.executable, "-m", "safedist", "doctor"], env={"FAKEGPU_COUNT": 2})
    assert gpu_job.wait().codes == [1]
    text = " ".join(gpu_job.output.split()).replace("-0000-0000-0000-000000000000]", "]")
    assert "NVML shows 2 GPUs" in text
    assert "(node-0), GPU 0 [GPU-fa4e0000] has had 2 uncorrectable ECC errors" in text
    assert "Fail: on ranks 0-1 (node-0), GPU 1 [GPU-fa4e0001] has bad memory" in text
    assert "slowed down by heat" in text
