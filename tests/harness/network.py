"""Two hosts on one machine: network namespaces, with one cable for the store and one for data."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import pytest

_SUBNETS = {"control": "10.77.0", "data": "10.77.1"}


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


def with_mount(arguments, command):
    """`command`, in a mount namespace of its own in which `mount ARGUMENTS` has run."""
    works = shutil.which("unshare") and not subprocess.run(["unshare", "-m", "true"]).returncode
    if not works:
        pytest.skip("mount namespaces need root and unshare")
    return ["unshare", "-m", "sh", "-c", f'mount {arguments} && exec "$@"', "sh", *command]


class Hosts:
    def __init__(self, names):
        self._names = names

    def start(self, job, arguments=None, env=None, host_name_is=""):
        """Start Python, by default on the job's script, with one rank on each host."""
        for rank, name in enumerate(self._names):
            place = {**job.master, "MASTER_ADDR": f"{_SUBNETS['control']}.1", "WORLD_SIZE": 2}
            variables = {**place, "RANK": rank, "GLOO_SOCKET_IFNAME": "data", **(env or {})}
            command = [sys.executable, *(arguments or [job.script])]
            if host_name_is:
                (job.folder / "hosts").write_text(f"{host_name_is} {socket.gethostname()}\n")
                command = with_mount("--bind hosts /etc/hosts", command)
            job.start_command(["ip", "netns", "exec", name, *command], node=rank, env=variables)

    def allow_only(self, port):
        """A firewall that drops what goes to the other host, unless it is to or from `port`."""
        for name in self._names:
            for priority, side in enumerate(("dport", "sport"), 100):
                rule = ["pref", str(priority), "ipproto", "tcp", side, str(port), "table", "main"]
                _ip("-n", name, "rule", "add", *rule)
            _ip("-n", name, "route", "add", "default", "dev", "lo", "table", "9")
            _ip("-n", name, "rule", "add", "pref", "200", "ipproto", "tcp", "table", "9")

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
