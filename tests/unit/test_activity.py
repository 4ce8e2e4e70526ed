"""Real processes that work, or only wait. A crowded host may make one that waits look busy."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from harness.processes import wait_until
from safedist._system.proc import busy_children, descriptors, procfs, syscalls
from safedist._system.proc.activity import Activity

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

STEP = 0.4
PRELUDE = """
import ctypes, os, select, socket, subprocess, sys, threading, time
def name(text): ctypes.CDLL(None).prctl(15, text.encode())
def ready(): print(flush=True)
def spin():
    while True: pass
def thread(target): threading.Thread(target=target).start()
def in_child(target):
    if os.fork() == 0: target()
    os.wait()
def download():
    # With a timeout it sleeps in poll, so only the socket's counters show the work.
    source = socket.create_connection(("127.0.0.1", int(sys.argv[1])), timeout=600)
    ready()
    while source.recv(65536): pass
"""
WORKING = {
    "computes": "ready(); spin()",
    "computes in a thread": "thread(spin); ready(); time.sleep(600)",
    "computes in the child of a thread": "thread(lambda: in_child(lambda: (ready(), spin())))",
    "writes slowly": """
file = open("out", "wb", 0); ready()
while True: file.write(bytes(2000)); time.sleep(0.05)""",
    "downloads slowly": "download()",
    "has a child that downloads slowly": "in_child(download)",
    "reads a very slow stream": """
source = socket.create_connection(("127.0.0.1", int(sys.argv[1]))); source.send(b"slow"); ready()
while source.recv(1): pass""",
    "runs short-lived children": """
ready()
while True: subprocess.run("true"); time.sleep(0.1)""",
    "writes in short-lived threads": """
file = open("out", "wb", 0); ready()
while True: thread(lambda: file.write(bytes(2000))); time.sleep(0.05)""",
    "has wandb fetch an artifact": "in_child(lambda: (name('wandb-core'), download()))",
}
WAITING = {
    "sleeps": "ready(); time.sleep(600)",
    "reads a fifo": "os.mkfifo('p'); fifo = os.open('p', os.O_RDWR); ready(); os.read(fifo, 1)",
    "polls": """
ready()
while not os.path.exists("done"): time.sleep(0.01)""",
    "polls and prints": """
log = open("log", "w"); ready()
while True: print("still waiting", file=log, flush=True); time.sleep(0.2)""",
    "has a child that polls": """
def poll():
    ready()
    while True: select.select([], [], [], 0.2)
in_child(poll)""",
    "has a busy thread of torch's": "thread(lambda: (name('pt_nccl_watchdg'), ready(), spin()))",
    "has wandb sample the host": """
def sample():
    name("wandb-core"); ready()
    while True: open("/proc/meminfo").read(); time.sleep(0.05)
in_child(sample)""",
}


@pytest.fixture
def port():
    """A server that sends 160 kB a second, or 20 bytes to a client that asks for it."""
    server = socket.create_server(("127.0.0.1", 0))

    def serve():
        with contextlib.suppress(OSError), server.accept()[0] as client:
            size = 8000
            while True:
                time.sleep(0.05)
                with contextlib.suppress(BlockingIOError):
                    size = 1 if client.recv(4, socket.MSG_DONTWAIT) else size
                client.sendall(bytes(size))

    serving = threading.Thread(target=serve, daemon=True)
    serving.start()
    yield server.getsockname()[1]
    server.shutdown(socket.SHUT_RDWR)
    server.close()
    serving.join(10)


@pytest.fixture
def start(tmp_path, port):
    started = []

    def start(code):
        command = [sys.executable, "-S", "-c", PRELUDE + code, str(port)]
        child = subprocess.Popen(
            command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True
        )
        started.append(child)
        assert child.stdout.readline()
        return child.pid

    yield start
    for child in started:
        os.killpg(child.pid, signal.SIGKILL)
        child.stdout.close()
        child.wait()


def looks(activity, count):
    for _ in range(count):
        yield activity.has_worked()
        time.sleep(STEP)


def keeps_working(activity):
    """The test's own server may be starved for a moment, but not for two looks in a row."""
    seen = list(looks(activity, 5))
    return all(one or other for one, other in zip(seen[1:], seen[2:]))


