"""Freeing the store's port in `destroy_process_group`, as plain torch does."""

from __future__ import annotations

import contextlib
import os
import socket
import time

from .._torch import stores
from .._watchdog.sign_off import SignOff
from .connect import Connection

#: The script, or a child that it has forked, may keep the server open for good.
_CLOSING = 0.5
#: The server closes its port a moment after its connections.
_AFTER_CONNECTIONS = 0.05


def free_port(connection: Connection, sign_off: SignOff, hosts_store: bool) -> None:
    """Return once the port is free, or once it is clear that some rank still needs the store."""
    address = stores.address_of(connection.store)
    if address is None or stores.agent_hosts(address[1], os.environ):
        return
    if hosts_store:
        if sign_off.let_store_close():
            connection.store = None
        return
    # This rank may go on to bind the port, or to connect to the next job's store there. A plain
    # socket hears when the server has closed; torch's client would print a stack trace.
    connection.store = None
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        try:
            probe = stack.enter_context(socket.create_connection(address, _CLOSING))
        finally:
            has_detached = sign_off.let_store_close()
        if has_detached:
            probe.recv(1)
            time.sleep(_AFTER_CONNECTIONS)
