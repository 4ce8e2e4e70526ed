"""Two hosts on one machine: network namespaces, joined by a cable that can be cut."""

import contextlib
import os
import shutil
import subprocess

import pytest

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


class Network:
    def __init__(self, names):
        self._names = names

    def on_host(self, number, *command):
        return [
            "ip",
            "netns",
            "exec",
            self._names[number],
            "env",
            "GLOO_SOCKET_IFNAME=wire",
            *command,
        ]

    def cut(self):
        """Packets vanish, and no connection is closed."""
        for name, other in zip(self._names, reversed(ADDRESSES)):
            nowhere = ["lladdr", "02:00:00:00:00:00", "nud", "permanent"]
            _ip("-n", name, "neigh", "replace", other, "dev", "wire", *nowhere)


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
            peer = ["peer", "name", "wire", "netns", names[1]]
            _ip("-n", names[0], "link", "add", "wire", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode()}")
        for name, address in zip(names, ADDRESSES):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                _ip("-n", name, "link", "set", device, "up")
        yield Network(names)
