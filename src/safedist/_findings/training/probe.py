"""Following how this rank trains. It issues no collective, and never waits for a GPU."""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter, deque
from dataclasses import replace
from time import monotonic
from types import FrameType
from typing import Any, Callable

from ..._base.frames import Frame
from ..._core.snapshot import Snapshot
from ..._record.calls.groups import Group
from ..._record.calls.recorder import Recorder
from ..._record.calls.steps import Steps
from ..._record.observer import Observer
from ..._system.torch import ddp, host_copies, training
from ..._system.torch.patching import Patches
from . import rules
from .facts import Facts
from .probe_checkpoints import Checkpoints
from .probe_files import Contexts, Saves
from .probe_lines import line_of, shown
from .probe_losses import Losses
from .probe_samplers import Samplers
from .probe_traffic import Traffic
from .probe_weights import Weights

#: A sweep builds model after model, and an inner loop optimizer after optimizer.
_MOST_MODELS = 8


class TrainingProbe:
    """Owns the probes of this topic, and the patches that call them on the script's threads.

    Other threads call `read`, `facts` and `add_to`, which touch no tensor.
    """

    def __init__(
        self, recorder: Recorder, steps: Steps, observer: Observer, kinds: set[str]
    ) -> None:
        """`kinds` are the notices to look for."""
        self._observer, status = observer, observer.status
        self._recorder, self._steps, self._status, self.kinds = recorder, steps, status, kinds
        self._samples_weights = bool(kinds & {rules.DRIFT, rules.NOT_FINITE, rules.FOREIGN_GPU})
        self._losses, self._samplers, self._traffic = Losses(), Samplers(), Traffic(recorder.groups)
        self._saves, self._contexts = Saves(status.host), Contexts(status.host)
        self.checkpoints = Checkpoints(lambda: steps.number, observer.note_save)
        self._models: deque[Weights] = deque(maxlen=_MOST_MODELS)
        self._by_wrapper: weakref.WeakKeyDictionary[Any, Weights] = weakref.WeakKeyDictionary()
        #: For each optimizer, how many parameters it had, and the models that it updates.
        self._updates: weakref.WeakKeyDictionary[Any, tuple[int, list[Weights]]]
        self._updates = weakref.WeakKeyDictionary()
        self._loaded: weakref.WeakKeyDictionary[Any, Frame | None] = weakref.WeakKeyDictionary()
        #: The script's line of each backward pass, by the number of its stack.
        self._lines: dict[int, Frame | None] = {}
        self._built: Counter[str] = Counter()
        self._is_new_model = True
        self._lock = threading.RLock()
        #: The step of the latest backward pass, counted from 1, and whether an update has followed.
        self._step, self._has_updated = 0, False
        #: When the latest model began to train, and by the wall clock when the first did.
        self.began_at: float | None = None
        self.first_step_time: float | None = None
        #: The time between two samples, which the thread that compares them sets.
        self.seconds_apart = 0.0

    def patch(self, patches: Patches) -> None:
        self.checkpoints.patch(patches)
        if not self.kinds:
            return
        self._steps.on_step.append(self._note_forward)
        self._steps.on_backward.append(self._note_backward)
        training.after_optimizer_step(patches, self._note_update)
        listeners: dict[tuple[object, str], Callable[..., None]] = {
            training.DDP_BUILT: self._note_wrapper,
            training.NO_SYNC: self._note_no_sync,
            training.COMM_HOOK: self._note_hook,
            training.MODULE_LOADED: self._note_module_load,
            training.OPTIMIZER_LOADED: self._note_optimizer_load,
        }
        if rules.SHARED_FILE in self.kinds:
            listeners[training.FILE_SAVED] = self._note_save
        if rules.FOREIGN_GPU in self.kinds:
            listeners[training.STORAGE_LOADED] = self._contexts.note_load
        if rules.NO_RESHUFFLE in self.kinds:
            listeners[training.EPOCH_SET] = self._samplers.note_set_epoch
            training.after_shuffle(patches, self._samplers.note_epoch)
        for place, listener in listeners.items():
            training.before(patches, place, listener)
        for place in (training.MODULE_LOADED, training.OPTIMIZER_LOADED, training.FILE_LOADED):
            training.before(patches, place, self.checkpoints.note_load)

    def read(self) -> None:
        """Take in what has landed on the host."""
        self.checkpoints.patch_new_libraries()
        with self._lock:
            has_new = self._losses.read()
            for model in list(self._models):
                model.read(has_bad_loss=self._losses.bad is not None)
                if has_new:
                    model.look_again()

    def facts(self) -> Facts:
        self.read()
        with self._lock:
            self._traffic.read()
            repeat = self._samplers.repeat
            return Facts(
                self._status.rank,
                self._step,
                [model.facts() for model in list(self._models)],
                self._traffic.floats,
                self._traffic.bytes,
                self._losses.count > 0,
                self._losses.bad,
                repeat and replace(repeat, line=shown(repeat.line)),
                self._saves.facts(),
                self._contexts.facts(),
                self.checkpoints.may_have_loaded,
                self.checkpoints.before_restart,
            )

    def add_to(self, snapshot: Snapshot) -> None:
        """Add a bad loss that was among the last, if the optimizer has stepped on it."""
        self.read()
        bad, updated = self._losses.bad, self._step - (not self._has_updated)
        if bad is not None and bad.first_step <= updated <= bad.last_step:
            snapshot.bad_loss = bad

    def _note_forward(self, wrapper: Any, frame: FrameType) -> None:
        """A DDP model begins a forward pass whose gradients it is going to average."""
        if wrapper is not None and (model := self._by_wrapper.get(wrapper)) is not None:
            model.expects_gradients = True
            if model.batches.wants_more and rules.SAME_DATA in self.kinds:
                model.batches.note_forward(wrapper, frame)

    def _note_backward(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        loss = training.loss_in(arguments)
        if not host_copies.may_copy_in_backward(loss):
            return
        if self._is_new_model:
            self._is_new_model, self.began_at = False, monotonic()
            self.first_step_time = self.first_step_time or time.time()
            self._traffic.begin()
            self.checkpoints.patch_new_libraries()
        stack = self._recorder.stacks.backward
        if not stack or (line := self._lines.get(stack)) is None:
            line = self._lines[stack] = line_of(frame)
        due, done, may_drift = [], 0, False
        for model in self._models:
            if model.is_alive:
                if model.begin_pass(line):
                    due.append(model)
                done, may_drift = (
                    max(done, model.steps or model.reduced),
                    may_drift or model.may_drift,
                )
                if model.batches.awaits_loss:
                    model.batches.note_loss(loss)
        self._step, self._has_updated = done + 1, False
        if may_drift or self._traffic.is_following:
            self._traffic.note_pass(is_followed=may_drift)
        self._samplers.note_backward(self._step)
        if rules.NOT_FINITE in self.kinds and (scalar := host_copies.as_float(loss)) is not None:
            self._losses.note(scalar, self._step, line)
        if due and self._samples_weights:
            for model in due:
                model.sample(self.seconds_apart)
            own = {gpu for model in self._models if model.is_alive for gpu in model.gpus}
            if own and rules.FOREIGN_GPU in self.kinds:
                self._contexts.look(own)

    def _note_wrapper(self, wrapper: Any, *_: object, **__: object) -> None:
        group = self._recorder.groups.group_of(wrapper.process_group)
        if group is not None and wrapper not in self._by_wrapper:
            group = group.part_for(wrapper.device_type == "cpu")
            for module, earlier in self._wrapped():
                if module is wrapper.module:
                    earlier.retire()
            self._by_wrapper[wrapper] = self._add_model(group, wrapper)
            self._updates.clear()
            self._samplers.forget()
            self._is_new_model = True

    def _wrapped(self) -> list[tuple[Any, Weights]]:
        """The modules that DDP has wrapped and that still exist, each with its model."""
        pairs = ((model.module(), model) for model in list(self._models))
        return [(module, model) for module, model in pairs if module is not None]

    def _add_model(self, group: Group | None, wrapper: Any = None) -> Weights:
        name = group.name if group else f"rank {self._status.rank}"
        self._built[name] += 1
        key, traffic = f"{name} #{self._built[name]}", Traffic(self._recorder.groups)
        model = Weights(key, group, self._status.rank, traffic, wrapper)
        self._models.append(model)
        return model

    def _note_no_sync(self, wrapper: Any) -> None:
        if (model := self._by_wrapper.get(wrapper)) is not None:
            model.has_entered_no_sync = True

    def _note_hook(self, wrapper: Any, state: object = None, hook: object = None) -> None:
        if (model := self._by_wrapper.get(wrapper)) is not None:
            model.note_hook(hook)

    def _note_update(self, optimizer: Any) -> None:
        size = 0
        for group in optimizer.param_groups:
            size += len(group["params"])
        known = self._updates.get(optimizer)
        if known is None or known[0] != size:
            known = self._updates[optimizer] = size, self._models_of(optimizer)
        self._has_updated = True
        for model in known[1]:
            model.was_updated = True
            if self._loaded and optimizer in self._loaded:
                model.note_load(self._loaded.pop(optimizer))

    def _models_of(self, optimizer: Any) -> list[Weights]:
        """The DDP models that an optimizer updates. Without any, its parameters are a model."""
        parameters = training.parameters_of(optimizer)
        outside, found = {id(p) for p in parameters if not ddp.is_shard(p)}, []
        for module, model in self._wrapped():
            inside = set(map(id, module.parameters()))
            if not inside.isdisjoint(map(id, parameters)):
                found.append(model)
            outside -= inside
        if found:
            found[0].outside |= outside
        elif not self._wrapped():
            group = self._recorder.groups.group_of(training.group_of_replicas(parameters))
            found = [m for m in self._models if optimizer in m.optimizers] or [
                self._add_model(group)
            ]
        for model in found:
            model.optimizers.add(optimizer)
        return found

    def _note_module_load(self, module: Any, *_: object, **__: object) -> None:
        first = next((p for p in module.parameters() if p.requires_grad), None)
        for wrapped, model in self._wrapped():
            if any(parameter is first for parameter in wrapped.parameters()):
                model.note_load(self._note_resume())

    def _note_optimizer_load(self, optimizer: Any, *_: object, **__: object) -> None:
        self._loaded[optimizer] = self._note_resume()

    def _note_resume(self) -> Frame | None:
        """Returns the line that loads a state. Before the first step, that is how a job resumes."""
        line = line_of()
        if not self._step:
            self._observer.note_resume(shown(line))
        return line

    def _note_save(self, target: object) -> None:
        latest = self._recorder.current.get(threading.get_ident())
        # A rank that has just sent or received may have been given its turn.
        if self._recorder.active and not (latest and latest.is_transfer):
            self._saves.note(target, self._step, self._recorder.progress)
