"""The objects that a checkpoint keeps: reading their states, and giving them back."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer

from ..._base.errors import ConfigError, ModelMismatchError, attach_report
from ..._base.text import excerpt
from ..._core.evidence.model import Entry
from ..._findings.model.mismatch import unfit_report
from ..._system.torch import ddp, sharded_states, states
from .. import sessions
from . import contents

NOT_PLAIN = (
    "Have its state_dict() give only numbers, text, tensors, arrays, lists and dicts, or allow the "
    "type with torch.serialization.add_safe_globals"
)
#: A RuntimeError says nothing of the file: it may be from a GPU that is out of memory.
_UNFIT = (ValueError, KeyError, TypeError, AttributeError)


class Copies(NamedTuple):
    """On the host: each object's state, and the parameters in those by `Kept.parameters`' names."""

    states: dict[str, Any]
    parameters: dict[str, Any]


class Kept:
    """Owns the objects, by their names and without DDP's wrapper."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        """An object that is None is left out, as an EMA model is that only rank 0 has."""
        given = {name: kept for name, kept in objects.items() if kept is not None}
        for name, kept in given.items():
            _check(name, kept)
        self.objects = {name: states.bare(kept) for name, kept in given.items()}
        self.modules = {n: kept for n, kept in self.objects.items() if isinstance(kept, Module)}
        self.optimizers = {n: o for n, o in self.objects.items() if isinstance(o, Optimizer)}
        self.others = {
            n: o for n, o in self.objects.items() if not isinstance(o, (Module, Optimizer))
        }
        self.reshard()
        self.sharded = [name for name, kept in self.objects.items() if states.is_sharded(kept)]
        self._wrappers = [w for name in self.modules if (w := ddp.wrapper_in(given[name]))]
        #: A parameter may be a mask with infinities, or never be initialised or used.
        self._never_finite: set[str] = set()
        simple = {name: kept.state_dict() for name, kept in self.others.items()}
        simple.update({name: kept.param_groups for name, kept in self.optimizers.items()})
        for name in (name for name, state in simple.items() if not contents.is_loadable(state)):
            raise ConfigError(f"the state of {name} cannot be kept. {NOT_PLAIN}.")

    def parameters(self) -> dict[str, Any]:
        return {
            f"{name}.{key}": parameter
            for name, module in self.modules.items()
            for key, parameter in module.named_parameters()
        }

    def trained_modules(self) -> set[str]:
        trained = {id(p) for kept in self.optimizers.values() for p in states.parameters_of(kept)}
        return {
            n for n, m in self.modules.items() if not trained.isdisjoint(map(id, m.parameters()))
        }

    def size(self) -> int:
        """About the most bytes of a checkpoint: weights, and an optimizer's state for each."""
        return 4 * sum(map(states.size_of, self.parameters().values()))

    def note_start(self) -> None:
        self._never_finite = set(contents.not_finite(self.parameters()))

    def why_not_finite(self, parameters: Mapping[str, Any]) -> str:
        bad = [name for name in contents.not_finite(parameters) if name not in self._never_finite]
        return (
            f"the weights are not finite, in {bad[0]} and {len(bad) - 1} more"
            if bad[1:]
            else (f"the weights are not finite, in {bad[0]}" if bad else "")
        )

    def is_replicated(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Whether DDP keeps all of these that are trained equal on every rank of the job."""
        running = sessions.current()
        size = (
            running.job.world_size if running else dist.is_initialized() and dist.get_world_size()
        )
        wrappers = [*self._wrappers, *(running.steps.wrappers() if running else ())]
        whole = (wrapper.module for wrapper in wrappers if wrapper.process_group.size() == size)
        equal = {id(parameter) for module in whole for _, parameter in ddp.trained_in(module)}
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        return bool(trained) and equal.issuperset(map(id, trained))

    def digest_of(self, name: str) -> int:
        """Differs between ranks that must each keep their own state."""
        return contents.digest(self.compared_part(name)) if self.may_differ(name) else 0

    def may_differ(self, name: str) -> bool:
        kept = self.objects[name]
        parameters = kept.parameters() if name in self.modules else ()
        return not (states.is_zero(kept) or self.is_replicated(parameters))

    def compared_part(self, name: str, copies: Copies | None = None) -> Any:
        """Of its present state, or of that among the `copies`.

        A model's buffers count as rank 0's, as they do under DDP. So does an EMA's copy of them.
        """
        kept = self.objects[name]
        if name in self.modules and (parameters := dict(kept.named_parameters())):
            if copies is None:
                return parameters
            return {key: copies.parameters.get(f"{name}.{key}") for key in parameters}
        state = kept.state_dict() if copies is None else copies.states[name]
        if name not in self.others:
            return state
        shapes = {key: b.shape for m in self.modules.values() for key, b in m.named_buffers()}

        def is_buffer(key: object, value: object) -> bool:
            parts = str(key).split(".")
            ends = (".".join(parts[start:]) for start in range(len(parts)))
            return isinstance(value, torch.Tensor) and value.shape in map(shapes.get, ends)

        return contents.without(state, is_buffer)

    def reshard(self) -> None:
        for module in self.modules.values():
            sharded_states.reshard(module)

    def load(self, name: str, state: Any, file: str) -> None:
        kept = self.objects[name]
        present = kept.state_dict() if name in self.others else None
        with self.loading(name, file):
            try:
                kept.load_state_dict(contents.as_it_was(state, present))
            except (RuntimeError, *_UNFIT):
                if name in self.modules and isinstance(state, dict):
                    check_fit(name, shapes_in(state), shapes_in(kept.state_dict()), file)
                raise

    @contextlib.contextmanager
    def loading(self, name: str, file: str) -> Iterator[None]:
        """Refuses the file if the block shows that its state is not for this object."""
        optimizer = self.optimizers.get(name)
        known = _settings_of(optimizer)
        needed = known.intersection(getattr(optimizer, "defaults", ()))
        try:
            yield
        except _UNFIT as error:
            refuse(name, file, f"{type(error).__name__}: {excerpt(str(error), 300)}")
        # torch takes any optimizer's state. A new release of the same one only adds settings.
        loaded = _settings_of(optimizer)
        if (lacking := needed - loaded) and (foreign := loaded - known):
            listed = [", ".join(sorted(map(str, names))) for names in (foreign, lacking)]
            refuse(name, file, "It is of another kind, with {} and without {}".format(*listed))


def _settings_of(optimizer: Optimizer | None) -> set[str]:
    return set().union(*optimizer.param_groups) if optimizer is not None else set()


def shapes_in(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def check_fit(name: str, saved: Mapping[str, Any], present: Mapping[str, Any], file: str) -> None:
    """Raise if the tensors differ in their names or shapes. Loading converts a dtype."""
    if {k: tuple(t.shape) for k, t in saved.items()} != {
        k: tuple(t.shape) for k, t in present.items()
    }:
        _raise(unfit_report(name, file, _entries(saved), _entries(present)))


def refuse(name: str, file: str, reason: str) -> NoReturn:
    _raise(unfit_report(name, file, [], [], reason))


def refuse_size(name: str, file: str, size_then: int, size: int) -> NoReturn:
    sizes = f"the checkpoint is of {size_then}, and this job has {size}"
    remedy = f"Start the job with a world size of {size_then}"
    _raise(unfit_report(name, file, [], [], f"Each rank had its own, {sizes}", remedy))


def _raise(report: object) -> NoReturn:
    raise attach_report(ModelMismatchError(str(report)), report) from None


def _entries(tensors: Mapping[str, Any]) -> list[Entry]:
    return [
        Entry(key, "parameter", str(tensor.dtype).replace("torch.", ""), tuple(tensor.shape))
        for key, tensor in tensors.items()
    ]


def _check(name: str, kept: object) -> None:
    given = f"resume({name}=...) got {type(kept).__name__}"
    if name in (contents.STEP, contents.BY_RANK):
        raise ConfigError(f"{given}, but the checkpoint needs that name itself. Choose another.")
    if not all(callable(getattr(kept, m, None)) for m in ("state_dict", "load_state_dict")):
        raise ConfigError(
            f"{given}, which lacks state_dict() or load_state_dict(). Pass the object itself, or "
            "put the value into a small class that has both."
        )
    if states.is_deepspeeds(kept):
        raise ConfigError(f"{given}, whose state DeepSpeed holds. Use its own save_checkpoint.")
