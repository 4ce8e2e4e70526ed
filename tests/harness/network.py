"""Two hosts on one machine: network namespaces, with one cable for the store and one for data."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

_SUBNETS = {"control": "10.77.0", "data": "10.77.1"}


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


class Hosts:
    def __init__(self, names):
        self._names = names

    def start(self, job):
        """Start the job's script with one rank on each host."""
        for rank, name in enumerate(self._names):
            place = {**job.master, "MASTER_ADDR": f"{_SUBNETS['control']}.1", "WORLD_SIZE": 2}
            variables = {**place, "RANK": rank, "GLOO_SOCKET_IFNAME": "data"}
            command = ["ip", "netns", "exec", name, sys.executable, job.script]
            job.start_command(command, node=rank, env=variables)

    def cut_data(self):
        """Packets vanish, and no connection is closed."""
        nowhere = ["dev", "data", "lladdr", "02:00:00:00:00:00", "nud", "permanent"]
        for name, other in zip(self._names, (2, 1)):
            _ip("-n", name, "neigh", "replace", f"{_SUBNETS['data']}.{other}", *nowhere)


@contextlib.contextmanager
def two_hosts():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    names = [f"safedist-test-{os.getpid()}-{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                _ip("netns", "add", name)
                stack.callback(_ip, "netns", "delete", name)
            for cable in _SUBNETS:
                peer = ["peer", "name", cable, "netns", names[1]]
                _ip("-n", names[0], "link", "add", cable, "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode()}")
        for number, name in enumerate(names, 1):
            _ip("-n", name, "link", "set", "lo", "up")
            for cable, subnet in _SUBNETS.items():
                _ip("-n", name, "address", "add", f"{subnet}.{number}/24", "dev", cable)
                _ip("-n", name, "link", "set", cable, "up")
        yield Hosts(names)
