"""Having rank 0 open the workers' store, where torchrun's agent would share its own."""

from __future__ import annotations

import os
import socket

from torch.distributed.elastic.rendezvous import api

_NO_SHARING = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
_reserved: list[socket.socket] = []


def give_workers_their_own_store(backend: str) -> None:
    """With a shared store, a node that joins waits for an address that nobody publishes again."""
    if _NO_SHARING in os.environ:
        return
    os.environ[_NO_SHARING] = "1"
    # torch would free the port at once, and any connection could take it while rank 0 starts.
    if backend == "c10d" and hasattr(api, "get_free_port"):
        vars(api)["get_free_port"] = _reserve_port


def _reserve_port() -> int:
    """Linux hands a bound port to nobody else. While it is not listening, a store can open it."""
    while _reserved:
        _reserved.pop().close()
    holder = socket.socket()
    _reserved.append(holder)
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return int(holder.getsockname()[1])
