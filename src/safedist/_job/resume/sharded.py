"""A sharded model's checkpoint: a folder of torch.distributed.checkpoint, on a shared disk.

torch keeps one copy of each name. That is wrong for the stages of a pipeline or a rank's own
experts, so what differs between its holders lies under `by_rank` and the number of its owner.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Mapping

import torch

from ..._base.errors import ConfigError
from ..._system.torch import shards, states
from ..._system.torch.shards import Path, SavedTensor
from . import contents, storage
from .contents import BY_RANK
from .kept import Kept, check_fit, refuse, refuse_size, shapes_in
from .team import Team


def check_support(kept: Kept, team: Team, path: str) -> None:
    if not shards.can_save():
        raise ConfigError(f"{kept.sharded[0]} is sharded, and resume needs torch 2.3 for that.")
    if len(set(team.writers)) > 1:
        raise ConfigError(
            f"{kept.sharded[0]} is sharded, but not all ranks see the same {path}. Choose a path "
            "on a disk that all nodes share."
        )
    _model_of_each(kept)


def write_shards(draft: str, kept: Kept, team: Team) -> None:
    """Every rank calls it. Raises RefusedError on every rank."""
    leaves = _leaves_to_write(kept, team)
    try:
        shards.save(leaves, draft)
    except OSError as error:
        raise storage.RefusedError(str(error)) from None


def load(folder: str, kept: Kept, team: Team, size_then: int) -> set[str]:
    """Each object gets all that was saved of it and no more. Returns the folder's objects."""
    saved, models = shards.leaves_in(folder), _model_of_each(kept)
    of_any_rank = {path[2:] if path[0] == BY_RANK else path for path in saved}
    in_folder = {str(path[0]) for path in of_any_rank}
    present, sources, targets = {}, {}, {}
    for name, model in models.items():
        if name not in in_folder:
            refuse(name, folder, "The folder has no state of that name")
        if name in kept.optimizers:
            with_state = (path[2] for path in of_any_rank if path[:2] == (name, "state"))
            shards.fill_state(model, kept.objects[name], with_state)
        present[name] = shards.state_of(model, kept.objects[name])
        leaves = shards.leaves_of(present[name], (name,))
        sources[name] = {path: path for path in saved if path[0] == name}
        if size_then == team.size:
            sources[name].update(_own_sources(name, saved, leaves, team.rank))
        elif not sources[name]:
            refuse_size(name, folder, size_then, team.size)
        found = {path: saved[source] for path, source in sources[name].items()}
        _check_fit(name, found, leaves, folder, is_model=name in kept.modules)
        targets.update({sources[name][p]: _target(was, leaves.get(p)) for p, was in found.items()})
    loaded = shards.load(targets, folder)
    for name, model in models.items():
        leaves = {path[1:]: loaded[source] for path, source in sources[name].items()}
        state = shards.state_from(leaves, present[name])
        if name in kept.optimizers:
            state = _in_present_order(name, state, present[name], folder)
        else:
            present[name].update(state)  # it has the versions of the layers, and empty values
            state = present[name]
        with kept.loading(name, folder):
            shards.set_state(model, kept.objects[name], state)
    return in_folder


def _leaves_to_write(kept: Kept, team: Team) -> dict[Path, Any]:
    """An object's buffers are judged apart, so that they do not tie it to one size of the world."""
    sections: dict[str, dict[Path, Any]] = defaultdict(dict)
    for name, model in _model_of_each(kept).items():
        buffers = shards.buffer_names(model) if name in kept.modules else set()
        state = shards.state_of(model, kept.objects[name])
        for path, leaf in shards.leaves_of(state, (name,)).items():
            is_extra = str(path[1]).endswith("_extra_state")
            is_buffer = (path[1] in buffers or is_extra) and not shards.is_distributed(leaf)
            sections[f"{name} buffers" if is_buffer else name][path] = leaf
    differing, written = _differing(sections, team), {}
    for section, leaves in sections.items():
        for path, leaf in leaves.items():
            if section in differing or path[0] in differing:
                written[(BY_RANK, str(shards.part_of(leaf, team.rank).owner), *path)] = leaf
            if path[0] not in differing and (team.rank == 0 or shards.is_distributed(leaf)):
                written[path] = leaf
    return written


def _differing(sections: Mapping[str, Mapping[Path, Any]], team: Team) -> set[str]:
    """The sections in which the ranks have other leaves, or replicas that are not equal."""
    own = {name: _digests(leaves, team) for name, leaves in sections.items()}
    everyones, differing = team.share(own), set()
    for name in sections:
        digests = {pair for theirs in everyones for pair in theirs.get(name, {"": None}).items()}
        if len(digests) > len(dict(digests)):
            differing.add(name)
    return differing


def _digests(leaves: Mapping[Path, Any], team: Team) -> dict[str, int]:
    """By place. The place "" is every rank's, and a leaf that all have between them needs none."""
    places: dict[str, list[Any]] = defaultdict(list, {"": [sorted(map(str, leaves))]})
    for path in sorted(leaves, key=str):
        part = shards.part_of(leaves[path], team.rank)
        if part.holders < team.size:
            places[part.place].append(part.local)
    return {place: contents.digest(parts) for place, parts in places.items()}


def _own_sources(
    name: str, saved: Mapping[Path, Any], leaves: Mapping[Path, Any], rank: int
) -> dict[Path, Path]:
    """For the paths of an object's leaves, where the folder has those of this rank."""
    owners = {path: shards.part_of(leaf, rank).owner for path, leaf in leaves.items()}
    owned = (path for path in saved if path[0] == BY_RANK and path[2] == name)
    return {path[2:]: path for path in owned if path[1] == str(owners.get(path[2:], rank))}


def _check_fit(
    name: str, found: Mapping[Path, Any], leaves: Mapping[Path, Any], folder: str, is_model: bool
) -> None:
    """An optimizer has no state for a parameter that never had a gradient, so some may lack."""
    saved = {_shown(path): was for path, was in found.items() if was and (is_model or was.shape)}
    present = shapes_in({_shown(path): leaf for path, leaf in leaves.items()})
    check_fit(name, saved, {k: t for k, t in present.items() if is_model or k in saved}, folder)


def _shown(path: Path) -> str:
    return ".".join(map(str, path[1:]))


def _target(was: SavedTensor | None, present: Any) -> Any:
    if was is None:
        return None
    return present if isinstance(present, torch.Tensor) else torch.empty((), dtype=was.dtype)


def _in_present_order(name: str, state: Any, present: Any, folder: str) -> Any:
    """An optimizer pairs the saved parameters with its own by their order."""
    saved, groups = state.get("param_groups", []), present["param_groups"]
    if [sorted(own["params"]) for own in saved] != [sorted(own["params"]) for own in groups]:
        refuse(name, folder, "Its groups have other parameters")
    in_order = [{**was, "params": now["params"]} for was, now in zip(saved, groups)]
    return {"state": {}, **state, "param_groups": in_order}


def _model_of_each(kept: Kept) -> dict[str, Any]:
    """For each sharded object, the kept model that has its parameters and names them."""
    found = {}
    for name in kept.sharded:
        wanted = set(map(id, states.parameters_of(kept.objects[name])))
        models = [kept.objects[name]] if name in kept.modules else kept.modules.values()
        found[name] = next((m for m in models if wanted <= set(map(id, m.parameters()))), None)
        if found[name] is None:
            raise ConfigError(
                f"the parameters of {name} are sharded, and lie in no single model that resume "
                "has got. Pass a model that has them all, such as a ModuleDict."
            )
    return found
