"""Opening torch's stores, and finding out where one leads."""

from __future__ import annotations

import contextlib
import gc
import inspect
import os
import socket
from datetime import timedelta
from typing import Any, Mapping

import torch.distributed as torch_distributed

from .groups import release

dist: Any = torch_distributed
_served: set[tuple[int, int]] = set()
#: The query with which a client takes back its wait at a timeout: QueryType in TCPStoreBackend.hpp.
_CANCEL_WAIT = bytes([12])
#: What a client raises if the server's answer to that query comes before its own timeout.
_CANCELLED = "Stop_waiting response is expected"


def agent_hosts(port: int, environ: Mapping[str, str]) -> bool:
    """Whether torchrun's agent already serves a store on this port."""
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return False
    # The agent listens on every interface, so another name for its host reaches it too.
    return environ.get("MASTER_PORT", "").strip() == str(port)


def tcp_store(host: str, port: int, serve: bool, timeout: timedelta, libuv: bool = True) -> Any:
    """Open a store without waiting for the other ranks. On old torch this holds the GIL."""
    accepted = dist.TCPStore.__init__.__doc__ or ""
    wanted = {"wait_for_workers": False}
    if serve:
        wanted["multi_tenant"] = True
        if not libuv or os.environ.get("USE_LIBUV") == "0":
            wanted["use_libuv"] = False
    options = {name: value for name, value in wanted.items() if name in accepted}
    if serve and (os.getpid(), port) in _served and "multi_tenant" not in options:
        gc.collect()  # garbage may still hold the last job's server, and with it the port
    store = dist.TCPStore(host, port, is_master=serve, timeout=timeout, **options)
    if serve:
        _served.add((os.getpid(), port))
    return store


def file_store(path: str, users: int | None) -> Any:
    """Open a file store. The last of `users` to close it deletes the file; with None, nobody."""
    # It will hold stacks, and torch would create it for all to read. Any error is torch's to raise.
    with contextlib.suppress(OSError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    return dist.FileStore(path, users or 1 << 30)


def memory_store() -> Any:
    if not hasattr(dist, "HashStore"):  # as on Windows
        return dist.TCPStore("127.0.0.1", 0, 1, True)
    return dist.HashStore()


def prefixed(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)


def is_store(value: object) -> bool:
    return isinstance(value, dist.Store)


def grows_with_each_call(store: Any) -> bool:
    """Whether it is a file store, which appends to its file even for `add(key, 0)`."""
    return isinstance(_innermost(store), dist.FileStore)


def second_client(store: Any, timeout: timedelta) -> Any:
    """A way to the same keys that a blocking call on `store` cannot hold up, or None."""
    inner = _innermost(store)
    if isinstance(store, dist.TCPStore):
        return tcp_store(store.host, store.port, False, timeout)
    if isinstance(inner, dist.TCPStore) and hasattr(store, "clone"):
        return store.clone()
    # File and memory stores lock per call. A TCP client has had a lock since 1.10.
    locks = "multi_tenant" in (dist.TCPStore.__init__.__doc__ or "")
    return store if locks or not isinstance(store, dist.PrefixStore) else None


def server_of(store: Any) -> Any:
    """The TCP store beneath the prefixes, where there is one in sight; otherwise `store`."""
    return _innermost(store) if isinstance(_innermost(store), dist.TCPStore) else store


def ports_of(store: Any) -> list[int]:
    """The port of a TCP store, if this torch tells it; otherwise empty."""
    port = getattr(_innermost(store), "port", None)
    return [port] if isinstance(port, int) else []


def likely_ports_of(store: Any) -> list[int]:
    """As `ports_of`, or else MASTER_PORT: old torch hides the store of the script's own group."""
    named = os.environ.get("MASTER_PORT", "")
    return ports_of(store) or ([int(named)] if named.isdecimal() else [])


def address_of(store: Any) -> tuple[str, int] | None:
    """The host and port of a TCP store, if this torch tells them; otherwise None."""
    inner = _innermost(store)
    return (inner.host, inner.port) if hasattr(inner, "port") else None


def share_server(store: Any, other: Any) -> bool:
    """Whether both lead to the same keys, under whichever prefixes. A clone does."""
    first, second = _innermost(store), _innermost(other)
    addresses = [[getattr(s, n, None) for n in ("host", "port", "path")] for s in (first, second)]
    return first is second or (any(addresses[0]) and addresses[0] == addresses[1])


def rendezvous(url: str, rank: int, world_size: int, timeout: timedelta) -> Any:
    """Meet through a handler that someone registered with torch."""
    if "rank=" in url:
        rank = world_size = -1  # torch refuses them twice
    return next(dist.rendezvous(url, rank, world_size, timeout=timeout))[0]


def rendezvous_schemes() -> list[str]:
    module = inspect.getmodule(dist.register_rendezvous_handler)
    return sorted(getattr(module, "_rendezvous_handlers", ("env", "file", "tcp")))


def _innermost(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore) and hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def cancel_wait(connection: socket.socket) -> None:
    """Make the client that waits for a key on this connection raise, and leave it usable.

    Earlier releases number their queries differently, or lack this one.
    """
    if release() >= (2, 3):
        connection.send(_CANCEL_WAIT)


def timeout_in_place_of(error: BaseException) -> Exception | None:
    """torch's error for a timeout of the store, if `error` has come of `cancel_wait`."""
    if _CANCELLED not in str(error):
        return None
    timeout: Exception = dist.DistStoreError("wait timeout: some rank has not come to this call")
    return timeout
