"""`safedist run` on workers that hang before init."""

import os
import subprocess
import sys
import time

import pytest

from harness import cues, servers
from safedist._findings.idle import before_init
from safedist._findings.idle.before_init import IdleProcess, NodeState, WorkerState

pytestmark = pytest.mark.timeout(280)

#: A py-spy that may not read the workers, as for most users where ptrace is restricted.
REFUSING_PY_SPY = "#!/bin/sh\necho 'Permission denied' >&2; exit 1\n"


@pytest.fixture
def without_py_spy(job):
    program = job.folder / "py-spy"
    program.write_text(REFUSING_PY_SPY)
    program.chmod(0o755)
    return {"PATH": f"{job.folder}:{os.environ['PATH']}"}


def two_nodes(job, *flags, env=None):
    for node in range(2):
        job.agent("--nnodes=2", f"--node_rank={node}", *flags, ranks=1, node=node, env=env)


def test_an_idle_rank_is_named_on_every_node_and_then_goes_on(job):
    def script(rank):
        if rank == 1:
            with open("fifo") as fifo:
                fifo.read()
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.destroy_process_group()

    job.write(script)
    os.mkfifo(job.folder / "fifo")
    with servers.chat() as chat:
        two_nodes(job, env=chat.variables)
        job.wait_for_log("rank 1 on node-1 has been idle for")
        (job.folder / "fifo").write_text("")
        assert job.wait().codes == [0, 0]
    for node in job.nodes.values():
        assert node.log.count("before init_process_group, while rank 0 waits in it") == 1
        assert f"opening {job.folder}/fifo" in node.log
    assert [(post["event"], post["kind"]) for post in chat.posts] == [("notice", "stall")]


def test_never_gives_only_a_notice_with_the_lines(job):
    def script():
        while not cues.was_given("go"):
            time.sleep(0.5)

    job.write(script)
    job.agent("--timeout=10s", "--stall-timeout=2s", env={"SAFEDIST_ABORT": "never"})
    job.wait_for_log("every rank has been idle for")
    job.give("go")
    assert job.wait().codes == [0]
    assert "time.sleep(0.5)" in job.log or "py-spy dump" in job.log


def test_the_stall_timeout_blames_the_idle_rank_on_every_node(job, without_py_spy):
    def script(rank):
        if rank == 1:
            time.sleep(600)
        import torch.distributed as dist

        dist.init_process_group("gloo")

    job.write(script)
    two_nodes(job, "--stall-timeout=3s", env=without_py_spy)
    assert job.wait().codes == [1, 1]
    for node in job.nodes.values():
        assert (node.report["kind"], node.report["culprits"]) == ("rank-stuck", [1])
        assert node.report["culprit_hosts"] == ["node-1"]
        assert "time.sleep(600)" in node.last_word
    assert len({node.report_folders[0].name for node in job.nodes.values()}) == 1


def test_shell_scripts_that_all_hang_make_no_progress_and_are_restarted(job):
    def script():
        cues.give(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}")
        time.sleep(600)

    job.write(script)
    (job.folder / "work.py").write_text(job.script.read_text())
    job.script.write_text(f"#!/bin/sh\n{sys.executable} work.py\nexit 0\n")
    job.script.chmod(0o755)
    job.agent("--no_python", "--stall_timeout", "2s", "--max_restarts=1")
    assert job.wait().codes == [1]
    assert job.gave("attempt-1")
    assert job.node(0).last_word.startswith("every rank has been idle for")
    assert "time.sleep(600)" in job.node(0).last_word
    for folder in job.node(0).report_folders:
        assert '"kind": "no-progress",\n "culprits": []' in (folder / "report.json").read_text()


def test_a_child_of_spawn_that_hangs_is_shown(job):
    def script():
        import torch.distributed as dist
        import torch.multiprocessing as mp

        def work(index):
            if index == 1:
                time.sleep(600)
            dist.init_process_group("gloo", rank=index, world_size=2)

        mp.start_processes(work, nprocs=2, start_method="fork")

    job.write(script)
    job.agent("--stall-timeout=3s", ranks=1)
    assert job.wait().codes == [1]
    assert job.report["kind"] == "rank-stuck"
    assert 0 not in job.report["culprits"]
    assert "time.sleep(600)" in job.node(0).last_word


def test_a_rank_may_poll_for_as_long_as_another_node_works(job):
    def script(rank):
        if rank == 1:
            until = time.monotonic() + 10
            while time.monotonic() < until:
                os.urandom(1 << 16)
            cues.give("prepared")
        while not cues.was_given("prepared"):
            time.sleep(0.5)

    job.write(script)
    two_nodes(job, "--stall-timeout=3s")
    job.wait().assert_healthy()


def test_a_worker_in_a_debugger_is_left_alone(job, without_py_spy):
    def script():
        import pdb

        with open("fifo") as commands:
            cues.give("paused")
            pdb.Pdb(stdin=commands, stdout=sys.stdout).set_trace()
            print("went on")

    job.write(script)
    os.mkfifo(job.folder / "fifo")
    with open(job.folder / "fifo", "r+b", buffering=0) as commands:
        job.agent("--stall-timeout=2s", ranks=1, env=without_py_spy)
        job.wait_for("paused")
        time.sleep(10)
        commands.write(b"continue\n")
        assert job.wait().codes == [0]
    assert "went on" in job.output


def test_protect_checks_the_stall_timeout_and_hands_it_on():
    def protect(value):
        command = [sys.executable, "-m", "safedist", "protect", f"--stall-timeout={value}"]
        command += ["printenv", "SAFEDIST_STALL_TIMEOUT"]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert protect("5m").stdout == "5m\n"
    assert protect("off").stdout == "off\n"
    refused = protect("soon")
    assert refused.returncode == 2
    assert "--stall-timeout" in refused.stderr


def idle(rank, seconds=100.0, **fields):
    return WorkerState(rank, seconds, absent=[IdleProcess(1, "python")], **fields)


def waiting(rank, seconds=100.0, world_size=0):
    return WorkerState(rank, seconds, [rank], world_size)


def node(*workers, stall_timeout=60.0):
    return NodeState("host", list(workers), stall_timeout)


@pytest.mark.parametrize(
    "other",
    [
        None,
        node(WorkerState(2)),
        node(idle(2, 59)),
        node(waiting(2, 0)),
        node(waiting(2, world_size=4)),
        node(idle(2), stall_timeout=None),
        node(idle(2), stall_timeout=200),
    ],
)
def test_any_doubt_about_another_node_gives_only_a_notice(other):
    nodes = [node(waiting(0), idle(1)), other]
    assert before_init.reason_to_end(nodes) is None
    assert 1 in before_init.worth_a_notice(nodes, 60).ranks


def test_idleness_for_which_nobody_waits_is_no_news_while_a_rank_works():
    assert before_init.worth_a_notice([node(idle(0), WorkerState(1))], 60) is None
    assert before_init.worth_a_notice([node(idle(0), WorkerState(1, has_ended=True))], 60)


@pytest.mark.parametrize(("world_size", "ranks"), [(0, []), (2, [0])])
def test_a_workers_child_is_named_only_by_the_world_size(world_size, ranks):
    nodes = [node(idle(0, waiting=[1], world_size=world_size))]
    assert before_init.reason_to_end(nodes).ranks == ranks
