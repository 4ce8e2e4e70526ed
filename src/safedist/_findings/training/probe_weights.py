"""Following one model: its updates, and now and then a sample of its weights."""

from __future__ import annotations

import weakref
import zlib
from collections import deque
from dataclasses import replace
from time import monotonic
from typing import Any, Callable, NamedTuple

from ..._base.frames import Frame
from ..._base.ranks import pack_ranks
from ..._record.calls.groups import Group
from ..._record.calls.sites import name_tensor
from ..._system.torch import ddp, host_copies, training
from .facts import PART_WIDTH, Model, Sample
from .probe_batches import Batches
from .probe_lines import shown
from .probe_traffic import Traffic

_ELEMENTS = 32
#: The first samples are kept, the latest too, and of those the last few have their `parts`.
_FIRST_KEPT, _LATEST_KEPT, _WITH_PARTS = 8, 24, 8
#: Samples that the GPU has not reached yet. No more are taken while it hangs.
_MOST_PENDING = 16
#: Taking samples may use this share of the trainer's time.
_SHARE = 0.002
_LONGEST_STRIDE = 1024
_NAMES_SHOWN = 6


class _Pending(NamedTuple):
    sample: Sample
    copy: host_copies.Copy
    names: list[str]
    unwrapped: list[int]


class Weights:
    """Owns the counts and the samples of one DDP model, or of one optimizer's parameters.

    The trainer counts and samples. Another thread calls `read` and `facts`.
    """

    def __init__(
        self, key: str, group: Group | None, rank: int, traffic: Traffic, wrapper: Any
    ) -> None:
        """`wrapper` is None for an optimizer's parameters."""
        self._group, self._is_first = group, group is None or group.members[0] == rank
        self._model = Model(key, pack_ranks(group.members if group else [rank]), bool(wrapper))
        self._wrapper = weakref.ref(wrapper) if wrapper else lambda: None
        #: A script may drop the wrapper, and go on training what was in it.
        self.module = weakref.ref(wrapper.module) if wrapper else lambda: None
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        #: The ids of their parameters that lie in no DDP model.
        self.outside: set[int] = set()
        self.batches = Batches(traffic)
        self._wrapped = {name for name, _ in self._in_module()}
        #: What the script has done since the latest backward pass began.
        self.expects_gradients = self.was_updated = self.has_entered_no_sync = False
        self.steps = self.reduced = self._unreduced = self._loads = 0
        self._is_reducing = self._was_reduced = self._is_in_no_sync = False
        #: Whether DDP has not averaged the gradients of its latest update in the usual way.
        self.may_drift = False
        self._pass_at: Frame | None = None
        self._position = -1
        #: Set by the reader, to learn whether a bad loss has reached the weights.
        self.wants_sample = False
        #: The count and the time of the latest sample.
        self._stride, self._sampled = 1, (-1, monotonic())
        self._pending: deque[_Pending] = deque()
        self._never_finite: set[str] | None = None
        self.gpus: set[int] = set()

    @property
    def is_alive(self) -> bool:
        return self.module() is not None if self._model.is_ddp else bool(self.optimizers)

    def retire(self) -> None:
        self.module = lambda: None

    def note_hook(self, hook: Any) -> None:
        if not training.is_averaging(hook):
            self._model.hook = getattr(hook, "__name__", type(hook).__name__)

    def note_load(self, line: Frame | None) -> None:
        self._loads, self._model.loaded_at = self._loads + 1, line

    def begin_pass(self, line: Frame | None) -> bool:
        """Count what has happened since the last backward pass. Returns whether a sample is due.

        An optimizer's own hook is too early for a sample: ZeRO broadcasts its shards after that.
        """
        before, wrapper = self.reduced + self._unreduced, self._wrapper()
        if self.was_updated and not self._model.is_ddp:
            self._is_reducing = self._has_communicated()
        if self._is_reducing:
            self.reduced, self._was_reduced = self.reduced + 1, True
        if self.was_updated:
            self.steps += 1
            if not self._was_reduced:
                self._unreduced += 1
                self._model.unreduced_at = self._pass_at
                self._model.was_in_no_sync = self._is_in_no_sync
            self.may_drift = self._model.is_ddp and bool(self._model.hook or not self._was_reduced)
            self._was_reduced = False
        self._is_reducing, self._pass_at = self.expects_gradients, line
        self._is_in_no_sync = self.has_entered_no_sync or not (
            wrapper is None or training.is_syncing(wrapper)
        )
        self.expects_gradients = self.was_updated = self.has_entered_no_sync = False
        count = self.reduced + self._unreduced
        # Strides are powers of two, so ranks with different ones still share most samples.
        is_due = count % self._stride == 0 or count & (count - 1) == 0
        return (is_due or self.wants_sample) and (count > before or self._sampled[0] < 0)

    def sample(self, seconds_apart: float) -> None:
        """Queue a sample. The next is due in about `seconds_apart`."""
        began, count, group = monotonic(), self.reduced + self._unreduced, self._group
        self.wants_sample = False
        named = [(n, t) for n, p in self._trained() if (t := host_copies.readable(p)) is not None]
        if named and len(self._pending) < _MOST_PENDING:
            names, tensors = [name for name, _ in named], [tensor for _, tensor in named]
            sizes = [tensor.numel() for tensor in tensors]
            rates = {rate for o in list(self.optimizers) for rate in training.rates_of(o)}
            sample = Sample(
                self.reduced,
                self._unreduced,
                position=group.counter_in_use() if group and group.shares_positions else 0,
                steps=self.steps,
                loads=self._loads,
                rates=", ".join(f"{rate:.6g}" for rate in sorted(rates)[-_NAMES_SHOWN:]),
                layout=zlib.crc32(repr((names, sizes)).encode()),
            )
            is_ddp = self._model.is_ddp
            unwrapped = [n for n, name in enumerate(names) if is_ddp and name not in self._wrapped]
            copy = host_copies.Copy(tensors, _ELEMENTS)
            self._pending.append(_Pending(sample, copy, names, unwrapped))
            self._model.largest_parameter = max(sizes)
            self.gpus = {tensor.get_device() for tensor in tensors if tensor.is_cuda}
        now = monotonic()
        each = (began - self._sampled[1]) / max(count - self._sampled[0], 1)
        wanted = max(seconds_apart, (now - began) / _SHARE) / max(each, 1e-6)
        self._stride = min(1 << max(int(wanted).bit_length() - 1, 0), _LONGEST_STRIDE)
        self._sampled = count, now

    def read(self, has_bad_loss: bool) -> None:
        """Take in the samples that have landed."""
        model = self._model
        while self._pending and self._pending[0].copy.has_landed():
            sample, copy, model.names, model.unwrapped = self._pending.popleft()
            pieces = copy.take()
            sample.values = zlib.crc32(b"".join(pieces))
            sample.parts = "".join(f"{zlib.crc32(piece):08x}"[:PART_WIDTH] for piece in pieces)
            model.samples.append(sample)
            del model.samples[_FIRST_KEPT:-_LATEST_KEPT]
            for older in model.samples[:-_WITH_PARTS]:
                older.parts = ""
            each = zip(model.names, map(host_copies.is_finite, pieces, copy.dtypes))
            bad = [name for name, is_finite in each if not is_finite]
            if self._never_finite is None:
                # An unused parameter may never have been initialised, and a mask may be infinite.
                self._never_finite = set() if has_bad_loss else set(bad)
            bad = [name for name in bad if name not in self._never_finite]
            model.not_finite, model.not_finite_count = bad[:_NAMES_SHOWN], len(bad)
            if not bad:
                model.finite_after = sample.steps or sample.reduced
        self.batches.read()

    def look_again(self) -> None:
        self.wants_sample = not self._model.not_finite

    def facts(self) -> Model:
        model, group = self._model, self._group
        # Under join() the ranks count different steps.
        is_compared = group is not None and len(group.members) > 1 and not group.irregular
        return replace(
            model,
            samples=[replace(sample) for sample in model.samples] if is_compared else [],
            names=model.names if is_compared and self._is_first else [],
            unreduced_at=shown(model.unreduced_at),
            loaded_at=shown(model.loaded_at),
            batches=list(self.batches.landed),
            forward_at=shown(self.batches.line),
            floats_in_forward=self.batches.floats_exchanged,
        )

    def _has_communicated(self) -> bool:
        """Whether HSDP's group of replicas has had a collective since the last update."""
        before, self._position = self._position, self._group.calls if self._group else 0
        return self._position != before

    def _in_module(self) -> ddp.Named:
        module = self.module()
        return [] if module is None else ddp.trained_in(module)

    def _trained(self) -> ddp.Named:
        """The module's trained parameters, and those of its optimizer that no DDP model has."""
        # ZeRO has a second optimizer for this rank's share.
        held = max(map(training.parameters_of, list(self.optimizers)), key=len, default=[])
        if not self._model.is_ddp:
            return _by_place(held, lambda parameter: True)
        return [*self._in_module(), *_by_place(held, lambda p: id(p) in self.outside)]


def _by_place(parameters: list[Any], is_wanted: Callable[[Any], bool]) -> ddp.Named:
    return [
        (f"optimizer's #{place} {name_tensor(parameter)}", parameter)
        for place, parameter in enumerate(parameters)
        if parameter.requires_grad and is_wanted(parameter)
    ]
