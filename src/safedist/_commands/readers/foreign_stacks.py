"""Stacks that another program has recorded, with the source that this machine has for them."""

from __future__ import annotations

from typing import Iterable, Sequence

from ..._base.frames import Frame
from ..._core.evidence.trail import Mark, Place, Stack, Trail
from ..._system.boxes.trails import with_source
from ..._system.python import sources, stacks


def with_code(stack: Iterable[Frame], started: float) -> list[Frame]:
    """The frames with their source lines, except from files changed since the job `started`."""
    frames = [Frame(stacks.short_name(frame.file), frame.line, frame.function) for frame in stack]
    for frame in frames:
        sources.refuse_unless_python(frame.file)
    known = stacks.with_codes({frame for frame in frames if sources.is_older(frame.file, started)})
    return [known.get(frame, frame) for frame in frames]


def trail_of(
    calls: Sequence[tuple[Mark, Sequence[Frame]]], here: Sequence[Frame], started: float
) -> Trail:
    """A rank's way through the script, from those of its calls that have a stack."""
    places: dict[Place, int] = {}
    known: dict[Stack, int] = {}

    def index_of(frames: Sequence[Frame]) -> int | None:
        stack = stacks.as_places(with_code(frames, started))
        for place in stack:
            places.setdefault(place, len(places))
        return known.setdefault(stack, len(known)) if stack else None

    trail = Trail(here=index_of(here))
    for mark, frames in calls:
        if (index := index_of(frames)) is not None:
            mark.stack = index
            trail.marks.append(mark)
    trail.places = list(places)
    trail.stacks = [[places[place] for place in stack] for stack in known]
    return with_source(trail, started)
