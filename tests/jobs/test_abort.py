"""What happens between a verdict and the end: dumps, hooks, modes, and safedist's own trouble."""

import json
import multiprocessing
import os
import signal
import stat
import sys
import tempfile
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues, lone_store
from harness.job import ABORTED
from harness.processes import wait_until

SECRET = "s3cr3t-0123456789"


def stuck(rank):
    safedist.init(timeout=3)
    if rank == 1:
        time.sleep(600)
    dist.barrier()


def test_each_rank_dumps_its_state_in_private(job):
    def script(rank):
        safedist.init(timeout=4)
        threading.Thread(target=time.sleep, args=[600], name="uploader", daemon=True).start()
        safedist.wrap_ddp(nn.Linear(2, 2))(torch.ones(2)).sum().backward()
        dist.broadcast(torch.ones(3), 0)
        time.sleep(600) if rank else dist.barrier()

    variables = {"NCCL_DEBUG": "WARN", "TORCH_HUB_TOKEN": SECRET, "DATABASE": "private-name"}
    job.run(script, env=variables).assert_verdict("rank-stuck", [1])
    (folder,) = job.nodes[0].report_folders
    files = sorted(folder.iterdir())
    traces = ["torch-trace-0", "torch-trace-1"] * hasattr(
        torch._C._distributed_c10d, "_dump_fr_trace"
    )
    names = [".gitignore", "rank-0.json", "rank-1.json", "report.json", "report.txt", *traces]
    assert [file.name for file in files] == names
    assert {stat.S_IMODE(f.stat().st_mode) for f in files} == {0o600}
    assert {stat.S_IMODE(f.stat().st_mode) for f in (folder, folder.parent)} == {0o700}
    everything = "".join(file.read_text("latin-1") for file in files) + job.log
    assert SECRET not in everything and "private-name" not in everything
    state = json.loads(files[2].read_text())
    assert (state["host"], state["pid"], state["step"]) == ("node-0", job.processes[1].pid, 1)
    assert any(name.startswith("uploader") for name in state["threads"])
    last = state["calls"][-1]
    assert (last["op"], last["detail"]) == ("broadcast", "float32[3]")
    assert last["site"]["code"] == "dist.broadcast(torch.ones(3), 0)"
    facts = state["facts"]
    assert facts["variables"]["NCCL_DEBUG"] == "WARN"
    assert facts["versions"]["torch"] == torch.__version__
    assert (facts["device"], facts["timeouts"]["job"]) == ("cpu", "4s")
    assert facts["memory"]["resident"].endswith("MiB")


def test_an_exceptions_text_holds_no_secret_and_no_terminal_code(job):
    def script(rank):
        safedist.init(timeout=600)
        if rank == 1:
            raise OSError(f"\x1b[2J {os.environ['API_KEY']} https://me:{'hunter' * 2}@localhost/x")
        dist.barrier()

    job.run(script, nodes=[0, 1], env={"API_KEY": SECRET})
    node = job.nodes[0]
    assert node.report["kind"] == "rank-crashed"
    for text in (node.log, node.report_text):
        assert "<redacted> https://<redacted>@localhost/x" in text
        assert SECRET not in text and "\x1b" not in text


def test_hooks_that_raise_or_hang_do_not_stop_the_rest(job):
    def script(rank):
        safedist.on_abort(lambda report: 1 / 0)
        safedist.on_abort(lambda report: time.sleep(600))

        @safedist.on_abort
        def save(report):
            assert os.path.exists(report.path)
            cues.give(f"{rank} saw {report.kind} {report.culprits}")

        safedist.init(timeout=3)
        fork = multiprocessing.get_context("fork")
        fork.Process(target=time.sleep, args=[600], daemon=True).start()
        unflushed = open(f"metrics-{rank}.csv", "w")  # noqa: SIM115
        unflushed.write("loss")
        time.sleep(600) if rank else dist.barrier()

    job.run(script, env={"SAFEDIST_HOOK_TIMEOUT": 3}).assert_verdict("rank-stuck", [1])
    assert job.codes == [ABORTED] * 2
    assert job.gave("0 saw rank-stuck [1]") and job.gave("1 saw rank-stuck [1]")
    assert "raised ZeroDivisionError" in job.log and "did not finish in time" in job.log
    assert (job.folder / "metrics-1.csv").read_text() == "loss"


def test_a_hook_that_holds_the_gil_cannot_keep_the_process_alive(job):
    def script(rank):
        safedist.on_abort(lambda report: sum(iter(int, 1)))
        safedist.init(timeout=3)
        time.sleep(600) if rank else dist.barrier()

    job.run(script, env={"SAFEDIST_HOOK_TIMEOUT": 1}).assert_verdict("rank-stuck", [1])
    assert 0 not in job.codes


