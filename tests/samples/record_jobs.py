"""Keep what this release leaves of some failed jobs: python tests/samples/record_jobs.py NAME

The archives go into the folder NAME beside this file, with what `safedist report` makes of them.
"""

import contextlib
import importlib
import io
import json
import multiprocessing
import os
import runpy
import signal
import socket
import struct
import sys
import tempfile
import time
import zipfile
import zlib
from pathlib import Path

import safedist
from safedist._commands.main import main
from safedist._system.boxes import blackbox

SCRIPT = """\
import os, signal, time
import torch, torch.distributed as dist
import safedist
safedist.init(timeout=int(os.environ["TIMEOUT"]))
rank, fault, x = dist.get_rank(), os.environ["FAULT"], torch.ones(4)
model = safedist.wrap_ddp(torch.nn.Linear(4, 2))
for step in range(4):
    if step == 3:
        open(f"last-step-{rank}", "w").close()
    if step == 3 and rank == 1 and fault == "stuck":
        time.sleep(600)
    if step == 3 and rank == 1 and fault in ("SIGSTOP", "SIGKILL"):
        os.kill(os.getpid(), getattr(signal, fault))
    model(x).sum().backward()
    if step == 3 and rank == 0 and fault == "unsent":
        time.sleep(600)
    if rank > 0 or (step == 3 and fault == "ring"):
        dist.recv(x, (rank - 1) % 3, tag=step)
    if rank < 2:
        dist.send(x, rank + 1, tag=step)
"""
#: Each job's fault, and whether it is killed before it can report.
JOBS = {
    "ddp-stuck": ("stuck", False),
    "ddp-died": ("SIGKILL", False),
    "recv-ring": ("ring", False),
    "ddp-stuck-and-killed": ("stuck", True),
    "ddp-frozen-and-killed": ("SIGSTOP", True),
    "recv-unsent-and-killed": ("unsent", True),
}
#: The ranks' own states are judged anew where the report is lost.
PARTS = {"report": "report.json", "states": "rank-*.json", "boxes": "rank-*.box"}


def summary_of(files, pattern):
    """What `safedist report` says of those of the files that match."""
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in files if Path(name).match(pattern)):
            Path(folder, name).write_bytes(files[name])
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert main(["report", "--json", folder]) == 0
    report = json.loads(output.getvalue())
    waits = [
        [state["rank"], *(wait[field] for field in ("group", "op", "peer", "evidence"))]
        for state in report["ranks"]
        for wait in state["waits"]
    ]
    scenes = [[s["ranks"], s["role"], s["waits_for"]] for s in report["overview"]["scenes"]]
    verdict = {field: report[field] for field in ("kind", "culprits", "summary")}
    return {**verdict, "waits": waits, "scenes": scenes}


def run_rank(folder, variables):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv, tempfile.tempdir = ["train.py"], folder
    runpy.run_path(f"{folder}/train.py", run_name="__main__")


def run_job(folder, fault, is_killed):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    Path(folder, "train.py").write_text(SCRIPT)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "3"}
    variables.update(GLOO_SOCKET_IFNAME="lo", SAFEDIST_HOST="node-0", FAULT=fault)
    variables.update(SAFEDIST_DIR=f"{folder}/reports", TIMEOUT="600" if is_killed else "15")
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=run_rank, args=(folder, {**variables, "RANK": r})) for r in "012"]
    for rank in ranks:
        rank.start()
    while is_killed and len(list(Path(folder).glob("last-step-*"))) < 3 and ranks[0].is_alive():
        time.sleep(0.2)
    ranks[0].join(8 if is_killed else 200)
    for rank in ranks:
        rank.join(0 if is_killed else 20)
        if rank.is_alive():
            os.kill(rank.pid, signal.SIGSTOP)  # or it would see the first one die
    for rank in ranks:
        rank.kill()
        rank.join()


def without_paths(data, folder):
    """A black box has fixed offsets, so each path gives way to one of the same length."""
    package = str(Path(safedist.__file__).parents[1])
    paths = {sys.prefix: "/opt/env", sys.base_prefix: "/opt/py", package: "/opt/src"}
    paths.update({folder: "/home/project", str(Path(__file__).resolve().parent): "/opt/tools"})
    for path in sorted(paths, key=len, reverse=True):
        data = data.replace(path.encode(), paths[path].ljust(len(path), "_")[: len(path)].encode())
    if not data.startswith(b"safedist"):
        return data
    box = bytearray(data)
    for start in (blackbox._IDENTITY_AT, *blackbox._STATE_AT):
        serial, length, _ = struct.unpack_from("<QII", box, start)
        checksum = zlib.crc32(box[start + 16 : start + 16 + length])
        struct.pack_into("<QII", box, start, serial, length, checksum)
    return bytes(box)


def record(name, target):
    fault, is_killed = JOBS[name]
    parts = ["boxes"] if is_killed else ["report", "states"]
    with tempfile.TemporaryDirectory() as folder:
        run_job(folder, fault, is_killed)
        paths = (path for part in parts for path in Path(folder).rglob(PARTS[part]))
        files = {path.name: without_paths(path.read_bytes(), folder) for path in paths}
    expected = {PARTS[part]: summary_of(files, PARTS[part]) for part in parts}
    with zipfile.ZipFile(target / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file, data in {**files, "expected.json": json.dumps(expected)}.items():
            archive.writestr(file, data)


if __name__ == "__main__":
    # These take seconds, so they are imported once for all the ranks that are forked.
    for module in ("torch._dynamo", "safedist._job.init", "safedist._job.wrap.wrap"):
        importlib.import_module(module)

    target = Path(__file__).with_name(sys.argv[1])
    target.mkdir(exist_ok=True)
    for name in sys.argv[2:] or JOBS:
        record(name, target)
