"""torch.distributed.checkpoint: writing and reading its folders, and the errors it passes on."""

from __future__ import annotations

import traceback
from importlib import import_module
from typing import Any, Mapping, Tuple, Union

from . import groups

_PACKAGE = "torch.distributed.checkpoint"

#: Where a tensor lies in a nested state: keys as text, and places in lists.
Path = Tuple[Union[str, int], ...]


def passes_on(error: BaseException | None) -> bool:
    """Whether it is the exception that carries those of all ranks. It is no `Exception`."""
    return type(error).__name__ == "CheckpointException"


def failures_in(error: BaseException) -> dict[int, BaseException]:
    """By rank, the exceptions that `error` passes on. Their group must still exist."""
    if not passes_on(error):
        return {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        wrapper = frame.f_locals.get("self") if "/checkpoint/" in frame.f_code.co_filename else None
        if type(wrapper).__name__ == "_DistWrapper" and vars(wrapper)["use_dist"]:
            members = groups.members_of(vars(wrapper)["group"] or groups.world())
            return {members[n]: failure for n, (failure, _) in vars(error)["_failures"].items()}
    return {}


def can_save() -> bool:
    return groups.release() >= (2, 3)


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def save(tensors: Mapping[Path, Any], folder: str) -> None:
    """Raises OSError on every rank if any could not write."""
    api: Any = import_module(_PACKAGE)
    by_key = {key_of(path): tensor for path, tensor in tensors.items()}

    # With the paths, torch's tools can put the folder together as a nested state.
    class Planner(api.DefaultSavePlanner):  # type: ignore[misc]
        def create_local_plan(self) -> Any:
            self.mappings = {key_of(path): path for path in tensors}
            return super().create_local_plan()

    class Writer(api.FileSystemWriter):  # type: ignore[misc]
        def write_data(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().write_data(*args, **kwargs)
            except RuntimeError as error:
                # torch hides a full disk behind a failed check of its own.
                raise error.__context__ or error from None

    try:
        api.save(by_key, storage_writer=Writer(folder), planner=Planner())
    except api.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(getattr(cause, "strerror", None) or str(cause).partition("\n")[0]) from None


def load(by_key: dict[str, Any], folder: str) -> None:
    """Fill the tensors in place."""
    api: Any = import_module(_PACKAGE)

    # `load` itself wants the same keys on every rank.
    class Planner(api.DefaultLoadPlanner):  # type: ignore[misc]
        def set_up_planner(self, _: object, *args: Any, **kwargs: Any) -> None:
            super().set_up_planner(by_key, *args, **kwargs)

    api.load({}, storage_reader=api.FileSystemReader(folder), planner=Planner())