def test_a_stderr_that_nobody_reads_cannot_keep_the_process_alive(job):
    def script(rank):
        safedist.init(timeout=3)
        os.dup2(os.pipe()[1], 2)
        safedist.on_abort(lambda report: print("x" * 100_000, file=sys.stderr))
        time.sleep(600) if rank else dist.barrier()

    job.run(script, env={"SAFEDIST_HOOK_TIMEOUT": 1})
    assert job.codes == [ABORTED] * 2


def test_hooks_run_on_a_rank_that_crashes(job):
    def script(rank):
        safedist.on_abort(lambda report: cues.give(f"{rank} saw {report.kind}"))
        safedist.init(timeout=600)
        1 / rank
        dist.barrier()

    job.run(script)
    assert job.gave("0 saw rank-crashed") and job.gave("1 saw rank-crashed")


def test_abort_never_reports_and_lets_the_job_recover(job):
    def script(rank):
        safedist.init(timeout=3)
        if rank == 1:
            cues.wait_for_log("is stuck")
            time.sleep(1)
        dist.barrier()

    job.run(script, env={"SAFEDIST_ABORT": "never"}).assert_verdict("rank-stuck", [1])
    assert job.codes == [0, 0]


def test_abort_never_leaves_the_end_to_torch(job):
    job.start(stuck, nodes=[0, 1], env={"SAFEDIST_ABORT": "never"}).wait(job.processes[0])
    job.assert_verdict("rank-stuck", [1])
    assert job.codes == [1, None]
    assert job.node(0).log.index("is stuck") < job.node(0).log.index("Timed out")


def test_abort_timeout_waits_although_it_has_proof(job):
    def script(rank):
        safedist.on_abort(lambda report: print(rank, time.monotonic() - began))
        safedist.init(timeout=9)
        began = time.monotonic()
        1 / (1 - rank)
        safedist.wrap_ddp(nn.Linear(2, 2))

    job.run(script, env={"SAFEDIST_ABORT": "timeout"}).assert_verdict("rank-crashed", [1])
    assert job.codes == [ABORTED, 1]
    assert float(job.output.split()[1]) >= 9


def test_json_log(job):
    job.run(stuck, env={"SAFEDIST_LOG": "json"})
    entries = [json.loads(line) for line in job.log.splitlines() if line.startswith("{")]
    events = {entry["event"]: entry for entry in entries}
    assert events["started"]["timeouts"]["job"] == 3
    assert (events["report"]["kind"], events["report"]["culprits"]) == ("rank-stuck", [1])


def test_the_variable_overrides_the_argument(job):
    def script():
        assert safedist.init(timeout=1).timeouts.job.total_seconds() == 5400

    job.run(script, env={"SAFEDIST_TIMEOUT": "1:30:00"}).assert_healthy()


def test_a_report_folder_that_cannot_be_made_costs_a_warning(job):
    job.run(stuck, env={"SAFEDIST_DIR": job.script / "reports"})
    assert job.codes == [ABORTED] * 2
    assert "rank 1 is stuck" in job.log and "could not write to" in job.log


def test_without_a_black_box_the_verdict_still_comes(job):
    def script(rank):
        tempfile.tempdir = "/dev/full"
        safedist.init(timeout=3)
        time.sleep(600) if rank else dist.barrier()

    job.run(script)
    assert job.codes == [ABORTED] * 2 and job.report["culprits"] == [1]
    assert sum("could not keep a black box" in message for message in job.messages) == 2


def test_a_bug_in_the_watchdog_costs_one_warning(job):
    def script(rank):
        from safedist._record.waits.finder import WaitFinder

        safedist.init(timeout=60)
        look = WaitFinder.look
        WaitFinder.look = None if rank else look
        for _ in range(20):
            time.sleep(0.1)
            dist.barrier()
        WaitFinder.look = look

    job.run(script)
    assert job.codes == [0, 0]
    assert sum("could not watch the job" in message for message in job.messages) == 1


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["lost", "hung"])
@pytest.mark.parametrize("then", ["finishes", "hangs"])
def test_a_job_that_loses_its_store(job, fate, then):
    def script(rank):
        safedist.init(timeout=5)
        dist.barrier()
        cues.give(rank)
        cues.wait_for_log("the store does not answer")
        if rank == 1 and then == "hangs":
            time.sleep(600)  # shown
        dist.barrier()

    store = lone_store.start(job, script)
    job.wait_for(0, 1)
    store.send_signal(fate)
    job.wait(*job.processes[1:])
    assert sum("the store does not answer" in message for message in job.messages) == 1
    assert job.codes[1:] == [ABORTED if then == "hangs" else 0] * 2
    if then == "hangs":
        job.assert_verdict("rank-stuck", [1])


