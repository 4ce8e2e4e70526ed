"""The rig's switches, for scripts. `busy` and `wedge` also work on real GPUs."""

import ctypes
import os

import torch

_process = ctypes.CDLL(None)
IS_RIG = hasattr(_process, "fakegpu_calls")
ECC_UNCORRECTABLE, ILLEGAL_ADDRESS = 214, 700


def _ask_rig(name, *arguments):
    if not IS_RIG:
        raise RuntimeError(f"fakegpu.{name}() needs the rig: mark the test rig_only")
    function = getattr(_process, f"fakegpu_{name}")
    function.restype = ctypes.c_uint64
    return function(*arguments)


def _cycles_per_second():
    if IS_RIG:
        return 1e9
    # Old torch does not tell the clock. No GPU is much faster than 2 GHz, so the wait is not short.
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return getattr(properties, "clock_rate", 2e6) * 1e3


def busy(seconds):
    """Hold the current stream with one long kernel. The call returns at once."""
    torch.cuda._sleep(int(seconds * _cycles_per_second()))


def wedge():
    """Stall the current stream for ever, as a hung kernel does."""
    busy(1e6)


def fail_kernel(error=ILLEGAL_ADDRESS):
    """Launch a kernel that fails. The call returns at once.

    When the current stream gets there, nothing more runs, and CUDA calls return `error` for ever.
    """
    _ask_rig("fail_kernel", ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), error)


def add_fault(kind, value=1):
    """Have NVML show a fault of the current GPU to every process of this host.

    `kind` is "xid", "ecc", "lost", "remap", "recovery", "throttle", "utilization" or "hang".
    """
    if "FAKEGPU_FAULTS" not in os.environ:
        raise RuntimeError("fakegpu.add_fault() needs FAKEGPU_FAULTS, a file for each host")
    _ask_rig("add_fault", kind.encode(), value)


def fail_memory():
    """An uncorrectable ECC error, as NVML and CUDA each show it."""
    add_fault("ecc")
    add_fault("xid", 48)
    fail_kernel(ECC_UNCORRECTABLE)


def cut_links():
    """From now on no NCCL call of this rank completes, and nothing arrives from it."""
    torch.cuda.synchronize()
    _ask_rig("cut_links")


def contexts():
    """The devices on which this process has opened a context."""
    mask = _ask_rig("contexts")
    return [device for device in range(64) if mask >> device & 1]


def calls():
    """How many CUDA and NCCL calls this process has made."""
    return _ask_rig("calls")


def calls_of_this_thread():
    return _ask_rig("calls_of_this_thread")
