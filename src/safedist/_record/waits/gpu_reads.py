"""Whether a trainer that awaits its GPU is held up by a hung collective, or may go on by itself.

A collective runs on a stream of its own. It holds up a read only if both of these hold:

1. The script's stream has been told to await the collective. A returned `wait` does that. A future,
   a functional collective and FSDP do it later, and DDP does it at the end of backward.
2. The read awaits all that is queued on that stream, and not an event, another stream or GPU.

Only the trainer could ask CUDA about either, so whatever could make one false is a doubt.
"""

from __future__ import annotations

import threading
from typing import Iterable, Mapping, Sequence

from ..._base.frames import Frame
from ..._system.python import stacks
from ..._system.python.instructions import operation_at
from ..._system.torch import streams
from ..._system.torch_text.frames import is_torchs, may_wait_for_collective
from ..calls.recorder import Recorder


class GpuReads:
    """Owns the answer for the trainer's present standstill. Used only under the observer's lock."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.own_streams = streams.OwnStreams()
        #: The start of the standstill for which the process was last searched, and the answer.
        self._searched = 0.0, False

    def may_end(
        self,
        trainer: int,
        threads: Mapping[int, Sequence[Frame]],
        since: float,
        issued_from: Iterable[Frame],
    ) -> bool:
        """`since` is when the trainer came to stand still, `issued_from` the lines of its waits."""
        stack = threads.get(trainer, [])
        if _is_in_backward_hook(trainer, threads):
            return True
        if all(may_wait_for_collective(frame.file) for frame in stack[-2:]):
            return False  # the parts of torch that communicate await what they have issued
        if self._recorder.has_callbacks or _awaits_one_stream(trainer):
            return True
        if self._searched[0] != since:
            files = {frame.file for frame in (*stacks.own_frames(stack), *issued_from)}
            found = streams.has_unawaited_collective() or self.own_streams.may_read_elsewhere(files)
            self._searched = since, found
        return self._searched[1]


def _awaits_one_stream(thread: int) -> bool:
    """Whether a thread stands in the `synchronize` of a stream or an event, and not of a GPU."""
    spot = stacks.spots([thread]).get(thread)
    if spot is None or not is_torchs(file := spot[0].co_filename):
        return spot is not None and operation_at(*spot) == "synchronize"
    return file.endswith("/torch/cuda/streams.py")


def _is_in_backward_hook(trainer: int, threads: Mapping[int, Sequence[Frame]]) -> bool:
    """Whether a thread of autograd's runs the user's code."""
    others = threads.keys() - {trainer, threading.main_thread().ident}
    native = (threads[i] for i in others if threads[i] and threads[i][0].file != threading.__file__)
    return any(map(stacks.own_frames, native))
