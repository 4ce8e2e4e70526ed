"""What takes the place of torch, the clock and /proc. All above them is safedist's own."""

import contextlib
import math
import threading
from types import SimpleNamespace
from unittest import mock

from safedist._base.frames import Frame
from safedist._base.log import log
from safedist._findings.obstacles.probe import ObstacleFinder
from safedist._record import box_writer, observer, past_calls
from safedist._record.calls import groups as recorded_groups
from safedist._record.calls import native, recorder, steps, transfer_counts
from safedist._record.waits import finder as waits
from safedist._record.waits import threads as stillness
from safedist._record.waits.progress import Progress, ProgressSource, Unfinished
from safedist._system.proc import procfs
from safedist._system.python import stacks
from safedist._system.torch import groups, hooks
from safedist._system.torch.traits import Traits

SCRIPT = "/project/train.py"
AUTOGRAD = "/site-packages/torch/autograd/graph.py"
CUDA = "/site-packages/torch/cuda/__init__.py"
C10D = "/site-packages/torch/distributed/distributed_c10d.py"
FUNCTIONAL = "/site-packages/torch/distributed/_functional_collectives.py"
#: For each of these files, a function that stands in it and calls a hook, as C++ would.
CALLERS = {
    file: eval(compile("lambda hook, arguments: hook(arguments)", file, "eval"))
    for file in (SCRIPT, AUTOGRAD, CUDA, C10D, FUNCTIONAL)
}
NO_SIGNALS = SimpleNamespace(received=lambda: None, catches_sigterm=bool, stack_of_worker=None)


class Process:
    """One rank's clock, and what /proc and its stack show of it."""

    #: The one whose code runs now.
    current = None

    def __init__(self):
        self.now, self.file, self.moves, self.is_asleep = 1000.0, SCRIPT, 0, False


class ProcessGroup(ProgressSource):
    """One rank's object for a group. It is also that group's flight recorder."""

    def __init__(self, release, works):
        self.release, self._works = release, works
        self.sequence_number, self.hook, self._transfers = 0, None, []
        has_recorder = release.has_recorder
        self.traits = Traits("", has_recorder, counts_transfers_apart=has_recorder)

    def _get_sequence_number_for_group(self):
        if not self.release.has_counter:
            raise RuntimeError("this backend keeps no count")
        return self.sequence_number

    def note_taken(self, step):
        is_apart = self.release.is_on_device and self.traits.counts_transfers_apart
        self.sequence_number += not (step.is_transfer and is_apart)

    def follow(self, calls, work):
        self._transfers.append((calls[0], work))

    def progress(self, group, issued, records):
        if not self.release.has_recorder:
            return Progress()
        transfers = [call for call, work in self._transfers if not work.completed_at]
        oldest = next((work for work in self._works if not work.completed_at), None)
        if oldest is None:
            return Progress(issued, None, transfers, knows_transfers=True)
        has_begun = oldest.has_begun if self.release.has_hooks else None
        unfinished = Unfinished(oldest.place, has_begun=has_begun)
        return Progress(oldest.place - 1, unfinished, transfers, knows_transfers=True)


def tensor_for(step, release):
    device = SimpleNamespace(type="cuda" if release.is_on_device else "cpu", index=0)
    is_cuda = release.is_on_device
    return SimpleNamespace(dtype="float32", shape=(step.size,), device=device, is_cuda=is_cuda)


def _now():
    return Process.current.now


def _switch_hooks(process_group, are_on, before, after):
    process_group.hook = before if are_on else None


def _raise(what, error):
    raise AssertionError(f"safedist could not {what}") from error


@contextlib.contextmanager
def standing_in():
    main = threading.main_thread().ident

    def spots(threads):
        return {main: (CALLERS[Process.current.file].__code__, Process.current.moves)}

    def all_stacks():
        files = dict.fromkeys([SCRIPT, Process.current.file])
        return {main: [Frame(file, 1, "main") for file in files]}

    replacements = [
        *((module, "monotonic", _now) for module in (recorder, steps, native)),
        *((module, "monotonic", _now) for module in (observer, stillness, box_writer, past_calls)),
        (stillness, "_SUSPENDED", math.inf),  # a simulated rank's clock jumps
        (transfer_counts, "_MOST_CHANNELS", 6),  # so that short programs overflow the table
        (groups, "is_registered", lambda process_group: True),
        (groups, "backends_of", lambda process_group: {process_group.release.backend}),
        (recorded_groups, "traits_of", lambda process_group, backends: process_group.traits),
        (waits, "source_for", lambda group, process_group: process_group),
        (hooks, "exist", lambda process_group: process_group.release.has_hooks),
        (hooks, "switch", _switch_hooks),
        (hooks, "read", lambda arguments: arguments.call),
        (stacks, "spots", spots),
        (stacks, "all_stacks", all_stacks),
        (stacks, "places_of", lambda frame: stacks.as_places(all_stacks()[main])),
        (procfs, "main_thread_cpu", lambda: Process.current.moves),
        (procfs, "main_thread_is_asleep", lambda: Process.current.is_asleep),
        (procfs, "memory_use", lambda pid: ""),
        (ObstacleFinder, "glance", lambda self, thread: None),
        (log, "trouble", _raise),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, value in replacements:
            patches.enter_context(mock.patch.object(owner, name, value))
        yield
