"""A sharded model's checkpoint: a folder of torch.distributed.checkpoint, on a shared disk.

torch keeps one copy of each name. That is wrong for the stages of a pipeline or a rank's own
experts, so a tensor that differs between its holders lies under `by_rank` and its owner's number.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Mapping, NamedTuple

from ..._base.errors import ConfigError
from ..._system.torch import checkpoints, sharded_states, shards, states
from ..._system.torch.checkpoints import Path
from . import contents, outlines, storage
from .contents import BY_RANK
from .kept import Kept, check_fit, refuse, shapes_in
from .team import Team


class Split(NamedTuple):
    """This rank's sharded objects, ready to be saved."""

    #: The outline of each object, and of each section that differs by rank.
    whole: dict[str, Any]
    own: dict[str, Any]
    tensors: dict[Path, Any]


def check_support(kept: Kept, team: Team, path: str) -> None:
    if not checkpoints.can_save():
        raise ConfigError(f"{kept.sharded[0]} is sharded, and resume needs torch 2.3 for that.")
    if len(set(team.writers)) > 1:
        raise ConfigError(
            f"{kept.sharded[0]} is sharded, but not all ranks see the same {path}. Choose a path "
            "on a disk that all nodes share."
        )
    _model_of_each(kept)


def split(kept: Kept, team: Team) -> Split:
    """Every rank calls it."""
    sections = _sections(kept)
    differing, found = _differing(sections, team), Split({}, {}, {})

    def outline(section: str, name: str, is_own: bool) -> Any:
        def note(path: Path, tensor: Any) -> Any:
            if is_own:
                path = (BY_RANK, str(shards.part_of(tensor, team.rank).owner), *path)
            if is_own or team.rank == 0 or shards.is_distributed(tensor):
                found.tensors[path] = tensor
            return outlines.note_of(tensor, path)

        return contents.on_host(outlines.replaced(sections[section], (name,), note))

    for name in kept.sharded:
        is_own, buffers = name in differing, _buffers_of(name)
        found.whole[name] = {**outline(name, name, is_own), **outline(buffers, name, is_own)}
        if is_own:
            found.own[name] = found.whole[name]
        elif buffers in differing:
            found.own[buffers] = outline(buffers, name, is_own=True)
    return found


def write_tensors(tensors: Mapping[Path, Any], draft: str) -> None:
    """Every rank calls it. Raises RefusedError on every rank."""
    try:
        checkpoints.save(tensors, draft)
    except OSError as error:
        raise storage.RefusedError(str(error)) from None


def load(folder: str, kept: Kept, saved: Mapping[str, Any]) -> None:
    """Every rank calls it. `saved` has this rank's outlines."""
    models, loaded = _model_of_each(kept), {}
    tensors: dict[str, Any] = {}
    for name in sorted(models, key=kept.optimizers.__contains__):  # a model's diff says more
        outline = {**saved[name], **saved.get(_buffers_of(name), {})}
        if name in kept.modules:
            loaded[name] = _empty_model_state(name, models[name], outline, tensors, folder)
        else:
            loaded[name] = _empty_optimizer_state(
                name, models[name], kept, outline, tensors, folder
            )
    checkpoints.load(tensors, folder)
    for name, state in loaded.items():
        with kept.loading(name, folder):
            if name in kept.modules:
                sharded_states.set_model_state(models[name], state)
            else:
                sharded_states.set_optimizer_state(models[name], kept.objects[name], state)


def _buffers_of(name: str) -> str:
    """Buffers are a section of their own, so that they tie no model to one size of the world."""
    return f"{name}'s buffers"


def _sections(kept: Kept) -> dict[str, dict[str, Any]]:
    sections = {}
    for name, model in _model_of_each(kept).items():
        if name in kept.modules:
            state, buffers = sharded_states.model_state(model), sharded_states.buffer_names(model)
        else:
            state, buffers = sharded_states.optimizer_state(model, kept.objects[name]), set()
        state = outlines.replaced(state, (), lambda _, tensor: shards.settled(tensor))
        apart = {key for key in state if key in buffers or sharded_states.is_extra_state(key)}
        sections[name] = {key: value for key, value in state.items() if key not in apart}
        sections[_buffers_of(name)] = {key: value for key, value in state.items() if key in apart}
    return sections


def _differing(sections: Mapping[str, Any], team: Team) -> set[str]:
    """The sections of which the ranks have other outlines, or replicas that are not equal."""
    everyones = team.share({name: _digests(state, team) for name, state in sections.items()})
    differing = set()
    for name in sections:
        digests = {pair for theirs in everyones for pair in theirs.get(name, {"": None}).items()}
        if len(digests) > len(dict(digests)):
            differing.add(name)
    return differing


def _digests(state: Any, team: Team) -> dict[str, int]:
    """By place. The place "" is every rank's. A tensor that all have between them needs none."""
    places: dict[str, dict[str, Any]] = defaultdict(dict)

    def take(path: Path, tensor: Any) -> list[int]:
        if (part := shards.part_of(tensor, team.rank)).holders < team.size:
            places[part.place][checkpoints.key_of(path)] = part.local
        return list(tensor.shape)

    rest = outlines.replaced(state, (), take)
    places[""][""] = rest
    return {place: contents.digest(_in_order(parts)) for place, parts in places.items()}


def _in_order(state: Any) -> Any:
    """An optimizer's state is in the order of the first gradients, which may differ by rank."""
    if not isinstance(state, Mapping):
        return state
    return {key: _in_order(state[key]) for key in sorted(state, key=str)}


def _empty_model_state(
    name: str, model: Any, outline: Mapping[str, Any], tensors: dict[str, Any], folder: str
) -> Any:
    """A layer's extra state may have any form, so only the other tensors must fit."""
    present = _without_extras(sharded_states.model_state(model))
    notes = {key: note for key, note in _without_extras(outline).items() if outlines.is_note(note)}
    saved = {key: outlines.stand_in(note) for key, note in notes.items()}
    check_fit(name, saved, shapes_in(present), folder)
    return outlines.with_empty_tensors(
        outline, lambda path: present.get(str(path[0])), tensors, may_reuse=True
    )


def _without_extras(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not sharded_states.is_extra_state(key)}


def _empty_optimizer_state(
    name: str, model: Any, kept: Kept, outline: Any, tensors: dict[str, Any], folder: str
) -> Any:
    saved = outline.get("param_groups", [])
    groups = sharded_states.optimizer_state(model, kept.objects[name])["param_groups"]
    if [sorted(own["params"]) for own in saved] != [sorted(own["params"]) for own in groups]:
        refuse(name, folder, "Its groups have other parameters")
    # An optimizer pairs the saved parameters with its own by their order.
    in_order = [{**was, "params": now["params"]} for was, now in zip(saved, groups)]
    parameters = sharded_states.parameters_by_name(model)

    def parameter_of(path: Path) -> Any:
        return parameters.get(str(path[1])) if path[1:] else None

    outline = {**outline, "param_groups": in_order}
    return outlines.with_empty_tensors(outline, parameter_of, tensors, may_reuse=False)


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
