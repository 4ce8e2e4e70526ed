"""`report` and `status` refuse, in one line, what no job can have written."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.processes import base_environment, wait_until

REPORT = json.loads((Path(__file__).parents[1] / "samples" / "report-1.json").read_text())
COMMAND = (
    "import resource, sys, safedist._commands.main as cli;"
    "resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)); sys.exit(cli.main())"
)


def start(command, folder):
    return subprocess.Popen(
        [sys.executable, "-c", COMMAND, command, folder],
        env={**base_environment(), "TMPDIR": str(folder)},
        stderr=subprocess.PIPE,
        text=True,
    )


def refusal(process):
    try:
        (line,) = process.communicate(timeout=60)[1].splitlines()
    finally:
        process.kill()
    assert process.returncode == 2
    return line


def state(*groups, rank=0):
    positions = {str(n): {"members": text, "backend": "gloo"} for n, text in enumerate(groups)}
    return {"rank": rank, "positions": positions}


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (lambda: [[]] * 1_100_000, "items, and the limit is 2,000,000"),
        (lambda: state(rank=1_000_000), "1,000,001 ranks, and the limit is 262,144"),
        (lambda: state(", ".join(["0-200000"] * 5000)), "repeat or are out of order"),
        (lambda: state(*(f"{n}-200000" for n in range(5000))), "ranges add up to more"),
        (lambda: {**REPORT, "ranks": [state(f"{n}-200000") for n in range(32)]}, "ranges add up"),
        (lambda: {"rank": 0, "facts": json.loads('{"a":' * 40 + "0" + "}" * 40)}, "32 levels"),
        (lambda: {**REPORT, "ranks": [{"rank": 0}] * 9000}, "9,000 entries in 'ranks'"),
    ],
    ids=["items", "rank", "repeats", "groups", "states", "depth", "entries"],
)
def test_report(tmp_path, content, says):
    (tmp_path / "report.json").write_text(json.dumps(content()))
    assert says in refusal(start("report", tmp_path))


def test_report_does_not_read_a_file_that_is_too_large(tmp_path):
    (tmp_path / "report.json").touch()
    os.truncate(tmp_path / "report.json", 2 << 30)
    assert "2,048.0 MiB, and the limit is 64" in refusal(start("report", tmp_path))


def test_status(tmp_path):
    process = start("status", tmp_path)
    (request,) = wait_until(lambda: list(tmp_path.glob(".safedist-status/*.ask")), "a request")
    answer = {"schema": 1, "folder": "job", "ranks": [{"snapshot": state("0-999999999")}]}
    (tmp_path / "draft").write_text(json.dumps(answer))
    (tmp_path / "draft").rename(request.with_suffix(".job.json"))
    assert "the limit is 262,144" in refusal(process)
