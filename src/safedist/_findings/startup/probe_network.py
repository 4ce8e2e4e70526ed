"""Checks of the network: this host's interfaces, those that variables name, and the master."""

from __future__ import annotations

import ctypes
import ipaddress
import re
import socket
import sys
from typing import Collection, Dict, Iterator, List, Mapping

from ..._base.background import call_with_deadline
from .checkin import Problem
from .probe_variables import nccl_setting

#: The addresses of each interface that has one.
Interfaces = Dict[str, List[str]]
# Where the address lies in a sockaddr, and its length.
_LAYOUTS: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}

_HOST_NAME = re.compile(r"[\w.-]+|[0-9A-Fa-f:.]*:[0-9A-Fa-f:.]*:[0-9A-Fa-f:.]*(%[\w.-]+)?")
_RESOLVER_PATIENCE = 2.0
_NO_DEVICE = "The backend cannot open a connection without it."


class _IfAddrs(ctypes.Structure):
    """The start of C's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def list_interfaces() -> Interfaces | None:
    """The interfaces as getifaddrs gives them, which both backends ask. None if it fails."""
    libc, head = ctypes.CDLL(None), ctypes.c_void_p()
    if not sys.platform.startswith("linux") or libc.getifaddrs(ctypes.byref(head)) != 0:
        return None
    found: Interfaces = {}
    pointer = head.value
    while pointer:
        entry = _IfAddrs.from_address(pointer)
        family = entry.address and ctypes.c_ushort.from_address(entry.address).value
        if family in _LAYOUTS:
            offset, size = _LAYOUTS[family]
            address = socket.inet_ntop(family, ctypes.string_at(entry.address + offset, size))
            found.setdefault(entry.name.decode(errors="replace"), []).append(address)
        pointer = entry.next
    libc.freeifaddrs(head)
    return found


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.partition("%")[0]).is_loopback
    except ValueError:
        return address == "localhost"


def outward_interfaces(interfaces: Interfaces) -> list[str]:
    return [name for name, addresses in interfaces.items() if not any(map(is_loopback, addresses))]


def _describe(interfaces: Interfaces) -> str:
    return ", ".join(f"{name} ({found[0]})" for name, found in list(interfaces.items())[:8])


def named_for_gloo(environ: Mapping[str, str]) -> list[str]:
    """The interfaces in GLOO_SOCKET_IFNAME.

    torch takes the value as it is, ignores a single character, and allows a last comma.
    """
    value = environ.get("GLOO_SOCKET_IFNAME", "")
    return (value[:-1] if value.endswith(",") else value).split(",") if len(value) > 1 else []


def chosen_by_nccl(value: str, interfaces: Interfaces) -> list[str] | None:
    """The interfaces that this NCCL_SOCKET_IFNAME picks, or None if NCCL ignores it.

    The value is a list of prefixes. "=" before it asks for whole names, and "^" for all the others.
    """
    if len(value) <= 1:
        return None
    excludes = value.startswith("^")
    is_exact = value[excludes:].startswith("=")
    words = [word.partition(":")[0] for word in value[excludes + is_exact :].split(",")]
    words = [word for word in words if word]

    def is_listed(name: str) -> bool:
        return not words or any(name == w if is_exact else name.startswith(w) for w in words)

    return [name for name in interfaces if is_listed(name) != excludes]


def route_to(address: str, interfaces: Interfaces) -> str:
    """The interface through which the kernel would reach `address`. No packet is sent."""
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            own = probe.getsockname()[0].partition("%")[0]
    except OSError:
        return ""
    return next((name for name, addresses in interfaces.items() if own in addresses), "")


def missing_interfaces(
    environ: Mapping[str, str], backends: Collection[str], interfaces: Interfaces
) -> Iterator[Problem]:
    has = f"this host has {_describe(interfaces)}"
    name = "GLOO_SOCKET_IFNAME"
    missing = [word for word in named_for_gloo(environ) if word not in interfaces]
    if missing:
        yield Problem(
            "interface",
            "gloo" in backends and _gloo_uses_sockets(environ),
            f"{name}={environ[name]!r} names {missing[0]!r}, which is no interface with an address",
            _NO_DEVICE if "gloo" in backends else "Any gloo group that the job makes will fail.",
            f"Set it to one that exists, with no spaces or quotes in the value: {has}.",
        )
    value, source = nccl_setting(environ, "NCCL_SOCKET_IFNAME")
    if "nccl" in backends and chosen_by_nccl(value, interfaces) == []:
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
    """A problem if this rank would give the others a loopback address.

    It is `certain` if the job fails as soon as a second host has it too. `master` is an address of
    the store's host, or empty.
    """
    outward = outward_interfaces(interfaces)
    if "gloo" in backends:
        variable, chosen = "GLOO_SOCKET_IFNAME", named_for_gloo(environ)
        found = f"{variable}={environ.get(variable)!r} is the loopback interface"
        if not chosen:
            host = socket.gethostname()
            addresses = resolve(host, 0.05)
            if addresses is None or (addresses and not is_loopback(addresses[0])):
                return None
            result = f"resolves to {addresses[0]}" if addresses else "does not resolve"
            found = f"the host name {host!r} {result}, so gloo listens on loopback"
        elif not all(name in interfaces and name not in outward for name in chosen):
            return None
    else:
        variable = "NCCL_SOCKET_IFNAME"
        value, source = nccl_setting(environ, variable)
        chosen = chosen_by_nccl(value, interfaces) or []
        if "nccl" not in backends or not chosen or chosen[0] in outward:
            return None
        found = f"{variable}={value!r}{source} picks the loopback interface"
    route = route_to(master, interfaces) if master else ""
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
    """A problem if `host` can never resolve. A valid name may yet appear, as a pod's does."""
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
    """The addresses of `host`. None after `patience` seconds, as when a name server is down."""

    def ask() -> list[str]:
        try:
            return [str(e[4][0]) for e in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
        except (OSError, UnicodeError):
            return []

    try:
        return call_with_deadline("resolver", ask, patience)
    except TimeoutError:
        return None
