"""The ranks that save and load together, and the disks that they share."""

from __future__ import annotations

import json
import os
import secrets
from typing import Any

import torch
import torch.distributed as dist

from ..._base.errors import ConfigError
from ..._base.ranks import name_ranks
from ..._system.torch import states
from ..sync.barrier import device_of, gather_numbers, own_group, store_of
from . import storage

#: The most bytes in one collective, since on NCCL they pass through the GPU's memory.
_CHUNK = 1 << 25


class Team:
    """Each method is a collective of the world, on the script's thread. Alone, none waits."""

    def __init__(self) -> None:
        is_joined = own_group(None) is not None
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)
        #: For each rank, the first one that sees the same file. That one writes it.
        self.writers = [0] * self.size
        #: Tells this team from any other.
        self.token = ""

    @property
    def is_writer(self) -> bool:
        return self.writers[self.rank] == self.rank

    @property
    def is_together(self) -> bool:
        """False once the process group has been destroyed."""
        return self.size == 1 or own_group(None) is not None

    def find_writers(self, path: str) -> None:
        """Each rank leaves a mark beside `path`, and looks whose marks it sees."""
        self.token, trouble = self.share(secrets.token_hex(4))[0], ""
        marks = [storage.hidden(path, f"probe-{self.token}-{rank}") for rank in range(self.size)]
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(marks[self.rank], "x").close()
        except OSError as error:
            trouble = error.strerror or str(error)
        try:
            copying = ", and copy the checkpoint there" if os.path.exists(path) else ""
            advice = f"Choose another path{copying}"
            self.raise_together(
                trouble and f"no checkpoint can be written at {path} ({trouble}). {advice}"
            )
            self.writers = self.share(next(r for r, m in enumerate(marks) if os.path.exists(m)))
        finally:
            storage.remove(marks[self.rank])

    def raise_together(self, trouble: str) -> None:
        """Raise on every rank if any has a trouble."""
        troubles = self.share(trouble)
        if first := next(filter(None, troubles), ""):
            ranks = [rank for rank, own in enumerate(troubles) if own == first]
            where = "" if len(ranks) == self.size else f"on {name_ranks(ranks)}, "
            raise ConfigError(f"{where}{first}.")

    def meet(self, call: str, extra_seconds: float = 0.0) -> None:
        """Wait for all on the store. A collective could pair with another rank's gradients."""
        if self.size > 1:
            store = store_of(own_group(None))
            # The collectives that follow tell whether the others are still there.
            store.meet(call, store.job_timeout() + extra_seconds, on_lost_store=lambda error: None)

    def share(self, value: object) -> list[Any]:
        """Each rank's value, as JSON gives it back."""
        return [json.loads(data) for data in self.gather(json.dumps(value).encode(), True)]

    def gather(self, data: bytes, is_wanted: bool) -> list[bytes]:
        """Each rank's bytes, or nothing on a rank that does not want them."""
        if self.size == 1:
            return [data]
        world = own_group(None)
        sizes = [size for (size,) in gather_numbers([len(data)], world)]
        # The checks of training take an exchange of bytes or floats for one of weights.
        words = min(_CHUNK // self.size, max(sizes)) // 4 + 1
        parts: list[list[bytes]] = [[] for _ in sizes]
        for start in range(0, max(sizes), 4 * words):
            own = states.from_bytes(data[start : start + 4 * words], torch.int32, [words])
            own = own.to(device_of(world))
            everyones = own.new_empty(self.size, words)
            dist.all_gather(list(everyones), own, world)
            for kept, part in zip(parts, everyones.cpu() if is_wanted else ()):
                kept.append(states.bytes_of(part))
        return [b"".join(kept)[:size] for kept, size in zip(parts, sizes)] if is_wanted else []

    def send_file(self, path: str, source: int, receiver: Any) -> None:
        """Write the file of the rank `source` to `receiver`, on the ranks that have one."""
        world, is_source = own_group(None), self.rank == source
        size = self.share(os.path.getsize(path) if is_source else 0)[source]
        with open(path if is_source else os.devnull, "rb") as file:
            for start in range(0, size, _CHUNK):
                shape = [min(_CHUNK, size - start)]
                part = states.from_bytes(file.read(_CHUNK), torch.uint8, shape).to(device_of(world))
                dist.broadcast(part, source, world)
                if receiver is not None:
                    receiver.write(states.bytes_of(part.cpu()))
