"""Which states differ by rank, so that no rank is ever silently given another's."""

from __future__ import annotations

from typing import Any, Collection, Mapping

from ..._system.torch import states
from . import contents, generators
from .contents import AS_OF, CHANGED, RANDOM
from .kept import Copies, Kept
from .likeness import Likeness
from .marks import Mark, light_states, with_tensors
from .team import Team


class Ownership:
    """Owns what the ranks have last compared. A rank that saves alone has nothing newer."""

    def __init__(self, kept: Kept, team: Team, likeness: Likeness | None) -> None:
        """There is no `likeness` in a job of one rank, or in one that safedist does not watch."""
        self._kept, self._team, self._likeness = kept, team, likeness
        self._differing: list[str] = []
        #: The objects that are None on every other rank, as an EMA model often is.
        self._only_here: set[str] = set()
        #: A step, and each rank's small states at it.
        self._step = 0
        self._gathered: list[bytes] = []

    def compare(self, names: Collection[str]) -> list[str]:
        """Every rank calls it. Returns those of the objects that are not the same on all."""
        everyones = self._team.share({name: self._kept.digest_of(name) for name in names})
        known = dict.fromkeys(name for own in everyones for name in own)
        self._differing = [name for name in known if len({own.get(name) for own in everyones}) > 1]
        self._only_here = {name for name in names if sum(name in own for own in everyones) == 1}
        return self._differing

    def remember(self, step: int) -> None:
        """Every rank calls it, and keeps all ranks' small states."""
        own = light_states(self._kept, generators.Generators())[1]
        self._step, self._gathered = step, self._team.gather(contents.to_bytes(as_saved(own)), True)

    def lost_without_others(self) -> list[str]:
        """The objects that differ by rank, and are too large for one rank to have the others'."""
        small = contents.from_own_bytes(self._gathered[self._team.rank])
        differing = set(self._differing) - small.keys() - self._only_here
        for name, found in self._likeness.latest.copy().items() if self._likeness else ():
            if found.step > self._step:
                differing = differing | {name} if found.parts is None else differing - {name}
        return sorted(differing)

    def why_not_alone(self) -> str:
        lost = self.lost_without_others()
        return f"each rank has its own {', '.join(lost)}" if lost else ""

    def why_not_changed_alike(self, by_rank: Mapping[int, Any]) -> str:
        """From some ranks' own states at one step, as when only one has begun to update its EMA."""
        changed = [set(own[CHANGED]) - self._only_here for own in by_rank.values()]
        differing = sorted(set.union(*changed) - set.intersection(*changed)) if changed else []
        return f"each rank may have its own {', '.join(differing)}" if differing else ""

    def compare_in_background(self, mark: Mark) -> None:
        """Every rank calls it at the same steps. It waits for nothing."""
        if self._likeness is not None:
            parts = {name: self._kept.compared_part(name) for name in self._in_doubt(mark)}
            self._likeness.compare(mark.step, parts)

    def why_not_for_all(self, mark: Mark, copies: Copies) -> str:
        """Why this rank's copy of the state at a mark may not stand for every rank's, or ""."""
        if self._likeness is None:
            return ""
        parts = {n: self._kept.compared_part(n, copies) for n in self._in_doubt(mark)}
        return self._likeness.why_not_shared(parts)

    def _in_doubt(self, mark: Mark) -> list[str]:
        """The objects that die with another rank, and that DDP does not keep equal.

        A scaler follows the averaged gradients, and reading its state would wait for the GPU.
        """
        kept = self._kept
        safe = {*mark.portable, *self._only_here}
        names = (name for name in (*kept.modules, *kept.others) if name not in safe)
        return [n for n in names if kept.may_differ(n) and not states.is_scaler(kept.objects[n])]

    def by_rank(self, latest: dict[int, dict[str, Any]]) -> list[dict[str, Any]]:
        """For each rank, its generators and what differs by rank.

        If `latest` lacks a rank, all get the remembered ones: loaders at different positions would
        end their epochs at different steps.
        """
        found = [latest[rank] for rank in sorted(latest)]
        differing = _differing(found)
        if len(found) < self._team.size:
            found = [{**contents.from_own_bytes(own), AS_OF: self._step} for own in self._gathered]
            differing |= _differing(found)
        wanted = {*differing, RANDOM, AS_OF} - self._only_here
        return [{name: own[name] for name in own if name in wanted} for own in found]


def as_saved(own: dict[str, Any]) -> dict[str, Any]:
    """From a rank's small states as a mark has them."""
    return {**contents.on_host(with_tensors(own, {})), RANDOM: generators.as_saved(own[RANDOM])}


def _differing(by_rank: list[dict[str, Any]]) -> set[str]:
    names = {name for own in by_rank for name in own} - {CHANGED}
    return {n for n in names if len({contents.digest(own.get(n)) for own in by_rank}) > 1}
