"""From init's arguments and the environment to who this process is and where the ranks meet."""

from __future__ import annotations

import operator
import os
from dataclasses import dataclass
from typing import Any, Collection, Mapping
from urllib.parse import parse_qsl, urlsplit

from ..._base.errors import ConfigError
from ..._base.settings import variable
from ..._system.launchers.placement import Placement, number

_NO_LAUNCHER = Placement("", None, None)


@dataclass(frozen=True)
class StoreAddress:
    """Where the ranks meet."""

    #: "tcp", "file", "memory" (a job of one), "store" (the caller's) or "url" (a custom scheme).
    kind: str
    #: The host, the path or the URL.
    address: str = ""
    port: int = 0
    libuv: bool = True
    #: The variable or argument that gave the host.
    source: str = ""

    def __str__(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{host}:{self.port}" if self.kind == "tcp" else self.address or "the given store"


@dataclass(frozen=True)
class Plan:
    """Who this process is in the job, and where it meets the others."""

    rank: int
    world_size: int
    #: None where the launcher does not say; the roll call then counts.
    local_rank: int | None
    store_address: StoreAddress
    placement: Placement


def make_plan(
    environ: Mapping[str, str],
    placement: Placement | None,
    init_method: object,
    world_size: object,
    rank: object,
    has_store: bool,
    schemes: Collection[str],
) -> Plan:
    """Settle the rank, the world size and the store. Explicit arguments win over the launcher."""
    placement = placement or _NO_LAUNCHER
    if has_store and init_method is not None:
        raise ConfigError(f"init_method={init_method!r} and store= exclude each other. Pass one.")
    url = _accepted_url(init_method, schemes)
    query = dict(parse_qsl(url.partition("?")[2]))
    my_rank, rank_source = _first(
        (_whole(rank, "rank"), "rank"),
        (number(query, "rank"), "rank"),
        (placement.rank, placement.rank_variable),
    )
    size, size_source = _first(
        (_whole(world_size, "world_size"), "world_size"),
        (number(query, "world_size"), "world_size"),
        (placement.world_size, placement.size_variable),
    )
    if size is None:
        size, size_source = number(environ, "WORLD_SIZE"), "WORLD_SIZE"
    is_alone = my_rank is None and size in (None, 1)
    if is_alone and size is None and (has_store or not url.startswith("env://")):
        given = "store=" if has_store else f"init_method={init_method!r}"
        raise ConfigError(f"{given} needs rank= and world_size=, since no launcher has set them.")
    my_rank, size = (0, 1) if is_alone else _checked(my_rank, rank_source, size, size_source)
    if has_store:
        address = StoreAddress("store")
    elif url.startswith("env://") and not is_alone:
        address = _from_variables(environ, placement, size, query)
    elif url.startswith("env://") or (size == 1 and _takes_any_port(url)):
        # A job of one needs no port, whatever MASTER_PORT a batch script has left around.
        address = StoreAddress("memory")
    else:
        address = _from_url(url, query)
    return Plan(my_rank, size, _local_rank(environ, placement, my_rank, size), address, placement)


def _accepted_url(init_method: object, schemes: Collection[str]) -> str:
    url = "env://" if init_method is None else init_method
    if isinstance(url, str) and "://" in url and url.partition("://")[0] in schemes:
        return url
    accepted = ", ".join(f"{name}://" for name in schemes)
    raise ConfigError(f"init_method={init_method!r} is not accepted. Use one of: {accepted}.")


def _takes_any_port(url: str) -> bool:
    return url.startswith("tcp://") and url.partition("?")[0].endswith(":0")


def _checked(
    rank: int | None, rank_source: str, size: int | None, size_source: str
) -> tuple[int, int]:
    """The rank and the world size, if both are known and fit each other."""
    if rank is None:
        raise ConfigError(
            f"{size_source}={size}, but this process has no rank. Start it with torchrun, srun or "
            "mpirun, set RANK, or pass rank=."
        )
    if size is None:
        raise ConfigError(
            f"{rank_source}={rank}, but the world size is unknown. Set WORLD_SIZE, or pass "
            "world_size=."
        )
    if rank >= size:
        raise ConfigError(
            f"{rank_source}={rank} does not fit {size_source}={size}. Ranks go from 0 to the "
            "world size minus one, and the world size counts the processes of all nodes."
        )
    return rank, size


def _local_rank(
    environ: Mapping[str, str], placement: Placement, rank: int, size: int
) -> int | None:
    given = number(environ, "LOCAL_RANK") if placement.local_rank is None else placement.local_rank
    # Children of mp.spawn inherit a launcher's variables, which describe their parent.
    if placement.rank is not None and (placement.rank, placement.world_size) != (rank, size):
        return None
    return given


def _first(*candidates: tuple[int | None, str]) -> tuple[int | None, str]:
    return next((c for c in candidates if c[0] is not None), (None, ""))


def _whole(value: Any, name: str) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < -1:
        raise ConfigError(
            f"{name}={value!r} is not accepted. Pass a whole number, or leave it to the launcher."
        )
    return None if value == -1 else operator.index(value)


def _from_variables(
    environ: Mapping[str, str], placement: Placement, size: int, query: Mapping[str, str]
) -> StoreAddress:
    host = variable(environ, "MASTER_ADDR") or placement.master_addr
    port = number(environ, "MASTER_PORT")
    port = placement.master_port if port is None else port
    if host and port is not None and (port or size > 1):
        return _tcp(host, port, f"MASTER_PORT={port}", query)
    if size == 1:
        return StoreAddress("memory")
    name, meaning = ("MASTER_PORT", "a free port") if host else ("MASTER_ADDR", "rank 0's host")
    hint = f" ({placement.hint})" if placement.hint else ""
    raise ConfigError(
        f"{name} is not set, so the {size} ranks cannot meet. Set it to {meaning} on every "
        f"rank{hint}, or pass init_method='tcp://HOST:PORT'."
    )


def _from_url(url: str, query: Mapping[str, str]) -> StoreAddress:
    try:
        parts = urlsplit(url)
        port = parts.port if parts.scheme == "tcp" else None
    except ValueError as error:
        raise ConfigError(
            f"init_method={url!r} is not accepted: {error}. Use tcp://HOST:PORT."
        ) from None
    if parts.scheme == "tcp":
        if not parts.hostname or port is None:
            raise ConfigError(f"init_method={url!r} is not accepted. Use tcp://HOST:PORT.")
        return _tcp(parts.hostname, port, f"init_method={url!r}", query)
    if parts.scheme != "file":
        return StoreAddress("url", url)
    # torch waits for a folder that does not exist, which another rank may be about to make.
    if not parts.path or os.path.isdir(parts.path):
        raise ConfigError(
            f"init_method={url!r} is not accepted. Use file:///PATH, naming a file in a folder "
            "that all ranks share."
        )
    return StoreAddress("file", parts.path)


def _tcp(host: str, port: int, source: str, query: Mapping[str, str]) -> StoreAddress:
    if not 0 < port < 65536:
        raise ConfigError(f"{source} is not accepted. Use a port from 1 to 65535.")
    host = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    origin = "MASTER_ADDR" if source.startswith("MASTER_PORT") else "init_method"
    return StoreAddress("tcp", host, port, query.get("use_libuv") != "0", origin)
