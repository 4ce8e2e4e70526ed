"""Closing a gloo group's connections, as its own timeout would."""

from __future__ import annotations

import contextlib
import inspect
from datetime import timedelta
from typing import Any

import torch

#: gloo has a set of connections for each network device, and picks one by the tag.
_UNUSED_TAGS = range(2**31 - 9, 2**31 - 1)


def close(process_group: Any) -> None:
    """Every call that waits on the group raises, on this rank and on its peers.

    gloo closes all of a group's connections when one recv times out. It makes no CUDA call.
    """
    has_backends = hasattr(process_group, "_get_backend")
    backend = process_group._get_backend(torch.device("cpu")) if has_backends else process_group
    recv, buffer = inspect.unwrap(type(backend).recv), [torch.empty(1, device="cpu")]
    peers = [peer for peer in range(backend.size()) if peer != backend.rank()]
    for tag in _UNUSED_TAGS:
        for peer in peers:
            try:
                work = recv(backend, buffer, peer, tag)
            except RuntimeError:
                continue  # that peer has closed its end, which leaves the others open
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(milliseconds=1))
