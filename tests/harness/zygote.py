"""Imports torch and safedist once, and forks a process for each request. That saves seconds.

A child runs its script as `__main__` at the top of the stack, so that the excepthook, atexit and
the interpreter's shutdown all behave as under `python train.py`. Started with `python -c`,
and the descriptor of a listening socket. It ends when its standard input closes.
"""


def _preload():
    import atexit
    import contextlib
    import ctypes
    import gc
    import importlib
    import sys

    compiler = {}

    @atexit.register  # the first to be registered runs last
    def spare_the_compiler():
        """A script that has not imported the compiler would not spend time on freeing it."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(compiler))
        for name in compiler:
            sys.modules.pop(name, None)

    for name in ("torch.distributed", "safedist._job.init"):
        importlib.import_module(name)
    before = set(sys.modules)
    # DDP's constructor imports the compiler on new torch.
    with contextlib.suppress(ImportError):
        importlib.import_module("torch._dynamo")
    compiler.update((name, sys.modules[name]) for name in sys.modules.keys() - before)
    gc.freeze()


def _serve():
    import contextlib
    import json
    import os
    import select
    import socket
    import sys
    import time

    listener = socket.socket(fileno=int(sys.argv[1]))
    status_files = {}
    while True:
        for pid in list(status_files):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                with contextlib.suppress(FileNotFoundError):  # its test has been broken off
                    os.symlink(str(code), status_files.pop(pid))
        ready = select.select([0, listener], [], [], 0.05)[0]
        if 0 in ready:
            os._exit(0)
        if not ready:
            continue
        with listener.accept()[0] as client, client.makefile("rb") as lines:
            request = json.loads(lines.readline())
            pid = os.fork()
            if pid:
                status_files[pid] = request["status"]
                client.sendall(b"%d\n" % pid)
                continue
        listener.close()
        os.setsid()
        os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["env"])
        if "TEST_NCCL_HOST" in os.environ:
            sys.modules["sitecustomize"].name_host_for_nccl()
        sys.modules["tempfile"].tempdir = None
        # safedist notes the working folder on import, which was before this rank had its own.
        for name, module in list(sys.modules.items()):
            if name.startswith("safedist.") and hasattr(module, "STARTED_IN"):
                module.STARTED_IN = request["cwd"]
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, path in ((1, request["stdout"]), (2, request["stderr"])):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        sys.argv[:] = [request["script"]]
        globals()["__file__"] = request["script"]
        while os.path.exists(request["hold"]):
            time.sleep(0.02)
        with open(request["script"]) as file:
            return compile(file.read(), request["script"], "exec")


_preload()
exec(_serve())
