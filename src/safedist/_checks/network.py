"""Interfaces that do not exist, and addresses that other hosts cannot use."""

from __future__ import annotations

import re
import socket
from typing import Collection, Iterator, Mapping

from .._background import call_with_deadline
from .._state.checkin import Problem
from . import interfaces as nics
from .interfaces import Interfaces
from .variables import nccl_setting

_HOST_NAME = re.compile(r"[\w.-]+|[0-9A-Fa-f:.]*:[0-9A-Fa-f:.]*:[0-9A-Fa-f:.]*(%[\w.-]+)?")
_RESOLVER_PATIENCE = 2.0
_NO_DEVICE = "The backend cannot open a connection without it."


def missing_interfaces(
    environ: Mapping[str, str], backends: Collection[str], interfaces: Interfaces
) -> Iterator[Problem]:
    has = f"this host has {nics.describe(interfaces)}"
    name = "GLOO_SOCKET_IFNAME"
    missing = [word for word in nics.named_for_gloo(environ) if word not in interfaces]
    if missing:
        yield Problem(
            "interface",
            "gloo" in backends and _gloo_uses_sockets(environ),
            f"{name}={environ[name]!r} names {missing[0]!r}, which is no interface with an address",
            _NO_DEVICE if "gloo" in backends else "Any gloo group that the job makes will fail.",
            f"Set it to one that exists, with no spaces or quotes in the value: {has}.",
        )
    value, source = nccl_setting(environ, "NCCL_SOCKET_IFNAME")
    if "nccl" in backends and nics.chosen_by_nccl(value, interfaces) == []:
        yield Problem(
            "interface",
            # NCCL may start only with the first collective. A script can mend the variable
            # before that, or never issue one.
            False,
            f"NCCL_SOCKET_IFNAME={value!r}{source} matches no interface with an address",
            _NO_DEVICE,
            f"Export NCCL_SOCKET_IFNAME with the start of a name, and no spaces or quotes: {has}.",
        )


def loopback_advertised(
    environ: Mapping[str, str], backends: Collection[str], interfaces: Interfaces, master: str
) -> Problem | None:
    """`master` is an address of the store's host, or empty.

    The problem is `certain` if the job fails as soon as a second host has it too.
    """
    outward = nics.outward(interfaces)
    if "gloo" in backends:
        variable, chosen = "GLOO_SOCKET_IFNAME", nics.named_for_gloo(environ)
        found = f"{variable}={environ.get(variable)!r} is the loopback interface"
        if not chosen:
            host = socket.gethostname()
            addresses = resolve(host, 0.05)
            if addresses is None or (addresses and not nics.is_loopback(addresses[0])):
                return None
            result = f"resolves to {addresses[0]}" if addresses else "does not resolve"
            found = f"the host name {host!r} {result}, so gloo listens on loopback"
        elif not all(name in interfaces and name not in outward for name in chosen):
            return None
    else:
        variable = "NCCL_SOCKET_IFNAME"
        value, source = nccl_setting(environ, variable)
        chosen = nics.chosen_by_nccl(value, interfaces) or []
        if "nccl" not in backends or not chosen or chosen[0] in outward:
            return None
        found = f"{variable}={value!r}{source} picks the loopback interface"
    route = nics.route_to(master, interfaces) if master else ""
    best = route if route in outward else next(iter(outward), "INTERFACE")
    return Problem(
        "address",
        "gloo" in backends and _gloo_uses_sockets(environ) and gloo_connects_in_init(environ),
        found,
        "Ranks on other hosts would be told to connect to themselves.",
        f"Set {variable}={best}.",
    )


def gloo_connects_in_init(environ: Mapping[str, str]) -> bool:
    return environ.get("TORCH_GLOO_LAZY_INIT", "0") == "0"


def _gloo_uses_sockets(environ: Mapping[str, str]) -> bool:
    return environ.get("GLOO_DEVICE_TRANSPORT", "TCP").startswith("TCP")


def impossible_master(host: str, source: str) -> Problem | None:
    """Any other name may yet appear, as a pod's or a cloud node's does."""
    if _HOST_NAME.fullmatch(host) and not host.rstrip(".").endswith(".invalid"):
        return None
    if resolve(host, _RESOLVER_PATIENCE):  # /etc/hosts can have any name
        return None
    return Problem(
        "address",
        True,
        f"{source} gives {host!r} as the master, which does not resolve and never can",
        "The ranks have nowhere to meet.",
        "Give one host name or IP address, with no scheme, port or list of nodes.",
    )


def unresolved_master(host: str, source: str) -> Problem:
    return Problem(
        "address",
        False,
        f"{source} gives {host!r} as the master, which does not resolve",
        "The ranks cannot meet until it does.",
        "Correct the name, or give that host's IP address.",
    )


def resolve(host: str, patience: float) -> list[str] | None:
    """None if the answer takes longer than `patience`, as with a name server that is down."""

    def ask() -> list[str]:
        try:
            return [str(e[4][0]) for e in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
        except (OSError, UnicodeError):
            return []

    try:
        return call_with_deadline("resolver", ask, patience)
    except TimeoutError:
        return None
