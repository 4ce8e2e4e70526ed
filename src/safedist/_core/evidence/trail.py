"""The way that one rank has taken through the script: its latest calls, and the code around."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import List, Optional, Tuple

from ..._base.frames import Frame

# Whose code a place is in. THREAD stands in for the start of any thread but the main one.
SCRIPT, PACKAGE, TORCH, THREAD = "script", "package", "torch", "thread"

# The kinds of statement. The comment names its arms.
IF = "if"  # the body and the `else`, or the cases of a `match`
FOR, WHILE, FOREVER = "for", "while", "while True"  # the body and the `else`
LOOPS = (FOR, WHILE, FOREVER)
TRY = "try"  # the body, the `else`, the `finally`, and then the handlers
WITH = "with"  # the body
PLAIN = "plain"
#: A plain statement with a condition or a comprehension in it.
INLINE_IF, INLINE_LOOP = "inline if", "inline loop"
BREAK, CONTINUE, RETURN, RAISE, EXIT = "break", "continue", "return", "raise", "exit"

#: The method that Python calls whenever it frees an object.
FINALIZER = "__del__"


@dataclass(frozen=True)
class Place(Frame):
    """A line of a stack."""

    owner: str = SCRIPT

    def names(self, function: str) -> bool:
        """Whether this line's text has that name in it."""
        return function in re.findall(r"\w+", self.code)


#: The lines that lead to a call, outermost first.
Stack = Tuple[Place, ...]


@dataclass
class Statement:
    """As much of a statement as decides where the script goes next."""

    kind: str
    line: int
    #: The last line of its head, which is all of a plain statement, and the last of its arms.
    head_end: int
    end: int
    #: For a statement that chooses: its first line's text. For a `try`, its first handler's too.
    code: str = ""
    #: Whether its condition names the rank.
    tests_rank: bool = False
    #: Whether that condition may hold on every rank but the first, as `rank != 0` does.
    excludes_first_rank: bool = False
    #: Whether it is a loop over literals, and so has one length on every rank.
    is_fixed: bool = False
    #: Whether it is a condition or a `while` whose head calls nothing.
    has_plain_test: bool = False
    #: For an inline condition or loop: the names of the functions that it calls in any case.
    always_calls: List[str] = field(default_factory=list)
    #: If one of those may be a model, whose name no stack shows: the names of the other calls.
    optional_calls: List[str] = field(default_factory=list)
    #: Whether all of those are functions of its file, which a stack would show.
    has_plain_options: bool = False
    arms: List[List[Statement]] = field(default_factory=list)


@dataclass
class Function:
    """The statements of one of the script's functions, or of a module's top level."""

    file: str
    name: str
    line: int
    end: int
    body: List[Statement]
    #: Whether its file has another function of this name that calls nothing, as a dummy's method.
    has_stub: bool = False
    #: Whether it has a decorator that need not call it, such as a cache.
    is_wrapped: bool = False


@dataclass
class Mark:
    """One call on a trail. `number`, `position` and `state` are those of `Call`."""

    op: str
    group: str
    stack: int
    #: How often this rank has come here on this group, this time included.
    count: int
    number: int = 0
    position: int = 0
    signature: str = ""
    meeting: str = ""
    state: str = ""


@dataclass
class Trail:
    """A rank's latest calls, with their stacks and the code around them.

    A stack is kept once, as indices into `places`, and is named by its index in `stacks`.
    """

    places: List[Place] = field(default_factory=list)
    stacks: List[List[int]] = field(default_factory=list)
    #: The latest calls, oldest first.
    marks: List[Mark] = field(default_factory=list)
    #: Where the rank is, or where it left. That stack is empty if the script ran to its end.
    here: Optional[int] = None
    #: The script's functions in `places`, less those whose source is missing or has changed.
    functions: List[Function] = field(default_factory=list)
    #: The names of the functions that handle signals. Only a live rank knows them.
    handlers: List[str] = field(default_factory=list)

    @property
    def is_whole(self) -> bool:
        """Whether every index leads somewhere, which in a damaged file it need not."""
        used = [mark.stack for mark in self.marks] + ([] if self.here is None else [self.here])
        places = (place for stack in self.stacks for place in stack)
        return (
            all(0 <= place < len(self.places) for place in places)
            and all(0 <= stack < len(self.stacks) for stack in used)
            and all(self.stacks[mark.stack] for mark in self.marks)
        )

    def is_within(self, inner: Mark, outer: Mark) -> bool:
        """Whether a call was made from inside another, as by a hook in a backward pass."""
        own, around = self.stacks[inner.stack], self.stacks[outer.stack]
        return len(own) > len(around) and own[: len(around)] == around

    def stack(self, index: int) -> Stack:
        return tuple(self.places[place] for place in self.stacks[index])
