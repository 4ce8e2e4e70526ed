"""The checks at start-up, on made-up hosts and settings."""

import resource

import pytest

from safedist._findings.startup import compare, probe_network, probe_resources, probe_variables
from safedist._findings.startup import probe_network as network
from safedist._findings.startup.checkin import CheckIn, Problem, Setup

HOST = {"lo": ["127.0.0.1"], "eth0": ["10.0.0.2"], "eth1": ["10.1.0.2"], "ib0": ["10.2.0.2"]}
MIB = 1 << 20


def problems_of(*setups, hosts=None):
    hosts = hosts or ["a"] * len(setups)
    check_ins = [
        CheckIn(rank, len(setups), hosts[rank], 1, setup=setup) for rank, setup in enumerate(setups)
    ]
    return compare.find_problems(check_ins, crowded=False)


@pytest.mark.parametrize(
    ("value", "chosen"),
    [
        ("eth", ["eth0", "eth1"]),
        ("=eth", []),
        ("=eth1,ib0", ["eth1", "ib0"]),
        ("^lo,eth", ["ib0"]),
        ("^=lo,eth", ["eth0", "eth1", "ib0"]),
        ("^l,e,i", []),
        ("ib0:29500", ["ib0"]),
        (" eth0", []),
        ("x", None),
    ],
)
def test_nccls_forms_of_naming_interfaces(value, chosen):
    assert probe_network.chosen_by_nccl(value, HOST) == chosen


def test_nccls_file_is_read_unless_the_variable_is_set(tmp_path):
    (tmp_path / "conf").write_text("# NCCL_SOCKET_IFNAME=eth0\nNCCL_SOCKET_IFNAME=bond0\n")
    environ = {"NCCL_CONF_FILE": str(tmp_path / "conf")}
    (problem,) = probe_network.missing_interfaces(environ, ["nccl"], HOST)
    assert not problem.certain and f"'bond0' in {tmp_path}" in problem.found
    assert not list(probe_network.missing_interfaces(environ, ["gloo"], HOST))
    environ["NCCL_SOCKET_IFNAME"] = "eth"
    assert not list(probe_network.missing_interfaces(environ, ["nccl"], HOST))


@pytest.mark.parametrize(
    ("environ", "is_new", "fix"),
    [
        ({"NCCL_DEBUG": "info", "NCCL_P2P_DISABLE": "1", "NCCL_IB_HCA": "mlx5"}, True, None),
        ({"NCCL_NET_DISABLE": "1", "NCCL_PXN_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}, True, None),
        ({"NCCL_DEBUG": "INFO\r"}, True, "NCCL_DEBUG=INFO"),
        ({"NCCL_P2P_DISABLE": "true"}, True, "NCCL_P2P_DISABLE=1"),
        ({"NCCL_IB_DISABLED": "1"}, True, "NCCL_IB_DISABLE"),
        ({"SAFEDIST_TIMOUT": "1"}, True, "SAFEDIST_TIMEOUT"),
        ({"TORCH_NCCL_BLOCKING_WAIT": "1"}, True, None),
        ({"TORCH_NCCL_BLOCKING_WAIT": "1"}, False, "Set NCCL_BLOCKING_WAIT=1"),
        ({"TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_BLOCKING_WAIT": "1"}, False, None),
    ],
)
def test_variables_that_do_nothing(environ, is_new, fix):
    found = list(probe_variables.idle_variables(environ, is_new))
    assert [fix in problem.fix and not problem.certain for problem in found] == [True] * bool(fix)


@pytest.mark.parametrize(("gpus", "warns"), [(2, False), (3, True)])
def test_dockers_shared_memory_is_enough_for_two_gpus(gpus, warns):
    setup = Setup(["nccl"], gpus=["0", "1", "2"], shm=[64 * MIB] * 2)
    found = problems_of(*[setup] * gpus)
    assert [(p.certain, "--shm-size" in p.fix) for p in found] == [(False, True)] * warns


def test_ranks_that_share_a_gpu_are_warned_of_but_one_gpu_per_task_is_normal():
    (more,) = problems_of(*[Setup(["nccl"], gpus=["0", "1"])] * 3)
    assert (more.ranks, more.certain, "--nproc_per_node=2" in more.fix) == ("0, 2", False, True)
    (same,) = problems_of(*[Setup(["nccl"], gpus=["4", "5"], chosen_gpu=1)] * 2)
    assert same.found == "GPU 5 is used by more than one rank"
    assert not problems_of(*(Setup(["nccl"], gpus=["0"], gpu_view=task) for task in "ab"))
    assert not problems_of(*(Setup(["nccl"], gpus=[gpu]) for gpu in "01"))
    assert not problems_of(*[Setup(["nccl"], gpus=["0"], may_share_gpu=True)] * 2)


def test_one_host_that_advertises_loopback_may_get_away_with_it():
    loopback = Problem("address", True, "found", "why", "fix")
    setups = [Setup(["gloo"], network="a", loopback=loopback), Setup(["gloo"], network="b")]
    assert [problem.certain for problem in problems_of(*setups, hosts="ab")] == [False]
    assert not problems_of(setups[0], setups[0], hosts="ab")


@pytest.mark.parametrize(
    ("backend", "environ", "certain"),
    [
        ("gloo", {"GLOO_SOCKET_IFNAME": "lo"}, True),
        ("gloo", {"GLOO_SOCKET_IFNAME": "lo", "TORCH_GLOO_LAZY_INIT": "1"}, False),
        ("nccl", {"NCCL_SOCKET_IFNAME": "lo"}, False),
    ],
)
def test_loopback_on_two_hosts_is_refused_only_if_init_would_connect(backend, environ, certain):
    loopback = probe_network.loopback_advertised(environ, [backend], HOST, "")
    setups = [Setup([backend], network=name, loopback=loopback) for name in "ab"]
    assert [problem.certain for problem in problems_of(*setups, hosts="ab")] == [certain]


@pytest.mark.parametrize(("limit", "certain"), [(150, True), (250, False)])
def test_safedists_own_sockets_are_no_reason_to_refuse(monkeypatch, limit, certain):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit, limit))
    assert probe_resources.short_of_files(100, True, True).certain == certain


def test_an_odd_name_that_resolves_is_a_good_master(monkeypatch):
    monkeypatch.setattr(network, "resolve", lambda host, patience: ["10.0.0.2"])
    assert probe_network.impossible_master("head.invalid", "MASTER_ADDR") is None


def test_releases_of_safedist_must_agree():
    setups = (Setup(["gloo"], versions={"safedist": version}) for version in ("0.1.0", "0.2.0"))
    assert [problem.certain for problem in problems_of(*setups)] == [True]


def test_backends_must_agree_and_versions_should():
    old, new = (Setup(["gloo"], versions={"torch": version}) for version in ("1.12", "2.13"))
    assert [(p.certain, p.ranks) for p in problems_of(new, old, new)] == [(False, "1")]
    assert [problem.certain for problem in problems_of(Setup(["gloo"]), Setup(["nccl"]))] == [True]