def comes_to_rest(activity):
    return not all(looks(activity, 100))


@pytest.mark.parametrize("case", WORKING)
def test_a_process_is_at_work_that(case, start):
    assert keeps_working(Activity(start(WORKING[case])))


@pytest.mark.parametrize("case", WAITING)
def test_a_process_is_idle_that(case, start):
    activity = Activity(start(WAITING[case]))
    assert activity.has_worked()
    assert comes_to_rest(activity)


def test_traffic_on_an_ignored_port_is_no_work(start, port):
    assert comes_to_rest(Activity(start("download()"), ignored_ports=[port]))


def test_a_starved_process_is_at_work(start):
    pinned = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    start(pinned + "ready(); spin()")
    starved = "ready(); os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0)); spin()"
    assert all(looks(Activity(start(pinned + starved)), 5))


def test_a_process_can_watch_itself(start, tmp_path):
    code = f"""
sys.path[:] = {sys.path!r}
from safedist._system.proc.activity import Activity
def watch():
    activity = Activity(os.getpid(), lambda: [threading.get_native_id()])
    def look(): time.sleep({STEP}); return activity.has_worked()
    while look(): pass
    wake.set(); awake.wait()
    open("seen", "w").write(str([look() for _ in range(3)]))
    ready()
wake, awake = threading.Event(), threading.Event()
thread(watch); wake.wait(); awake.set(); spin()
"""
    start("import signal; signal.alarm(90)" + code)
    assert (tmp_path / "seen").read_text() == "[True, True, True]"


@pytest.mark.parametrize("missing", ["schedstat", "io", "sockets"])
def test_without_a_counter_every_wakeup_is_work(missing, start, monkeypatch):
    hide(monkeypatch, missing)
    if missing == "sockets":
        monkeypatch.setattr(descriptors, "bytes_moved", lambda *_: None)
    assert keeps_working(Activity(start(WAITING["polls"])))
    assert comes_to_rest(Activity(start(WAITING["sleeps"])))


def test_children_are_found_where_the_kernel_does_not_list_them(start, monkeypatch):
    hide(monkeypatch, "children")
    assert keeps_working(Activity(start("in_child(lambda: (ready(), spin()))")))


def test_a_process_that_cannot_be_seen_is_not_idle():
    assert all(looks(Activity(2**22 + 1), 2))


def hide(monkeypatch, file):
    read = procfs.read_bytes
    monkeypatch.setattr(
        procfs, "read_bytes", lambda p, **how: None if p.endswith(f"/{file}") else read(p, **how)
    )


def test_a_child_whose_call_is_hidden_may_go_on(monkeypatch):
    def hiding(path):
        return "" if path.endswith("/syscall") else procfs.read(path)

    with subprocess.Popen("cat", stdin=subprocess.PIPE) as reader:
        child = busy_children.Child(reader.pid, serves_rank=False, only_polls=False)
        wait_until(lambda: busy_children.seconds_until_child_goes_on(child, ()), "its read")
        monkeypatch.setattr(syscalls, "read", hiding)
        assert busy_children.seconds_until_child_goes_on(child, ()) == 0


def test_where_no_runs_are_counted_a_sleeping_process_is_idle(monkeypatch):
    read_bytes = procfs.read_bytes

    def without_schedstat(path, **options):
        return None if path.endswith("/schedstat") else read_bytes(path, **options)

    monkeypatch.setattr(procfs, "read_bytes", without_schedstat)
    monkeypatch.setattr(syscalls, "wakeups", lambda pid, thread: 0)
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as reader:
        activity = Activity(reader.pid)
        assert wait_until(lambda: not activity.has_worked(), "an idle look", 20)
