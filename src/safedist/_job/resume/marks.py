"""Remembering the end of each step, so that it can be saved after the next has begun.

Weights and an optimizer's tensors stay as they are until the next update, so they are not copied.
All that changes earlier is: buffers on their device, in the order of its work, and the rest on the
host. A host may be many steps ahead of its GPU, so there is a mark for each step that the GPU may
still be at. The GPU itself tells where it is, through `Position`.
"""

from __future__ import annotations

import copy
import threading
from collections import deque
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch

from ..._system.torch import states
from . import contents
from .changes import Changes
from .fingerprints import Fingerprints
from .generators import Generators
from .kept import Copies, Kept
from .optimizer_marks import OptimizerMark, OptimizerMarks
from .samples import HiddenChanges, Samples
from .shadows import Position, Shadow, Shadows
from .storage import RefusedError

#: The most bytes that are copied: of all buffers, and of one other tensor on the host or a GPU.
#: Larger ones are only watched for a change, which then prevents a rescue.
_ALL_BUFFERS, _SMALL_ON_HOST, _SMALL_ON_GPU = 64 << 20, 1 << 18, 1 << 14


class HostTensor(NamedTuple):
    """A small tensor of the host, in a form that is quick to copy and to pickle."""

    data: bytes
    dtype: Any
    shape: Any


class Held(NamedTuple):
    """Stands for a tensor that a mark has a shadow of, or watches."""

    tensor: Any


@dataclass
class Mark:
    step: int
    position: int
    #: The states of the objects that are neither models nor optimizers.
    others: dict[str, Any]
    #: Those of them that refer to no tensor, the random generators, and which others have changed.
    portable: dict[str, Any]
    #: The extra states of layers, by the name of their model and their key.
    extras: dict[tuple[str, str], Any]
    optimizers: dict[str, OptimizerMark]
    buffers: list[Any]
    shadow: Shadow
    samples: Shadow
    watched: list[torch.Tensor]
    changes: int
    #: Those of the watched tensors, at a few steps.
    fingerprints: Fingerprints | None
    #: Why this step must not be saved, if that is so.
    refusal: str


