"""What the trainer is doing at one moment: its phase and its line."""

from __future__ import annotations

import re
from functools import lru_cache
from threading import get_ident
from typing import Container, NamedTuple, Tuple

from ..._base.background import all_threads
from ..._core.evidence import pace
from ..._system.python import stacks
from ..._system.torch_text import frames
from ..._system.torch_text.frames import batches_yielded, is_backward

#: File, line and function.
Line = Tuple[str, int, str]

_PHASES_OF_TORCH = {
    frames.DATA: pace.DATA,
    frames.FORWARD: pace.FORWARD,
    frames.BACKWARD: pace.BACKWARD,
    frames.OPTIMIZER: pace.OPTIMIZER,
    frames.SAVING: pace.PAUSE,
    frames.COMPILING: pace.PAUSE,
}
#: Names such as save_pretrained, eval_model and _run_evaluate, but not train_and_evaluate.
_NAME_OF_PAUSE = re.compile(
    r"_*save_.*|(?!.*train)((.*_)?(save|checkpoint|ckpt|eval|evaluat(e|ion)|val|validat(e|ion))(_.*)?"
    r"|test(_step|_loop|_epoch)?)",
    re.IGNORECASE,
)


class Sample(NamedTuple):
    """One moment of the trainer, as the search for stragglers counts it."""

    phase: str
    #: The innermost line of the script's.
    line: Line | None = None
    #: Whether the rank waits for others: its host, or as far as is known its GPU.
    is_waiting: bool = False
    #: On a rank with a GPU: whether the host cannot be waiting for the GPU.
    is_hosts_own: bool = False
    #: A forward pass that is no part of DDP's step, or a loader whose batches are not trained on.
    may_be_evaluation: bool = False
    #: Whether it waits for another process of the host, which may be a rank.
    is_on_process: bool = False


class Reading(NamedTuple):
    """What a thread's stack shows at one moment."""

    phase: str
    line: Line | None
    #: The file of the innermost frame, even if that is not the script's.
    file: str
    #: In a DataLoader: how many batches it has given so far.
    batches: int | None


class _Function(NamedTuple):
    """What a function's file and name say about it."""

    phase: str
    #: Whether it may run in the middle of any other phase.
    interrupts: bool
    #: Whether only its name says that it is a pause.
    is_guess: bool
    #: 2 for the script's, 1 for a package's, and 0 for one that is never shown.
    interest: int


def read_stack(thread: int, training: Container[tuple[str, str]] = ()) -> Reading | None:
    """Read a thread's phase and line. None if the thread is gone.

    `training` has the file and the name of the functions that lead to a backward pass. This holds
    on to no frame, and does nothing meanwhile that would let the thread run.
    """
    frames = stacks.current_frames()
    frames.pop(get_ident(), None)  # or the frames would be part of a cycle
    frame = frames.get(thread)
    if frame is None:
        return None
    innermost = [frame]
    if is_backward(frame.f_code.co_filename):
        # On a GPU, backward runs on a thread of torch's while its caller waits.
        known = {t.ident for t in all_threads() if not t.name.startswith("Dummy-")}
        innermost[:0] = [found for ident, found in frames.items() if ident not in known][:1]
    phase, interruption, line, interest = "", "", None, 0
    batches = None
    for frame in innermost:
        while frame is not None:
            code = frame.f_code
            function = _describe(code.co_filename, code.co_name)
            is_training = function.is_guess and (code.co_filename, code.co_name) in training
            if function.phase and not is_training:
                phase = _outer_phase(function.phase, phase)
                interruption = function.phase if function.interrupts else interruption
                if function.phase == pace.DATA and batches is None:
                    batches = batches_yielded(frame)
            if function.interest > interest:
                line, interest = (code.co_filename, frame.f_lineno, code.co_name), function.interest
            frame = frame.f_back
    file = innermost[0].f_code.co_filename
    return Reading(interruption or phase or pace.OTHER, line, file, batches)


def _outer_phase(outer: str, inner: str) -> str:
    """The phase that counts where one runs inside another: mostly the outer one.

    A DataLoader's transform may be a module, but Lightning trains inside the optimizer.
    """
    return inner if inner and outer in (pace.OPTIMIZER, pace.OTHER) else outer


@lru_cache(maxsize=4096)
def _describe(file: str, name: str) -> _Function:
    interest = 2 if stacks.is_script(file) else int(stacks.is_package(file))
    if name == "__del__" and interest:
        return _Function(pace.GC, True, False, interest)
    of_torch = frames.phase_of(file, name)
    if of_torch or not interest:
        return _Function(
            _PHASES_OF_TORCH.get(of_torch, ""), of_torch == frames.COMPILING, False, interest
        )
    if _NAME_OF_PAUSE.fullmatch(name):
        return _Function(pace.PAUSE, False, True, interest)
    return _Function(pace.OTHER if name == "closure" else "", False, False, interest)
