"""Opening the store that torch would have opened, and a client of safedist's own."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ..._base.log import log
from ..._base.store import StoreClient
from ..._system.torch import stores
from .plan import Plan, StoreAddress

#: The timeout of safedist's client. Other threads keep the deadlines, and a call that times out
#: while Python shuts down aborts the process. This much still fits the milliseconds of poll().
_NEVER = timedelta(days=20)


class UnreachableError(Exception):
    """The store cannot be reached yet."""


@dataclass
class Connection:
    """The store as torch gets it, and safedist's own client of it."""

    #: torch's store: the server, where this process serves it. None once it has been let go.
    store: Any
    client: StoreClient
    serves: bool = False
    #: False if `client` shares torch's client, so that no second thread may use it.
    is_private: bool = True


class Connector:
    """Owns the store, and its server where this process is the one to serve it.

    It connects on the roll call's thread. The script's thread takes over when that has ended.
    """

    def __init__(
        self, plan: Plan, store: Any, timeout: timedelta, previous: Connection | None
    ) -> None:
        """`previous` is this process's last connection, whose server can serve again."""
        self._plan, self._store, self._timeout = plan, store, timeout
        #: Why rank 0 could not serve the store. It then joins whoever does: that may be its twin.
        self.port_trouble = ""
        self.is_unresolved = False
        self._may_bind_again = True
        self._attempts: dict[str, Connection] = {}
        master = plan.store_address
        self.agent_hosts = master.kind == "tcp" and stores.agent_hosts(master.port, os.environ)
        self.serves = master.kind == "tcp" and plan.rank == 0 and not self.agent_hosts
        server = previous.store if self.serves and previous and previous.serves else None
        if master.port in stores.ports_of(server):
            self._store = server

    def connect(self) -> Connection:
        plan, master = self._plan, self._plan.store_address
        if master.kind == "tcp":
            return self._connect_tcp(master)
        if self._store is None:
            if master.kind == "file":
                # Another rank may be about to make it. torch would wait for that with the GIL held.
                if not os.path.isdir(os.path.dirname(master.address)):
                    raise UnreachableError("its folder does not exist")
                self._store = stores.file_store(master.address, None)
            elif master.kind == "memory":
                self._store = stores.memory_store()
            else:
                self._store = stores.rendezvous(
                    master.address, plan.rank, plan.world_size, self._timeout
                )
            self._store.set_timeout(self._timeout)
        own_store = stores.second_client(self._store, self._timeout)
        if own_store is None:
            log.warn_once(
                "store",
                "this torch cannot open a second connection to the given store, so reports "
                "will not show the ranks on other hosts",
            )
        client = _client(self._store if own_store is None else own_store)
        return Connection(self._store, client, is_private=own_store is not None)

    def for_attempt(self, roll_call: Connection, token: str) -> Connection:
        """A connection to the keys of one attempt, which no other attempt reads."""
        if token not in self._attempts:
            connection, master = roll_call, self._plan.store_address
            if master.kind == "file":
                # torch counts closed stores in the file and then deletes it, under whoever is
                # using it. That is safe only for a file that one attempt has to itself.
                store = stores.file_store(f"{master.address}.{token}", self._plan.world_size)
                store.set_timeout(self._timeout)
                connection = Connection(store, _client(store))
            client = connection.client.with_prefix(job_prefix(token))
            self._attempts[token] = dataclasses.replace(connection, client=client)
        return self._attempts[token]

    def leave_roll_call(self, roll_call: Connection, attempt: Connection) -> None:
        """The last rank to leave a roll call's file removes it, as torch would."""
        master = self._plan.store_address
        # This object lives until a garbage collection, and must not keep the server that long.
        roll_call.store = self._store = None
        self._attempts.clear()
        if master.kind == "file":
            roll_call.client.close()
            if attempt.client.add("left-roll-call") == self._plan.world_size:
                with contextlib.suppress(OSError):
                    os.unlink(master.address)

    def _connect_tcp(self, master: StoreAddress) -> Connection:
        if self.serves and self._store is None and not self.port_trouble:
            # The server connects to itself, and old torch holds the GIL for as long as that fails.
            host = master.address if _is_local(master.address) else "localhost"
            try:
                self._store = stores.tcp_store(host, master.port, True, self._timeout, master.libuv)
            except RuntimeError as error:
                self.port_trouble = str(error).partition("\n")[0]
        try:
            # A plain socket says at once what is wrong; torch's client would retry in silence.
            socket.create_connection((master.address, master.port), timeout=5).close()
            self.is_unresolved = False
            own_store = stores.tcp_store(master.address, master.port, False, self._timeout)
            own_store.set_timeout(_NEVER)
            client = _client(own_store)
            if self._store is not None:
                self._store.set_timeout(self._timeout)
                return Connection(self._store, client, serves=True)
            return Connection(
                stores.tcp_store(master.address, master.port, False, self._timeout), client
            )
        except (OSError, UnicodeError, RuntimeError) as error:
            if isinstance(error, ConnectionRefusedError) and self.serves and self._may_bind_again:
                self.port_trouble, self._may_bind_again = "", False  # its holder has gone
            self.is_unresolved = isinstance(error, socket.gaierror)
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise UnreachableError(reason) from None


def job_prefix(token: str) -> str:
    return f"safedist/{token}/"


def _client(store: Any) -> StoreClient:
    return StoreClient(store, "safedist/", stores.grows_with_each_call(store))


def _is_local(host: str) -> bool:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return False
    return True