class Marks:
    """Owns the marks. The trainer makes them, and a rescue reads one while it holds `lock`."""

    def __init__(self, kept: Kept) -> None:
        self._kept = kept
        self._parameters = list(kept.parameters().values())
        self._slots = [slot for m in kept.modules.values() for slot in states.buffer_slots(m)]
        everything = chain.from_iterable(map(states.parameters_of, kept.objects.values()))
        self.devices = {parameter.device for parameter in everything}
        self.position = Position(next((d for d in self.devices if d.type != "cpu"), None))
        self._samples = Samples(self._parameters)
        self._changes = Changes(kept)
        self._with_extras = {
            (name, key): layer
            for name, module in kept.modules.items()
            for key, layer in states.layers_with_extra_state(module).items()
        }
        self._optimizers = {name: OptimizerMarks(o) for name, o in kept.optimizers.items()}
        self._shadows, self._generators = Shadows(), Generators()
        self._buffers: tuple[list[Any], list[Any], list[Any]] = [], [], []
        self._marks: deque[Mark] = deque()
        self._hidden_changes = HiddenChanges()
        self.lock = threading.Lock()

    def begin_update(self, by_optimizer: bool = True) -> None:
        """The weights are about to change. While a rescue copies them, this waits."""
        if not self.position.is_at_rest:
            return
        latest = self._marks[-1] if self._marks else None
        # A full queue holds up the fingerprints, and must not keep the lock from a rescue.
        now = (
            Fingerprints(latest.watched)
            if by_optimizer and latest and latest.fingerprints
            else None
        )
        with self.lock:
            if latest is not None:
                self._seal(latest)
                if by_optimizer:
                    now = None if latest.refusal else now
                    self._hidden_changes.before_update(latest.fingerprints, now)
                else:
                    self._hidden_changes.without_update(latest.fingerprints)
            self.position.advance()

    def mark(self, step: int, refusal: str, are_fingerprints_due: bool) -> Mark:
        self.begin_update(by_optimizer=False)
        others, portable, held_by_name = light_states(self._kept, self._generators)
        held = list(chain.from_iterable(held_by_name.values()))
        extras = {at: light_copy(m.get_extra_state(), held) for at, m in self._with_extras.items()}
        buffers, copied, watched = self._sorted_buffers()
        copied = [*copied, *filter(_is_small, held)]
        watched = [*self._parameters, *watched, *(t for t in held if not _is_small(t))]
        self._changes.end_step()
        portable[contents.CHANGED] = self._changes.changed_outside_ddp(held_by_name)
        optimizers = {name: marks.mark() for name, marks in self._optimizers.items()}
        mark = Mark(
            step=step,
            position=self.position.on_host + 1,
            others=others,
            portable=portable,
            extras=extras,
            optimizers=optimizers,
            buffers=buffers,
            shadow=self._shadows.copy(copied),
            samples=self._samples.copy(),
            watched=watched,
            changes=self._changes.count(watched),
            fingerprints=self._hidden_changes.at_end_of_step(watched, are_fingerprints_due),
            refusal=refusal,
        )
        self._marks.append(mark)
        self.position.advance()
        reached = self.position.on_device()
        while self._marks[0].position < reached:
            self._marks.popleft()
        return mark

    def step_on_device(self) -> int | None:
        """The latest step that the device has ended. Any thread may ask."""
        reached = self.position.on_device()
        return max((m.step for m in list(self._marks) if m.position <= reached), default=None)

    def at(self, position: int) -> Mark:
        """The mark of a position. Call it, and `state_at`, while holding `lock`."""
        if position % 2:
            raise RefusedError("an update of the weights was under way")
        mark = next((mark for mark in list(self._marks) if mark.position == position), None)
        if mark is None:
            raise RefusedError("no step has ended since the checkpoint")
        if position == self.position.on_host:
            self._seal(mark)
        elif len(self.devices) > 1:
            raise RefusedError("its weights on the CPU are at a later step than those on the GPU")
        if mark.refusal:
            raise RefusedError(mark.refusal)
        return mark

    def state_at(self, mark: Mark) -> Copies:
        kept, shadows = self._kept, mark.shadow.on_host()
        now = (table.get(name) for table, name in self._slots)
        earlier = {id(buffer): shadows.get(id(was), was) for buffer, was in zip(now, mark.buffers)}
        state, places = {}, {}
        for name, module in kept.modules.items():
            state[name] = module.state_dict(keep_vars=True)
            for key, value in state[name].items():
                if isinstance(value, torch.nn.Parameter):
                    places[id(value)] = name, key
                elif isinstance(value, torch.Tensor):
                    state[name][key] = earlier.get(id(value), value)
        for (name, key), extra in mark.extras.items():
            state[name][key] = with_tensors(extra, shadows)
        for name, optimizer in kept.optimizers.items():
            state[name] = mark.optimizers[name].applied_to(optimizer)
        for name in kept.others:
            state[name] = with_tensors(mark.others[name], shadows)
        state = contents.on_host(state)
        for name, other in kept.others.items():
            state[name] = states.as_state_dict(other, state[name])
        copies = {place: state[name][key] for place, (name, key) in places.items()}
        if not places.keys() <= set(map(id, self._parameters)):
            raise RefusedError("the model has got new parameters since the call of resume")
        if not self._samples.match(mark.samples, copies):
            raise RefusedError(_CHANGED)
        if self._hidden_changes.are_seen(mark.fingerprints, copies):
            raise RefusedError(_CHANGED)
        named = kept.parameters().items()
        return Copies(state, {name: copies[id(p)] for name, p in named if id(p) in copies})

    def _seal(self, mark: Mark) -> None:
        if self._changes.count(mark.watched) != mark.changes:
            mark.refusal = mark.refusal or _CHANGED

    def _sorted_buffers(self) -> tuple[list[Any], list[Any], list[Any]]:
        """What each slot holds, then those buffers that are copied, and those that are watched."""
        buffers = [table.get(name) for table, name in self._slots]
        if len(buffers) != len(self._buffers[0]) or not all(map(is_, buffers, self._buffers[0])):
            copied: list[Any] = []
            watched: list[Any] = []
            total = 0
            for buffer in sorted((b for b in buffers if b is not None), key=states.size_of):
                total += states.size_of(buffer)
                fits = total <= _ALL_BUFFERS and buffer.layout == torch.strided
                (copied if fits else watched).append(buffer)
            self._buffers = buffers, copied, watched
        return self._buffers


_CHANGED = (
    "its tensors have changed since step_done(), and not by an optimizer's step. Call that after "
    "the step's last update"
)


def light_states(
    kept: Kept, generators: Generators
) -> tuple[dict[str, Any], dict[str, Any], dict[str, list[torch.Tensor]]]:
    """What a mark has as `others` and as `portable`, and the tensors that each only refers to."""
    others, portable, held_by_name = {}, {contents.RANDOM: generators.read()}, {}
    for name, other in kept.others.items():
        held: list[torch.Tensor] = []
        others[name] = light_copy(states.state_without_waiting(other), held)
        if held:
            held_by_name[name] = held
        else:
            portable[name] = others[name]
    return others, portable, held_by_name


def light_copy(state: Any, held: list[torch.Tensor]) -> Any:
    """A copy that waits for nothing. The tensors that it only refers to are added to `held`."""

    def convert(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        if not value.is_cuda and value.device.type == "cpu" and _is_small(value):
            return HostTensor(states.bytes_of(value), value.dtype, tuple(value.shape))
        held.append(value)
        return Held(value)

    return contents.mapped(state, convert)


def with_tensors(light: Any, shadows: dict[int, torch.Tensor]) -> Any:
    """Undo `light_copy`. `shadows` has earlier values of tensors, by the ids of those."""

    def convert(value: Any) -> Any:
        if isinstance(value, Held):
            return shadows.get(id(value.tensor), value.tensor)
        return states.from_bytes(*value) if isinstance(value, HostTensor) else value

    return contents.mapped(light, convert)


def _is_small(tensor: torch.Tensor) -> bool:
    most = _SMALL_ON_GPU if tensor.is_cuda else _SMALL_ON_HOST
    return tensor.layout == torch.strided and states.size_of(tensor) <= most
