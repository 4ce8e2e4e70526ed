"""Finding the newest whole checkpoint on any node, and loading it on every rank."""

from __future__ import annotations

import io
import os
import pickle
from typing import Any

from ..._base.errors import ConfigError
from ..._base.log import log
from ..._system.torch import states
from . import contents, generators, sharded, storage, sums
from .contents import AS_OF, BY_RANK, RANDOM, STEP, WRITERS
from .kept import NOT_PLAIN, Kept, refuse, refuse_size
from .team import Team

RESUME = "safedist.resume"
#: The bytes in a second that a slow disk is given time for.
SLOW_DISK = 10e6


def load_newest(path: str, kept: Kept, team: Team, differing: list[str]) -> tuple[str, int]:
    """Returns the file and its step, or "" and 0. `differing` are so by rank before the load."""
    found = _find(path, kept, team)
    team.meet(RESUME, kept.size() / SLOW_DISK)
    everyones = [storage.Found(*own) for own in team.share(found)]
    source = max(
        range(team.size), key=lambda rank: (bool(everyones[rank].file), everyones[rank].step)
    )
    file = everyones[source].file
    if not file:
        if damaged := [pair for own in everyones for pair in own.damaged]:
            raise ConfigError(
                f"{damaged[0][0]} is damaged or no checkpoint ({damaged[0][1]}), and there is none "
                "before it. Put a good copy there, or move it away to begin at step 0."
            )
        return "", 0
    content = _read(file, source, team)
    _restore(content, file, kept, team, differing)
    step = content[STEP]
    for name, reason in found.damaged if team.is_writer else ():
        moved = storage.set_aside(name, path, f"{name}.damaged")
        log.warning("damaged", f"{name} is damaged ({reason}), and is now {moved}")
    # A person has put an earlier checkpoint in place. The later one would refuse every save.
    if team.is_writer and (later := storage.step_in(previous := storage.previous_of(path))) > step:
        moved = storage.set_aside(previous, path, f"{path}.step-{later}")
        log.warning("resume", f"{previous} is of the later step {later}, and is now {moved}")
    return file, step


def _find(path: str, kept: Kept, team: Team) -> storage.Found:
    """What this rank's disk has. Only one rank looks at each disk."""
    wanted = "folder" if kept.sharded else "file"
    for name in filter(os.path.exists, (path, storage.previous_of(path))):
        if os.path.isdir(name) != bool(kept.sharded):
            raise ConfigError(
                f"{name} is no {wanted}, as the checkpoint of a model that is "
                f"{'' if kept.sharded else 'not '}sharded is. Choose another path."
            )
    if kept.sharded and (os.path.ismount(path) or f"{os.getcwd()}/".startswith(f"{path}/")):
        raise ConfigError(
            f"{path} is a mount or holds the working directory, and each save would move it. Give "
            f"the checkpoint a folder of its own, such as {os.path.join(path, 'last')}."
        )
    if team.is_writer:
        storage.tidy_up(path)
    if kept.sharded:
        return storage.find(path, lambda folder: sums.check(folder, team))
    return storage.find(path, storage.check_file) if team.is_writer else storage.Found("", -1, [])


def _read(file: str, source: int, team: Team) -> dict[str, Any]:
    sees_file = team.writers[team.rank] == team.writers[source]
    received = None if sees_file else io.BytesIO()
    if len(set(team.writers)) > 1:
        team.send_file(file, source, received)
    try:
        if received is not None:
            received.seek(0)
        name = os.path.join(file, storage.REST) if os.path.isdir(file) else file
        content = states.load(received or name)
    except pickle.UnpicklingError as error:
        raise ConfigError(f"{file} holds an object that is not plain. {NOT_PLAIN}.") from error
    if not isinstance(content, dict) or type(content.get(STEP)) is not int or content[STEP] < 0:
        raise ConfigError(
            f"{file} is no checkpoint of safedist's: it has no step. Choose another path. To begin "
            "from its weights, load them before the call of resume."
        )
    return content


def _restore(
    content: dict[str, Any], file: str, kept: Kept, team: Team, differing: list[str]
) -> None:
    by_rank, saved = content.get(BY_RANK, []), dict(content)
    own = by_rank[team.rank] if len(by_rank) == team.size else {}
    afresh = _without_own_state(content, file, kept, team, differing)
    saved.update(own)
    if missing := [name for name in kept.objects if name not in (*saved, *afresh)]:
        refuse(missing[0], file, "The file has no state of that name")
    if kept.sharded:
        sharded.load(file, kept, saved)
    for name in (name for name in kept.objects if name not in (*kept.sharded, *afresh)):
        kept.load(name, saved[name], file)
    older = sorted(own.keys() - {AS_OF, RANDOM, WRITERS})
    if older and own.get(AS_OF, content[STEP]) != content[STEP] and team.rank == 0:
        message = (
            f"the state of {', '.join(older)} is that of step {own[AS_OF]}, since it differs by "
            "rank and not every rank's could be saved"
        )
        log.warning("resume", message)
    if RANDOM in own:
        generators.restore(own[RANDOM])
    known = {name for names in team.share(list(kept.objects)) for name in names}
    if team.rank == 0 and (unused := content.keys() - known - {STEP, BY_RANK, sums.SUMS}):
        names = ", ".join(sorted(map(str, unused)))
        log.warning("resume", f"{file} also has {names}, which later checkpoints will lack")


def _without_own_state(
    content: dict[str, Any], file: str, kept: Kept, team: Team, differing: list[str]
) -> list[str]:
    """Tells of the objects that cannot get each rank's own state. Returns those that get none.

    Weights get the writer's. But with one rank's position in its data, all might read the same.
    """
    by_rank = content.get(BY_RANK, [])
    only_writers = by_rank[0].get(WRITERS, []) if by_rank else []
    reasons = dict.fromkeys(only_writers, f"{file} was saved without the other ranks")
    sizes = f"the checkpoint is of {len(by_rank)}, and this job has {team.size}"
    for name in kept.objects if len(by_rank) != team.size else ():
        was_owned = sum(name in own for own in by_rank) > 1
        if (was_owned and name not in kept.others) or contents.has_shards(content.get(name)):
            refuse_size(name, file, len(by_rank), team.size)
        if was_owned or (name in differing and not contents.has_weights(content.get(name))):
            reasons[name] = sizes
    afresh = [name for name in reasons if not contents.has_weights(content.get(name))]
    for name, reason in reasons.items() if team.rank == 0 else ():
        outcome = "begins anew" if name in afresh else "is the writer's on every rank"
        log.warning("resume", f"{name} {outcome}: each rank has its own, but {reason}")
    return afresh