def test_sigterm_ends_a_process_that_cannot_get_the_gil(job):
    def script():
        safedist.init(timeout=600)
        cues.give("started")
        sum(iter(int, 1))

    job.start(script, ranks=1).wait_for("started")
    time.sleep(0.5)
    job.processes[0].send_signal(signal.SIGTERM)
    assert job.wait().codes == [-signal.SIGALRM]


def test_a_dead_mount_with_the_reports_and_the_source_does_not_hold_up_the_abort(job):
    def script(rank):
        def hang(event, arguments):
            paths = (os.environ["SAFEDIST_DIR"], "library.py")
            if event in ("open", "os.mkdir") and any(path in str(arguments[0]) for path in paths):
                time.sleep(600)

        safedist.init(timeout=4)
        library = compile("time.sleep(600)", "library.py", "exec")
        sys.addaudithook(hang)
        exec(library) if rank else dist.barrier()

    (job.folder / "library.py").write_text("time.sleep(600)")
    job.run(script)
    assert job.codes == [ABORTED] * 2
    assert "rank 1 is stuck" in job.log and "library.py:1 in" in job.log
    assert "could not write to" in job.log


def test_a_hook_gets_its_whole_time_although_sigterm_comes(job):
    def script(rank):
        def save(report):
            os.kill(os.getpid(), signal.SIGTERM)
            signal.alarm(1)  # in place of the 15 s that the signal has set
            time.sleep(4)
            cues.give("saved")

        if rank == 0:
            safedist.on_abort(save)
        safedist.init(timeout=3)
        time.sleep(600) if rank else dist.barrier()

    job.run(script, env={"SAFEDIST_HOOK_TIMEOUT": 60}).assert_verdict("rank-stuck", [1])
    assert job.gave("saved")


def test_a_failure_after_a_recovery_gets_a_report_of_its_own(job):
    def script(rank):
        safedist.init(timeout=3)
        if rank == 1:
            cues.wait_for_log("is stuck")
            time.sleep(1)
        for _ in range(8):
            dist.barrier()
            time.sleep(0.2)
        if rank == 1:
            time.sleep(600)
        dist.barrier()

    job.start(script, env={"SAFEDIST_ABORT": "never"}).wait(job.processes[0])
    assert job.log.count("safedist: rank 1 is stuck") == 2
    (folder,) = job.nodes[0].report_folders
    assert "time.sleep(600)" in job.report["evidence"][1]
    assert "wait_for_log" in (folder / "earlier-1.txt").read_text()


def test_the_warning_of_wrong_results_reaches_every_node(job):
    def script(rank):
        safedist.init(timeout=600)
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)
        cues.wait_for("printed")

    job.start(script, nodes=[0, 1, 2])
    wait_until(lambda: all("probably wrong" in node.log for node in job.nodes.values()), "all")
    job.give("printed")
    job.wait().assert_healthy(quiet=False, leaves_notices=True)


def test_a_store_that_hangs_in_wrap_ddp_costs_the_comparison_alone(job):
    def script(rank):
        safedist.init(timeout=12)
        cues.give(rank)
        cues.wait_for("stopped")
        safedist.wrap_ddp(nn.Linear(2, 2))(torch.ones(2)).sum().backward()
        time.sleep(14)  # so that the abandoned comparison wakes up after its timeout
        cues.give(f"trained {rank}")
        time.sleep(5)
        dist.barrier()

    store = lone_store.start(job, script)
    job.wait_for(0, 1)
    store.send_signal(signal.SIGSTOP)
    job.give("stopped")
    job.wait_for("trained 0", "trained 1")
    store.send_signal(signal.SIGCONT)
    job.wait(*job.processes[1:])
    assert job.codes[1:] == [0, 0] and "could not compare the model" in job.log
    assert not job.node(0).report_folders


def test_groups_that_come_and_go_leave_nothing_behind_and_a_trouble_is_in_the_report(job):
    def script():
        from safedist._base.log import log
        from safedist._job import sessions

        safedist.init(timeout=60)
        for _ in range(40):
            dist.destroy_process_group(dist.new_group())
            sessions.current().observer.waits()
        assert len(sessions.current().recorder.meetings) < 20
        with log.guard("divide"):
            print(1 / 0)
        raise KeyError("the end")

    (trouble,) = job.run(script, ranks=1).report["ranks"][0]["facts"]["troubles"]
    assert "KeyError" in job.report["summary"] and "ZeroDivisionError" in trouble["traceback"]
