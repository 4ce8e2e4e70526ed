"""A real job gives no secret away."""

import os
import stat
import subprocess
import sys

import torch.distributed as dist

import safedist
from harness import cues, servers

SECRET = "s3cr3t0123456789"


def test_source_lines_and_a_file_store_give_nothing_away(job):
    def script(rank):
        os.umask(0)
        safedist.init(init_method=f"file://{os.getcwd()}/meet", timeout=60)
        cues.give(rank)
        cues.wait_for("looked")
        if rank == 1:
            int(*["s3cr3t0123456789"], key="0ther5ecret99")  # shown
        dist.barrier()

    job.start(script, env={"WANDB_API_KEY": SECRET}).wait_for(0, 1)
    (store,) = job.folder.glob("meet.*")
    assert stat.S_IMODE(store.stat().st_mode) == 0o600
    job.give("looked")
    job.wait().assert_verdict("rank-crashed", [1])
    stored = job.node(0).report_text + str(job.report)
    assert 'int(*["<redacted>"], key="<redacted>")' in stored
    assert SECRET not in stored and "0ther5ecret99" not in stored


def test_variables_and_arguments_reach_no_node_no_file_and_no_chat(job):
    def script(rank):
        sys.argv += ["--data", "shards/q8z1x7k2m4", "b7Lq0Zx9Tk2Wm4Rv"]
        safedist.init(timeout=60)
        if rank == 1:
            raise OSError(f"{os.environ['THING']} {sys.argv[-1]} {sys.argv[-2]}")
        dist.barrier()

    message = job.folder / "termination-log"
    message.touch()
    env = {"THING": SECRET, "SAFEDIST_TERMINATION_LOG": message}
    env["TORCHELASTIC_ERROR_FILE"] = job.folder / "error.json"
    with servers.chat() as chat:
        job.run(script, nodes=[0, 1], env={**env, **chat.variables})
    job.assert_verdict("rank-crashed", [1])
    texts = [job.node(0).log, job.node(0).report_text, str(chat.posts), message.read_text()]
    texts.append(env["TORCHELASTIC_ERROR_FILE"].read_text())
    assert all("<redacted> <redacted> shards/q8z1x7k2m4" in text for text in texts)
    root = job.node(1).report_root
    texts += [path.read_text("latin-1") for path in root.glob("*/*/*")]
    assert not any(SECRET in text or "b7Lq0Zx9" in text for text in texts)

    (root / "notes.txt").touch()
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    assert subprocess.check_output(["git", "add", "-An"], cwd=root) == b"add 'notes.txt'\n"
