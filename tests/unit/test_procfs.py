"""Reading /proc, and killing a tree of processes."""

import os
import signal
import subprocess
import sys
import time

import pytest

from safedist._system.proc import procfs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

FAMILY = """
import subprocess, sys, time
sleep = [sys.executable, "-c", "import time; time.sleep(30)"]
worker = subprocess.Popen(sleep)
cleaner = subprocess.Popen([*sleep, "torch_shm_manager"])
daemon = subprocess.Popen(sleep, start_new_session=True)
print(worker.pid, cleaner.pid, daemon.pid, flush=True)
time.sleep(30)
"""


def test_the_fields_of_stat_are_found_after_any_name():
    # Each field holds its own number in proc(5).
    stat = procfs.Stat(b"1 (a) (b) S " + " ".join(map(str, range(4, 53))).encode() + b"\n")
    assert (stat.name, stat.state) == ("a) (b", "S")
    assert (stat.parent, stat.group, stat.session, stat.flags) == (4, 5, 6, 9)
    assert (stat.minor_faults, stat.major_faults, stat.exit_status) == (10, 12, 52)
    assert (stat.cpu, stat.started) == ((14 + 15) * procfs.CPU_TICK, 22 * procfs.CPU_TICK)


def test_the_command_line_of_a_blocked_process_is_not_read(monkeypatch):
    monkeypatch.setattr(procfs, "stat_of", lambda *_: procfs.Stat(b"1 (python) D 0"))
    monkeypatch.setattr(procfs, "read", pytest.fail)
    assert not procfs.is_cleaner(1)


def test_killing_a_tree_spares_cleaners_and_other_sessions():
    with subprocess.Popen([sys.executable, "-c", FAMILY], stdout=subprocess.PIPE) as root:
        worker, *spared = map(int, root.stdout.readline().split())
        try:
            while not all(map(procfs.is_running, spared)):  # exec has yet to set their cmdline
                time.sleep(0.01)
            procfs.kill_tree(root.pid)
            assert root.wait(10) == -signal.SIGKILL
            deadline = time.monotonic() + 10
            while procfs.process(worker) and time.monotonic() < deadline:
                time.sleep(0.01)
            assert not procfs.process(worker)
            assert all(map(procfs.process, spared))
        finally:
            for pid in spared:
                os.kill(pid, signal.SIGKILL)
