"""Imports torch once and forks a process for each request, which saves seconds for every rank.

A child runs its script as `__main__` at the top of the stack, so that the excepthook, atexit and
the interpreter's shutdown all behave as under `python train.py`. Started with `python -c`.
"""


def _serve():
    import contextlib
    import gc
    import importlib
    import json
    import os
    import select
    import sys

    # DDP's constructor imports the compiler on new torch.
    for name in ("torch.distributed", "torch._dynamo", "structlog", "tenacity"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    status_files, unread = {}, b""
    while True:
        for pid in list(status_files):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                os.symlink(str(code), status_files.pop(pid))
        if not select.select([0], [], [], 0.05)[0]:
            continue
        chunk = os.read(0, 1 << 20)
        if not chunk:
            os._exit(0)
        unread += chunk
        if not unread.endswith(b"\n"):
            continue
        request, unread = json.loads(unread), b""
        pid = os.fork()
        if pid:
            status_files[pid] = request["status"]
            os.write(1, b"%d\n" % pid)
            continue
        os.setsid()
        os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["env"])
        sys.modules["tempfile"].tempdir = None
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, path in ((1, request["stdout"]), (2, request["stderr"])):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        sys.argv[:] = [request["script"]]
        globals()["__file__"] = request["script"]
        with open(request["script"]) as file:
            return compile(file.read(), request["script"], "exec")


exec(_serve())
