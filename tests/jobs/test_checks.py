"""The checks in init: on real hosts where the fault can be made, and on described ones."""

import gc
import os
import resource
import socket

import pytest
import torch
import torch.distributed as dist

import safedist
from harness import cues
from harness.network import two_hosts


def joins():
    safedist.init(timeout=600)  # shown
    dist.barrier()


@pytest.mark.parametrize("value", ["eth77", "lo ", '"lo"', "lo\r", "lo,eth77"])
def test_an_interface_that_does_not_exist_is_refused_on_every_node(job, value):
    job.write(joins)
    job.start_rank(0, 2)
    job.start_rank(1, 2, node=1, env={"GLOO_SOCKET_IFNAME": value})
    job.wait().assert_verdict("bad-config", [1])
    assert f"GLOO_SOCKET_IFNAME={value!r}" in job.report["summary"]
    assert "lo (127.0.0.1)" in job.report["advice"]


def test_values_as_shells_and_yaml_leave_them_work(job):
    job.write(joins)
    for rank in range(2):
        variables = {"RANK": f" {rank}\r", "MASTER_ADDR": '"[127.0.0.1]"', "SAFEDIST_TIMEOUT": ""}
        job.start_rank(rank, 2, env={**variables, "MASTER_PORT": f"'{job.port}'", "NCCL_DEBUG": ""})
    job.wait().assert_healthy()


@pytest.mark.parametrize("master", ["node.invalid", "node:29500", "gpu[01-04]", "a b"])
def test_a_master_that_can_never_resolve(job, master):
    job.write(joins)
    job.start_rank(1, 2, env={"MASTER_ADDR": master})
    job.wait().assert_verdict("bad-config", [1])
    assert f"MASTER_ADDR gives {master!r}" in job.report["summary"]


def test_a_master_whose_name_appears_late_is_only_a_suspect(job):
    def script(rank):
        real = socket.getaddrinfo

        def getaddrinfo(*args, **kwargs):
            if rank and not cues.was_given("registered"):
                raise socket.gaierror(-2, "Name or service not known")
            return real(*args, **kwargs)

        socket.getaddrinfo = getaddrinfo
        safedist.init()

    job.start(script).wait_for_log("which does not resolve")
    job.give("registered")
    job.wait().assert_healthy(quiet=False)


def test_the_folder_of_a_file_store_may_be_made_by_a_later_rank(job):
    def script(rank):
        if rank == 0:
            cues.wait_for_log("its folder does not exist")
            os.mkdir("run")
        safedist.init(init_method=f"file://{os.getcwd()}/run/meet")
        dist.barrier()

    job.run(script).assert_healthy(quiet=False)


def test_nccl_without_a_gpu_on_one_node(job):
    def script(rank):
        safedist.init("nccl" if rank else "gloo")  # shown

    job.run(script, nodes=[0, 1])
    for node in job.nodes.values():
        assert (node.report["kind"], 1 in node.report["culprits"]) == ("bad-config", True)
        assert "backend='nccl' cannot be used" in node.report["summary"]


def test_too_few_file_descriptors(job):
    def script():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        safedist.init(timeout=600)  # shown

    job.write(script)
    job.start_rank(0, 512)
    job.wait().assert_verdict("bad-config", [0])
    assert "ulimit -n" in job.report["advice"]


@pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_ProcessGroupWrapper"), reason="no DETAIL mode"
)
def test_debug_mode_on_one_rank(job):
    job.write(joins)
    job.start_rank(0, 3)
    job.start_rank(1, 3)
    job.start_rank(2, 3, node=1, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, fresh=True)
    job.wait().assert_verdict("bad-config", [2])
    assert "OFF on ranks 0-1, DETAIL on rank 2" in job.report["summary"]


def test_a_suspect_gets_one_warning_and_comes_back_in_the_report(job):
    def script(rank):
        safedist.init(timeout=600 + rank, probe=True)
        assert rank == 0  # shown
        dist.barrier()

    job.run(script, nodes=[0, 1], env={"NCCL_DEBUG": "DEBUG"}).assert_verdict("rank-crashed", [1])
    for start in ("on ranks 0-1, NCCL_DEBUG='DEBUG' is no level", "the timeout differs"):
        assert sum(message.startswith(start) for message in job.messages) == 1
        assert all(f"Also: {start}" in node.report_text for node in job.nodes.values())


def test_init_runs_a_collective_only_when_asked(job):
    def script():
        gc.disable()  # on torch 1.9, garbage that holds the first store also holds its port
        for probe in (False, True):
            calls = []
            dist.all_reduce = lambda tensor, calls=calls: calls.append(tensor.add_(1))
            try:
                safedist.init(probe=probe)
            except safedist.SafedistError as error:
                print(error)
            assert len(calls) == probe
            safedist.shutdown()

    job.run(script, 1).assert_healthy()
    assert "the transport gives wrong results" in job.output


def test_a_first_collective_that_never_completes(job):
    def script():
        safedist.init(timeout=8)
        cues.give(os.environ["RANK"])
        cues.wait_for("cut")
        dist.barrier()  # shown

    job.write(script)
    (job.folder / "nccl.log").write_text("a:1:1 [0] shm.cc:9 NCCL WARN No space left\n")
    with two_hosts() as hosts:
        hosts.start(job, env={"NCCL_DEBUG": "DEBUG", "NCCL_DEBUG_FILE": job.folder / "nccl.log"})
        job.wait_for(0, 1)
        hosts.cut_data()
        job.give("cut")
        job.wait().assert_verdict("transport-stall", [])
    notice = job.node(0).message_with("unless the wait ends")
    assert "the transport has never worked: every rank entered barrier" in notice
    for text in ("safedist doctor", "No space left", "NCCL_DEBUG='DEBUG'"):
        assert text in notice


def test_a_firewall_that_opens_only_the_master_port(job):
    job.write(joins)
    with two_hosts() as hosts:
        hosts.allow_only(job.port)
        hosts.start(job, env={"SAFEDIST_TIMEOUT": 10})
        job.wait().assert_verdict("transport-stall", [])
    assert "the transport has never worked: every rank entered init" in job.report["summary"]


def test_two_hosts_that_advertise_loopback(job):
    job.write(joins)
    with two_hosts() as hosts:
        hosts.start(job, host_name_is="127.0.1.1", env={"GLOO_SOCKET_IFNAME": None})
        job.wait().assert_verdict("bad-config", [0, 1])
    assert "resolves to 127.0.1.1" in job.report["summary"]
    assert "GLOO_SOCKET_IFNAME=control" in job.report["advice"]
