"""Trends, and the kernel's files as a host without this hardware cannot show them."""

import math
import os
from random import Random

import pytest

from harness import servers
from safedist._core.evidence import signs
from safedist._findings.machine import probe_resources
from safedist._findings.machine.describe_signs import describe_sign, shortage
from safedist._findings.machine.probe_devices import Ports, missing_ranks
from safedist._findings.machine.probe_resources import Forecast

GB = 1 << 30


def first_warning(use, minutes=180):
    """`use` gives the gigabytes, of 256, at each minute."""
    now = 0
    gauge = probe_resources.Gauge(signs.DISK, "/data", lambda: (int(use(now / 60) * GB), 256 * GB))
    forecast = Forecast([gauge], dict)
    while now < minutes * 60 and use(now / 60) < 256:
        forecast.step(now)
        if forecast.signs:
            return forecast.signs[0]
        now += 10
    return None


def test_a_steady_leak_is_announced_with_its_rate_and_the_time_left():
    assert shortage("node-b", first_warning(lambda minute: 100 + 2 * minute)) == (
        "node-b will run out of disk space in /data in about 13 minutes; use grows by 2 GB a minute"
    )


@pytest.mark.parametrize(
    ("use", "is_announced"),
    [
        (lambda minute: 100 + 4 * (minute // 5), True),
        (lambda minute: 100 + minute + Random(minute).uniform(0, 5), True),
        (lambda minute: 250 - 150 * math.exp(-minute / 10), False),
        (lambda minute: min(100 + 5 * minute, 220), False),
        (lambda minute: 250, False),
        (lambda minute: 100 + 150 * (minute > 30), False),
        (lambda minute: 240 + Random(minute).uniform(0, 8), False),
        (lambda minute: 240 + minute / 1000, False),
    ],
    ids=["each epoch", "noisy", "levels off", "cache", "large", "jump", "noise", "creeps"],
)
def test_only_growth_that_will_reach_the_limit_is_announced(use, is_announced):
    assert (first_warning(use) is not None) == is_announced


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("line", "folder", "limit_file", "no_limit", "stat"),
    [
        ("0::/job/task", "job", "memory.max", "max", "anon 70\nfile 900\nshmem 5"),
        (
            "4:memory:/job/task\n0::/",
            "memory/job",
            "memory.limit_in_bytes",
            9223372036854771712,
            "rss 1\ntotal_cache 900\ntotal_rss 70\ntotal_shmem 5",
        ),
    ],
    ids=["cgroup 2", "cgroup 1"],
)
def test_the_limit_may_be_on_a_cgroup_above(tmp_path, line, folder, limit_file, no_limit, stat):
    files = {limit_file: 1000, f"task/{limit_file}": no_limit, "memory.stat": stat}
    write(tmp_path / "sys/fs/cgroup" / folder, files)
    write(tmp_path / "proc", {"self/cgroup": line, "meminfo": "MemTotal: 8 kB\nMemAvailable: 6 kB"})
    assert [gauge.read() for gauge in probe_resources.memory_gauges(str(tmp_path))] == [
        (75, 1000),
        (2048, 8192),
    ]


def test_only_what_has_changed_on_a_port_is_a_sign(tmp_path):
    def port(name, state="4: ACTIVE", **counters):
        files = {f"counters/{counter}": count for counter, count in counters.items()}
        write(tmp_path / f"sys/class/infiniband/{name}/ports/1", {"state": state, **files})

    for name in ("mlx5_0", "mlx5_1", "mlx5_2"):
        port(name, link_downed=3, symbol_error=9, port_xmit_wait=0)
    port("unplugged", "1: DOWN")
    ports = Ports(str(tmp_path))
    assert ports.signs(0) == []
    port("mlx5_0", "1: DOWN", link_downed=4)
    port("mlx5_1", link_downed=5)
    port("mlx5_2", symbol_error=12, port_xmit_wait=999)
    assert list(map(describe_sign, ports.signs(10))) == [
        "InfiniBand port mlx5_0:1 is down",
        "InfiniBand port mlx5_1:1 went down 2 times",
        "InfiniBand port mlx5_2:1 has counted 3 of symbol_error",
    ]
    assert ports.signs(70)[1].seconds_ago == 60


def own_status(**changes):
    return servers.ras_status(**{"size": 4, "pids": {0: os.getpid()}, "dead": [3], **changes})


@pytest.mark.parametrize(
    ("status", "named"),
    [
        (own_status, ["3"]),
        (lambda: own_status().replace('"nvml_dev": 0, ', '"nvml_dev": 0\n\n  '), ["3"]),
        (lambda: own_status(pids={0: os.getpid() + 1}), []),
        (lambda: own_status(size=8), []),
        (lambda: "NCCL version 2.26.2 compiled with CUDA 12.6\n", []),
        (lambda: '{"communicators": [7]}', []),
    ],
    ids=["this job", "NCCL 2.28", "another job", "another group", "text", "garbage"],
)
def test_ras_counts_only_if_it_speaks_of_this_job(status, named):
    with servers.ras(status) as server:
        assert [sign.subject for sign in missing_ranks(server.address, 0, 4)] == named
