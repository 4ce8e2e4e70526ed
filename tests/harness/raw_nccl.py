"""NCCL's C interface, for scripts that test the rig itself, whatever torch's backends do."""

import ctypes
import os
import threading
import time
from pathlib import Path

import torch

from . import cues
from .plain import own_gpu

FLOAT32, SUM, MAX = 7, 0, 2
INVALID_ARGUMENT, IN_PROGRESS = 4, 7
# How long a call is watched before it counts as blocked.
_PATIENCE = 0.3

_nccl = ctypes.CDLL(None)  # where the rig is preloaded


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Comm:
    """A communicator of all ranks. Its calls go to the default stream, and return NCCL's code."""

    def __init__(self, device=None):
        torch.cuda.set_device(own_gpu() if device is None else device)
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        path, unique = Path("unique-id"), _UniqueId()
        if rank == 0:
            _nccl.ncclGetUniqueId(ctypes.byref(unique))
            path.write_bytes(bytes(unique))
            cues.give(path.name)
        cues.wait_for(path.name)
        unique = _UniqueId.from_buffer_copy(path.read_bytes())
        self.handle = ctypes.c_void_p()
        self.code = _nccl.ncclCommInitRank(ctypes.byref(self.handle), size, unique, rank)

    def call(self, name, *arguments):
        return getattr(_nccl, f"ncclComm{name}")(self.handle, *arguments)

    def state(self):
        state = ctypes.c_int()
        self.call("GetAsyncError", ctypes.byref(state))
        return state.value

    def await_ready(self):
        while self.state() == IN_PROGRESS:
            time.sleep(0.01)
        assert self.state() == 0

    def _issue(self, name, tensor, buffers, *arguments):
        pointers = [ctypes.c_void_p(tensor.data_ptr())] * buffers
        count, function = ctypes.c_size_t(tensor.numel()), getattr(_nccl, f"nccl{name}")
        return function(*pointers, count, FLOAT32, *arguments, self.handle, None)

    def all_reduce(self, tensor, op=SUM):
        return self._issue("AllReduce", tensor, 2, op)

    def broadcast(self, tensor, root):
        return self._issue("Broadcast", tensor, 2, root)

    def reduce(self, tensor, root):
        return self._issue("Reduce", tensor, 2, SUM, root)

    def gather(self, tensor, root):
        """Gathers the first element."""
        return self._issue("Gather", tensor[:1], 2, root)

    def send(self, tensor, peer):
        return self._issue("Send", tensor, 1, peer)

    def recv(self, tensor, peer):
        return self._issue("Recv", tensor, 1, peer)


def blocks_until(cue, function, *arguments):
    """Assert that the call blocks this rank's host, then give `cue` and wait for the call."""
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    thread.join(_PATIENCE)
    assert thread.is_alive(), "the call did not block"
    cues.give(cue)
    thread.join()


def stream_is_held():
    time.sleep(_PATIENCE)
    return not torch.cuda.current_stream().query()
