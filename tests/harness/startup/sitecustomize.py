"""Runs first in every Python of a job with GPUs, a launcher's workers included."""

import ctypes
import os
import threading


def name_threads_for_the_rig(name_this_thread):
    # A new thread calls this first, and it leaves no frame on the stacks that safedist reads.
    set_native_id = threading.Thread._set_native_id

    def set_native_id_and_name(thread):
        set_native_id(thread)
        name_this_thread(thread.name.encode())

    threading.Thread._set_native_id = set_native_id_and_name


def name_host_for_nccl():
    """Fill in the pattern TEST_NCCL_HOST, since a launcher gives all workers the same variables.

    The name stays out of os.environ, or safedist too would take a node's ranks for several hosts.
    """
    if "TEST_NCCL_HOST" in os.environ and "LOCAL_RANK" in os.environ:
        os.putenv("NCCL_HOSTID", os.environ["TEST_NCCL_HOST"].format(**os.environ))


_process = ctypes.PyDLL(None)
if hasattr(_process, "fakegpu_name_this_thread"):
    name_threads_for_the_rig(_process.fakegpu_name_this_thread)
name_host_for_nccl()
