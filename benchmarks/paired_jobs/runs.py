"""Running one script as its launcher and its scheduler would, and noting what came of it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from dataclasses import dataclass

from harness.processes import running_in

from . import plans
from .scripts import END_MARK, write_script

#: Seconds. From SIGTERM to SIGKILL, as under torchrun. A blocked call times out well before.
_GRACE = 30
#: How long a stuck rank may be the only one left, before somebody cancels the job.
_PATIENCE = 3
#: No plan needs nearly this long.
_LIMIT = 120
#: An orphan has this long to finish its save, before it counts as left behind.
_AFTERMATH = plans.LONG_SAVE + 4
#: Between two starts, which take most of a job's CPU.
_SPACING = 0.4
_TURN_TO_START = threading.Lock()


@dataclass
class Outcome:
    #: None for a rank that still ran at the limit.
    codes: list[int | None]
    was_cancelled: bool
    #: By name, whole or not.
    files: dict[str, str]
    #: The kind of each of safedist's reports.
    reports: set[str]
    left_behind: int

    @property
    def succeeded(self):
        return set(self.codes) == {0} and not self.was_cancelled

    @property
    def whole_files(self):
        return {name: text for name, text in self.files.items() if text.endswith(END_MARK)}

    def __str__(self):
        files = [name + " (cut)" * (name not in self.whole_files) for name in sorted(self.files)]
        traits = [
            f"codes {self.codes}" + ", cancelled" * self.was_cancelled,
            ", ".join(files) or "no files",
            self.reports and f"reports: {', '.join(sorted(self.reports))}",
            self.left_behind and f"{self.left_behind} left behind",
        ]
        return "; ".join(filter(None, traits))


def run(plan, is_protected, make_job, copy_to):
    """Run the plan, and copy its script, its logs and its files to the folder `copy_to`."""
    with make_job() as job:
        saved = job.folder / "saved"
        saved.mkdir()
        job.script.write_text(write_script(plan, is_protected) + "\n")
        with _TURN_TO_START, job.together():
            for rank in range(plan.ranks):
                job.start_rank(rank, plan.ranks, rank * plan.nodes // plan.ranks, _variables(plan))
            time.sleep(_SPACING)
        was_cancelled = _supervise(job, plan)
        codes = job.codes
        left_behind = 0 if None in codes else _count_left_behind(job)
        job.end()
        shutil.copytree(job.folder, copy_to, symlinks=True, ignore=shutil.ignore_patterns("tmp"))
        files = {path.name: path.read_text() for path in saved.iterdir()}
        return Outcome(codes, was_cancelled, files, _reports(job.log), left_behind)


def _variables(plan):
    # torch waits four times this long between NCCL's timeout and its abort: by default a minute.
    before_abort = 5000 if plan.saves_past_timeout else 500
    return {"SAFEDIST_LOG": "json", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": before_abort}


def _supervise(job, plan):
    """Returns when the ranks have ended or at the limit: whether a stuck job was cancelled."""
    limit = time.monotonic() + _LIMIT
    signal_at = cancel_at = kill_at = None
    is_signal_due, was_cancelled = bool(plan.signal), False
    while None in (codes := job.codes) and (now := time.monotonic()) < limit:
        running = [rank for rank, code in enumerate(codes) if code is None]
        must_terminate = plan.launcher == "torchrun" and any(codes)
        if is_signal_due and all(job.gave(f"ready-{rank}") for rank in range(plan.ranks)):
            signal_at = signal_at or now + 1
            if now >= signal_at:
                is_signal_due = False
                must_terminate |= plan.signal == "SIGTERM"
                if plan.signal == "SIGUSR1":
                    _send(job, os.kill, signal.SIGUSR1)
        if plan.fault == "stuck" and running == [plan.culprit] and not kill_at:
            cancel_at = cancel_at or now + _PATIENCE
            was_cancelled = now >= cancel_at
        if not kill_at and (must_terminate or was_cancelled):
            kill_at = now + _GRACE
            _send(job, os.killpg, signal.SIGTERM)
        if kill_at and now >= kill_at:
            _send(job, os.killpg, signal.SIGKILL)
        time.sleep(0.1)
    return was_cancelled


def _send(job, kill, number):
    """As torchrun does, it spares the process group of a rank that has ended."""
    for pid in [process.pid for process in job.processes if process.poll() is None]:
        with contextlib.suppress(ProcessLookupError):
            kill(pid, number)


def _count_left_behind(job):
    deadline = time.monotonic() + _AFTERMATH
    while (left := running_in(job.folder)) and time.monotonic() < deadline:
        time.sleep(0.5)
    return len(left)


def _reports(log):
    """An entry may begin in the middle of a line of the script's, and be cut off by a kill."""
    entries = []
    for line in log.splitlines():
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line[line.index('{"logger"') :]))
    return {entry["kind"] for entry in entries if entry["event"] == "report"}
