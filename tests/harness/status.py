"""Asking a job under test for its status."""

import json
import subprocess
import sys

STATUS = [sys.executable, "-m", "safedist", "status"]


def status(job, *words, node=0, code=0):
    result = subprocess.run(
        [*STATUS, *map(str, words)],
        cwd=job.folder,
        env=job.environment(node, {"SAFEDIST_DIR": None}),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)["jobs"] if "--json" in words else result.stdout + result.stderr


def line_of(job, text):
    lines = job.script.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)
