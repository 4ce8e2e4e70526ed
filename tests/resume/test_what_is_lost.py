"""With no edit, a report names the last save, and a restart that ignores it is told so."""

import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness import cues, toy
from harness.releases import from_torch
from safedist._job import sessions


@pytest.mark.parametrize(
    "how",
    [
        "path",
        "file",
        "killed",
        "renamed",
        pytest.param("shards", marks=[from_torch(2, 3), pytest.mark.slow]),
        "safetensors",
    ],
)
def test_the_report_names_the_last_save(job, how):
    def script(rank):
        class Fatal:
            def __reduce__(self):
                os.kill(os.getpid(), signal.SIGKILL)

        def has_noted(name):
            return sessions.current().observer.status.last_save.path.endswith(name)

        if how == "shards":
            from torch.distributed import checkpoint
        if how == "safetensors":
            from safetensors.torch import save_file
        model, step = toy.begin()
        for number in range(1, 6):
            step(model(toy.batch()).sum())
            if number == 3 and how == "shards":
                checkpoint.save(model.state_dict(), checkpoint_id="last")
            elif number == 3 and rank == 0:
                if how == "safetensors":
                    save_file(model.state_dict(), "last")
                elif how == "renamed":
                    model.load_state_dict(model.state_dict())
                    os.mkdir("drafts")
                    torch.save([], "drafts/last")
                    os.replace("drafts", "done")
                else:
                    with open("last", "wb") as file:
                        torch.save([Fatal()] * (how == "killed"), file if how == "file" else "last")
        while how == "renamed" and safedist.on_any_rank(rank == 0 and not has_noted("done/last")):
            time.sleep(0.05)
        assert rank == 0
        dist.barrier()

    if how == "safetensors":
        pytest.importorskip("safetensors")
    job.run(script)
    end = ". That write had not finished" if how == "killed" else r"\. Full"
    step = "3 of this run" if how == "renamed" else "3"
    assert re.search(
        rf"Saved: \S+/last at step {step}, [\d.]+s ago{end}", " ".join(job.log.split())
    )
    assert job.report["last_save"]["rank"] == 0


@pytest.mark.parametrize("loads", ["never", "on rank 0", "before init"])
def test_a_restart_that_loads_nothing_is_told_so(job, loads):
    def script(rank):
        net, is_restart = None, cues.was_given("failed")
        if is_restart and loads == "before init":
            net = nn.Linear(4, 4)
            net.load_state_dict(torch.load("last.pt"))
        safedist.init()
        net = net or nn.Linear(4, 4)
        if is_restart and loads == "on rank 0" and rank == 0:
            net.load_state_dict(torch.load("last.pt"))
        model = safedist.wrap_ddp(net)
        for _ in range(4):
            toy.stepper(model)(model(toy.batch()).sum())
        if rank == 0:
            torch.save(net.state_dict(), "last.pt")
        dist.barrier()
        assert is_restart

    job.run(script, env={"TORCHELASTIC_RUN_ID": "run", "TORCHELASTIC_RESTART_COUNT": 0})
    job.give("failed")
    job.run(script, env={"TORCHELASTIC_RUN_ID": "run", "TORCHELASTIC_RESTART_COUNT": 1})
    assert job.codes[2:] == [0, 0]
    is_told = bool(re.search(r"without having loaded anything.*last.pt at step 4", job.log))
    assert is_told == (loads == "never")


def test_saves_in_quick_succession_and_in_a_signal_handler_hold_up_nothing(job):
    def script():
        def save(*_):
            torch.save([], "last")
            handled.append(True)
            signal.setitimer(signal.ITIMER_REAL, 0.003 * (len(handled) < 300))

        safedist.init()
        handled = []
        signal.signal(signal.SIGALRM, save)
        save()
        while len(handled) < 300:
            torch.save([], "draft")
            os.replace("draft", "features")
        # A handler may have started one while the loop did.
        assert sum(thread.name == "safedist-renames" for thread in threading.enumerate()) <= 2

    assert job.run(script, 1).codes == [0]
