"""Finding a call's site again from the offset at which each frame of its stack stands.

The offsets tell stacks apart, unless two functions make a call at the same one. So the code of the
script's own frame is compared too.
"""

from __future__ import annotations

from sys import _getframe
from types import CodeType, FrameType
from typing import Any, Hashable

from .._host.stacks import caller
from .._torch.methods import WRAPPER_FRAMES
from .sites import CallSite

# Python builds an object for each frame that is looked at, so ours and torch's are skipped.
_SKIPPED = 2 + WRAPPER_FRAMES


class _Route:
    """The offsets that some stacks have in common, from the inside out."""

    __slots__ = ("end", "forks", "offsets")

    def __init__(self, offsets: tuple[int, ...]) -> None:
        self.offsets = offsets
        #: The stacks that go on, by their next offset.
        self.forks: dict[Any, _Route] = {}
        #: For the stack that ends here: its site, and how far up which code of the script's is.
        self.end: tuple[CallSite, int, CodeType] | None = None


class Routes:
    """Owns a tree of stacks for each key. Threads that add at once may lose a route, at worst.

    Comparing offsets as the stack is walked costs far less than collecting and hashing them.
    """

    __slots__ = ("_by_key", "size")

    def __init__(self) -> None:
        self._by_key: dict[Any, _Route] = {}
        self.size = 0

    def find(self, key: Hashable) -> CallSite | None:
        """Only for the patch on a group's method to call."""
        route = self._by_key.get(key)
        if route is None:
            return None
        try:
            first = _getframe(_SKIPPED)
            frame: Any = first
            while True:
                for offset in route.offsets:
                    if frame.f_lasti != offset:
                        return None
                    frame = frame.f_back
                if frame is None:
                    break
                route = route.forks[frame.f_lasti]
        except (AttributeError, KeyError, ValueError):  # the stack ends early, or goes a new way
            return None
        if route.end is None:
            return None
        site, depth, code = route.end
        return site if (first if depth == _SKIPPED else _getframe(depth)).f_code is code else None

    def add(self, key: Hashable, patch: FrameType, site: CallSite) -> None:
        """`patch` is the frame that has called `find`."""
        frames = [patch]
        while frames[-1].f_back is not None:
            frames.append(frames[-1].f_back)
        own = caller(patch) or frames[-1]
        route = self._route_to(key, tuple(frame.f_lasti for frame in frames[_SKIPPED - 1 :]))
        self.size += route.end is None
        route.end = site, frames.index(own) + 1, own.f_code

    def _route_to(self, key: Hashable, offsets: tuple[int, ...]) -> _Route:
        table = self._by_key
        while True:
            route = table.setdefault(key, _Route(offsets))
            pairs = list(zip(offsets, route.offsets))
            shared = next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))
            if shared < len(route.offsets):
                # Another thread may be following the old route, so that stays as it is.
                head, tail = _Route(offsets[:shared]), _Route(route.offsets[shared:])
                tail.forks, tail.end = route.forks, route.end
                head.forks[tail.offsets[0]] = tail
                route = table[key] = head
            offsets = offsets[shared:]
            if not offsets:
                return route
            table, key = route.forks, offsets[0]
