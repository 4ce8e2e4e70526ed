"""Code or machine: what decides it, and what must not."""

import json
from dataclasses import replace

import pytest

from harness.made_up_states import position_after, wait_at
from safedist._core.evidence import obstacle, signs
from safedist._core.evidence.obstacle import Obstacle, Process
from safedist._core.evidence.signs import Sign
from safedist._core.snapshot import WORLD, Error, Evidence, Phase, Presence, Snapshot
from safedist._findings.judge import judge
from safedist._findings.machine import cause
from safedist._findings.machine.known_errors import KNOWN_ERRORS
from safedist._job.sinks import files
from safedist._system.launchers.schedulers import detect_scheduler

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"


def rank(number, waits=False, **fields):
    return Snapshot(
        number,
        f"node-{number}",
        pid=100 + number,
        gpu="2",
        positions={WORLD: position_after(5 + waits, "0-1")},
        waits=[wait_at(6, "barrier", Evidence.BLOCKED, 61, 60, blocks_script=True)] * waits,
        **fields,
    )


def crashed(message, traceback=""):
    return {"phase": Phase.CRASHED, "error": Error(message, traceback or message, [])}


def report_on(**fields):
    return judge([rank(0, waits=True), rank(1, **fields)]).report


def xid(number, gpu="2"):
    return Sign(signs.XID, gpu, number)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (ECC, "machine"),
        ("RuntimeError: CUDA error: uncorrectable NVLink error detected", "machine"),
        ("OSError: [Errno 28] No space left on device", "machine"),
        ("OSError: [Errno 5] Input/output error", "machine"),
        (ILLEGAL, "unknown"),
        ("RuntimeError: HIP error: an illegal memory access was encountered", "unknown"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", "unknown"),
        ("OSError: [Errno 122] Disk quota exceeded", "unknown"),
        ("unable to write to file </torch_1_2>: No space left on device (28)", "unknown"),
        ("RuntimeError: CUDA error: device-side assert triggered", "code"),
        ("torch.OutOfMemoryError: CUDA out of memory", "code"),
        ("KeyError: 'label'", "code"),
    ],
)
def test_an_exception_is_classified(message, cause):
    report = report_on(**crashed(message))
    assert (report.cause, report.culprit_hosts) == (cause, ["node-1"])
    assert ("Fix the exception" in report.advice) == (cause == "code")
    assert str(report).splitlines()[1].startswith("  Cause: ")


def test_every_named_error_has_its_words():
    assert all(row.summary and row.advice for row in KNOWN_ERRORS if row.name)


def test_a_chained_error_counts_and_a_line_of_source_does_not():
    assert report_on(**crashed("ValueError", f"{ECC}\n\nValueError")).cause == "machine"
    assert report_on(**crashed("ValueError", f'    if "{ECC}" in e:\nValueError')).cause == "code"


@pytest.mark.parametrize(
    ("fields", "sign", "cause"),
    [
        (crashed(ILLEGAL), xid(79), "machine"),
        (crashed(ILLEGAL), xid(31), "unknown"),
        (crashed(ILLEGAL), xid(79, gpu="5"), "unknown"),
        (crashed(ILLEGAL), Sign(signs.GPU_THROTTLED, "2"), "unknown"),
        (crashed(ILLEGAL), Sign(signs.LINK_DOWN, "mlx5_0:1"), "unknown"),
        (crashed(ILLEGAL), Sign(signs.REMAP_FAILED, "2"), "machine"),
        (crashed("KeyError: 'label'"), xid(79), "code"),
        ({"presence": Presence.DEAD}, xid(48), "machine"),
        ({"presence": Presence.DEAD}, Sign(signs.REMAP_FAILED, "2"), "unknown"),
        ({}, xid(79), "machine"),
        ({"phase": Phase.EXITED}, xid(48), "machine"),
        ({"phase": Phase.EXITED}, xid(48, gpu="5"), "code"),
        ({"obstacle": Obstacle(obstacle.FILE, "/data", seconds=60)}, xid(79), "unknown"),
    ],
)
def test_a_sign_decides_only_what_it_can_explain(fields, sign, cause):
    assert report_on(**fields, signs=[sign]).cause == cause


