"""Putting a rank's trail together, from its black box and from the script's source."""

from __future__ import annotations

import dataclasses
from typing import Iterable, Sequence

from ..._core.evidence.trail import SCRIPT, Mark, Place, Stack, Trail
from ..python import sources
from ..python.outline import function_around
from ..python.stacks import short_name, with_codes
from .blackbox import STATE_NAMES, Entry, StackLine


def build_trail(entries: Iterable[Entry], lines: Sequence[StackLine], here: Stack | None) -> Trail:
    """The trail of the calls in `entries`. `lines` is the box's table of stacks.

    The trail begins after the last call whose stack is not known.
    """
    places: dict[Place, int] = {}
    stacks: dict[Stack, int] = {}

    def index_of(stack: Stack) -> int:
        for place in stack:
            places.setdefault(place, len(places))
        return stacks.setdefault(stack, len(stacks))

    trail = Trail(here=None if here is None else index_of(here))
    for entry in entries:
        facts = entry.description
        if not (stack := stack_in(lines, facts.get("stack", 0))):
            trail.marks.clear()
            continue
        mark = Mark(facts["op"], facts["group"], index_of(stack), entry.count)
        mark.number, mark.position = entry.number, entry.position
        mark.signature, mark.meeting = facts["signature"], facts["meeting"]
        mark.state = STATE_NAMES[entry.state]
        trail.marks.append(mark)
    trail.places = list(places)
    trail.stacks = [[places[place] for place in stack] for stack in stacks]
    return trail


def stack_in(lines: Sequence[StackLine], number: int) -> Stack:
    """The stack with that number. Empty for 0, and if the table has lost one of its lines."""
    stack = []
    while number:
        if not 0 < number <= len(lines) or lines[number - 1].outer >= number:
            return ()
        number, file, line, function, owner = lines[number - 1]
        stack.append(Place(short_name(file), line, function, owner=owner))
    return tuple(reversed(stack))


def with_source(trail: Trail, started: float) -> Trail:
    """Add the script's lines and outlines, from the files not changed since the rank `started`."""
    own = [p for p in trail.places if p.owner == SCRIPT and sources.is_older(p.file, started)]
    functions = {id(found): found for found in map(function_around, own) if found}
    coded = {p: dataclasses.replace(p, code=frame.code) for p, frame in with_codes(own).items()}
    places = [coded.get(place, place) for place in trail.places]
    return dataclasses.replace(trail, places=places, functions=list(functions.values()))
