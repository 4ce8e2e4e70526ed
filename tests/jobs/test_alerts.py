"""The person and the scheduler hear of each failure once, whoever the casualty is."""

import os
import signal
import stat
import time

import pytest
import torch
import torch.distributed as dist

import safedist
from harness import cues, servers


def everything_written(job):
    files = (path for path in job.folder.glob("node-*/**/*") if path.is_file())
    return "".join(path.read_text(errors="replace") for path in files)


def test_a_faulty_machine_is_told_of_once_and_named_on_every_node(job):
    def script(rank):
        safedist.on_abort(lambda report: print("each", flush=True))
        safedist.on_abort(once=True)(lambda report: print("once", report.cause, flush=True))
        safedist.init(timeout=600)
        dist.barrier()
        if rank == 2:
            url = os.environ["SAFEDIST_WEBHOOK"]
            raise RuntimeError(f"CUDA error: uncorrectable ECC error encountered <!here> {url}")
        dist.barrier()

    message = job.folder / "termination-log"
    message.touch()
    env = {"SAFEDIST_TERMINATION_LOG": message, "SAFEDIST_UMASK": "027", "SLURM_JOB_ID": 7}
    with servers.chat(503) as chat:
        job.run(script, nodes=[0, 0, 1], env={**env, **chat.variables})
    job.assert_verdict("rank-crashed", [2])
    assert sorted(job.output.splitlines()) == ["each", "each", "each", "once machine"]
    refused, post = chat.posts
    assert post == refused and "<!here>" not in post["text"]
    assert (post["job"], post["cause"], post["culprit_hosts"]) == ("7", "machine", ["node-1"])
    assert message.read_text().startswith("safedist: rank 2 crashed")
    for node in job.nodes.values():
        assert "`sbatch --exclude=node-1 ...`" in node.report["advice"]
        for path in (node.report_root, *node.report_root.rglob("*")):
            assert stat.S_IMODE(path.stat().st_mode) == (0o750 if path.is_dir() else 0o640)
            assert path.is_dir() or b"hush-hush" not in path.read_bytes()
    assert "hush-hush" not in str(post)


@pytest.mark.parametrize("nodes", [[0, 0, 0], [0, 1, 1, 2, 2]], ids=["one node", "three nodes"])
def test_without_the_store_each_node_tells_at_most_once(job, nodes):
    def script(rank, size):
        safedist.on_abort(lambda report: print(os.environ["SAFEDIST_HOST"], flush=True), once=True)
        safedist.init(timeout=600)
        dist.barrier()
        cues.give(rank)
        if rank == 0:
            cues.wait_for(*range(size))
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    with servers.chat() as chat:
        job.run(script, nodes=nodes, env=chat.variables, size=len(nodes))
    survivors = sorted({f"node-{node}" for node in nodes[1:]})
    assert sorted(job.output.split()) == survivors
    assert [post["culprit_hosts"] for post in chat.posts] == [["node-0"]] * len(survivors)


def test_a_chat_that_never_answers_does_not_keep_the_job_alive(job):
    def script(rank):
        safedist.init(timeout=4)
        if rank == 1:
            time.sleep(600)
        dist.barrier()

    with servers.chat(None, None) as chat:
        job.run(script, env=chat.variables)
    assert job.codes == [86, 86]
    assert [post["event"] for post in chat.posts].count("failure") == 1
    assert "hush-hush" not in everything_written(job)


def test_a_notice_reaches_one_hook_and_the_chat_while_the_job_goes_on(job):
    def script(rank):
        @safedist.on_notice
        def tell(notice):
            print(notice.kind, flush=True)
            cues.give("told")
            raise ValueError("a hook's own bug")

        safedist.init(timeout=20)
        if rank == 0:
            cues.wait_for("told")
        dist.barrier()

    with servers.chat() as chat:
        job.run(script, nodes=[0, 1, 1], env=chat.variables).assert_healthy(quiet=False)
    assert job.output == "long-wait\n"
    assert [(post["event"], post["kind"]) for post in chat.posts] == [("notice", "long-wait")]


def test_a_job_that_never_starts_is_told_of_once(job):
    def script():
        safedist.init(timeout=4)

    job.write(script)
    with servers.chat() as chat:
        with job.together():
            for rank in range(2):
                job.start_rank(rank, 3, node=rank, env=chat.variables)
        job.wait()
    assert [post["kind"] for post in chat.posts] == ["init-incomplete"]


def test_a_handler_that_blocks_does_not_hide_a_faulty_machine(job):
    def script(rank):
        safedist.init(timeout=600)
        try:
            if rank == 1:
                os.write(os.open("/dev/full", os.O_WRONLY), b"checkpoint")
            dist.all_reduce(torch.ones(1))
        except OSError:
            dist.barrier()

    job.run(script, nodes=[0, 1]).assert_verdict("rank-crashed", [1])
    assert job.report["cause"] == "machine"
    assert "`except` or `finally`" in job.report["advice"]