def test_a_fault_on_the_host_of_a_rank_that_only_waited_decides_nothing():
    report = judge([rank(0, True, signs=[xid(79)]), rank(1, **crashed(ILLEGAL))]).report
    assert (report.cause, report.culprit_hosts) == ("unknown", ["node-1"])
    assert "on node-0, GPU 2 reported Xid 79" in str(report)


def test_a_kernel_that_fails_on_several_hosts_is_a_bug_unless_a_gpu_is_faulty():
    assert judge([rank(n, **crashed(ILLEGAL)) for n in range(2)]).report.cause == "code"
    faulty = judge([rank(0, **crashed(ILLEGAL)), rank(1, **crashed(ILLEGAL), signs=[xid(74)])])
    assert (faulty.report.cause, faulty.report.culprit_hosts) == ("machine", ["node-1"])


@pytest.mark.parametrize(
    ("sign", "hosts"),
    [
        (Sign(signs.LINK_DOWN, "mlx5_0:1"), ["node-1"]),
        (Sign(signs.LINK_FLAPPED, "mlx5_0:1", 1, seconds_ago=70), ["node-1"]),
        (Sign(signs.LINK_FLAPPED, "mlx5_0:1", 1, seconds_ago=7200), []),
        (Sign(signs.LINK_ERRORS, "mlx5_0:1", 3, "symbol_error"), []),
    ],
)
def test_a_link_that_went_down_in_time_explains_a_stall(sign, hosts):
    report = report_on(waits=True, signs=[sign])
    assert (report.kind, report.culprits, report.culprit_hosts) == ("transport-stall", [], hosts)
    assert (report.cause == "machine") == bool(hosts)


@pytest.mark.parametrize(
    ("stuck_on", "cause"),
    [
        (None, "unknown"),
        (Obstacle(obstacle.PROMPT), "code"),
        (Obstacle(obstacle.DEBUGGER), "code"),
        (Obstacle(obstacle.FORKED_LOCK, child=Process(7, "python", 101)), "code"),
        (Obstacle(obstacle.FILE_LOCK, "/lock", holders=[Process(101, "python", 1)]), "code"),
        (Obstacle(obstacle.FILE_LOCK, "/lock", holders=[Process(7, "python", 1)]), "unknown"),
        (Obstacle(obstacle.FILE, "/data", obstacle.READING, "nfs mount /data", 60), "unknown"),
        (Obstacle(obstacle.COMPILER), "unknown"),
    ],
)
def test_what_a_rank_is_stuck_on(stuck_on, cause):
    assert report_on(obstacle=stuck_on).cause == cause


@pytest.mark.parametrize(
    ("environ", "says"),
    [
        ({"SLURM_JOB_ID": "7"}, "`sbatch --exclude='a;b' ...`"),
        ({"KUBERNETES_SERVICE_HOST": "k", "SAFEDIST_HOST": "a;b"}, "`kubectl cordon 'a;b'`"),
        ({"KUBERNETES_SERVICE_HOST": "k"}, "kubectl get pod 'a;b' "),
        ({"OMPI_COMM_WORLD_RANK": "0"}, "mpirun's hosts"),
        ({}, "start no launcher there"),
    ],
)
def test_the_advice_has_the_gpu_and_the_schedulers_command(environ, says):
    report = replace(report_on(**crashed(ECC)), culprit_hosts=["a;b"])
    for _ in range(2):  # as the rank does, and then its agent
        report = cause.with_exclusion(report, detect_scheduler(environ))
    assert "GPU 2 of node-1" in report.advice and report.advice.count(says) == 1


def test_earlier_attempts_count_unless_they_met_a_bug(tmp_path):
    report = report_on(presence=Presence.DEAD)
    for number, earlier in enumerate([report, report_on(**crashed("KeyError")), report, None]):
        (tmp_path / f"attempt-{number}").mkdir()
        text = json.dumps(earlier.to_dict()) if earlier else "{"
        (tmp_path / f"attempt-{number}/report.json").write_text(text)
    report.path = str(tmp_path / "attempt-2/report.txt")
    (warning,) = files.with_earlier_attempts(report).warnings
    assert "node-1 was also the culprit in 1 earlier attempt " in warning
