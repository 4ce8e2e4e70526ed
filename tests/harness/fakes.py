"""GPUs and NCCL for a machine that has neither. gloo still moves the data, between real ranks."""

import itertools
import json
import os
import threading
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_Work = torch._C._distributed_c10d.Work
_is_completed = _Work.is_completed  # as it is before safedist patches it


class Gpus:
    """Call before init. Everything that is asked of the GPUs is noted in `calls`."""

    def __init__(self, count, collectives_return_work=True, counts_completions=False):
        self.current, self.calls, self.barrier_devices = None, [], []
        self.init_arguments, self.init_variables = {}, {}
        self._count, self._queued = count, []
        #: Set where the work must stay unfinished, as on NCCL, when gloo fails it for a lost peer.
        self.never_finishes = False
        self._fake_cuda()
        self._fake_nccl(collectives_return_work)
        if counts_completions:
            torch._C._distributed_c10d._dump_nccl_trace_json = self._status

    def enqueue(self, work):
        self._queued.append(work)

    def _is_finished(self, work):
        return not self.never_finishes and _is_completed(work)

    def _status(self, includeCollectives):
        assert not includeCollectives, "the list of collectives queries CUDA events"
        done = len(list(itertools.takewhile(self._is_finished, self._queued)))
        counts = {"last_enqueued_collective": len(self._queued), "last_completed_collective": done}
        return json.dumps({"pg_status": {"0": counts}})

    def finish_queued_work(self):
        """Block as `.item()` does: in no collective, and out of safedist's sight."""
        while not all(map(self._is_finished, self._queued)):
            time.sleep(0.05)

    def _touch(self, name, result=None):
        if threading.current_thread() is not threading.main_thread():
            os.write(2, f"GPU touched from another thread: {name}\n".encode())
        self.calls.append(name)
        return result

    def _set_device(self, device):
        self.current = self._touch("set_device", getattr(device, "index", device))

    def _fake_cuda(self):
        stream = SimpleNamespace(synchronize=lambda: self._touch("Stream.synchronize"))
        cuda = torch.cuda
        cuda.is_available = lambda: self._touch("is_available", True)
        cuda.device_count = lambda: self._touch("device_count", self._count)
        cuda.is_initialized = lambda: self._touch("is_initialized", self.current is not None)
        cuda.current_device = lambda: self._touch("current_device", self.current or 0)
        cuda.current_stream = lambda device=None: self._touch("current_stream", stream)
        cuda.synchronize = lambda device=None: self._touch("synchronize")
        cuda.set_device = self._set_device
        dist.is_nccl_available = lambda: True
        for name in ("is_completed", "is_success", "result", "get_future"):
            setattr(_Work, name, self._guarded(name, getattr(_Work, name)))

    def _guarded(self, name, method):
        return lambda work: self._touch(f"Work.{name}", method)(work)

    def _fake_nccl(self, return_work):
        real_init, real_barrier = dist.init_process_group, dist.ProcessGroup.barrier

        def init_process_group(backend, **options):
            self.init_arguments = {"backend": backend, **options}
            self.init_variables = dict(os.environ)
            if backend == "nccl":
                dist.get_backend = c10d.get_backend = lambda group=None: "nccl"
            options.pop("device_id", None)
            real_init("gloo", **options)

        def barrier(group, opts=None):
            self.barrier_devices.append(list(getattr(opts, "device_ids", [])))
            return real_barrier(group, c10d.BarrierOptions())

        def enqueuing(real):
            def enqueue(group, *args):
                self._queued.append(real(group, *args))
                return _Enqueued() if return_work else None

            return enqueue

        dist.init_process_group, dist.ProcessGroup.barrier = init_process_group, barrier
        dist.ProcessGroup.allreduce = enqueuing(dist.ProcessGroup.allreduce)
        dist.ProcessGroup.recv = enqueuing(dist.ProcessGroup.recv)


class _Enqueued:
    """NCCL's wait() only orders streams, and returns at once."""

    def wait(self):
        return True
