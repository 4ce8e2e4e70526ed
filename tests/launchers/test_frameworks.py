"""Jobs whose process group a framework makes. `nox -s frameworks` installs the packages."""

import importlib.util
import os
import sys
import time

import pytest
import torch
from torch import nn

import safedist


def common():
    if os.environ["WAY"] == "attach":
        safedist.attach()

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            self.reads = getattr(self, "reads", 0) + 1
            if self.reads == 10 and os.environ.get("STALL") == os.environ.get("LOCAL_RANK", "0"):
                time.sleep(600)  # shown
            return {"x": torch.full([3], index / 32)}

    def show(network):
        if torch.distributed.get_rank() == 0:
            print("weights", [p.tolist() for p in network.parameters()], flush=True)

    torch.manual_seed(0)


def accelerate(Samples, show):
    from accelerate import Accelerator

    accelerator, network = Accelerator(cpu=True), nn.Linear(3, 1)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(Samples(), 2)
    model, optimizer, loader = accelerator.prepare(network, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(batch["x"]).square().mean())  # shown
        optimizer.step()
    accelerator.wait_for_everyone()
    show(network)


def transformers(Samples, show):
    from transformers import Trainer, TrainingArguments

    class Network(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    network = Network(3, 1)
    options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "save_strategy": "no"}
    arguments = TrainingArguments(
        "out", num_train_epochs=1, per_device_train_batch_size=2, **options
    )
    Trainer(network, arguments, train_dataset=Samples()).train()  # shown
    show(network)


def lightning(Samples, show):
    import lightning

    class Network(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch, index):
            return self.layer(batch["x"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    network = Network()
    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
    trainer.fit(network, torch.utils.data.DataLoader(Samples(), 2))  # shown
    show(network)


@pytest.fixture(params=[accelerate, transformers, lightning], ids=lambda f: f.__name__)
def start(job, request):
    name = request.param.__name__
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}")
    job.write(common)
    head = job.script.read_text()
    job.write(request.param, Samples=None, show=None)
    job.script.write_text(
        head + job.script.read_text().replace("Samples = None\nshow = None\n", "")
    )

    def launch(way, **variables):
        env = {"WAY": way, "HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, **variables}
        if way == "run":
            job.agent(env=env)
        elif name == "lightning":  # it starts the other rank itself
            job.start_command([sys.executable, job.script], env={**env, **job.master})
        else:
            job.torchrun(env=env)
        return job.wait()

    return launch


def test_training_gives_the_same_weights_as_without_safedist(job, start):
    for way in ("plain", "attach", "run"):
        start(way)
    assert job.codes[1:] == [0, 0]
    weights = [
        line.partition("weights")[2] for line in job.output.splitlines() if "weights" in line
    ]
    assert weights == [weights[0]] * 3
    assert [message[:15] for message in job.messages] == ["2 ranks on gloo"] * 2
    assert not job.node(0).report_root.exists()


@pytest.mark.parametrize("way", ["attach", "run"])
def test_a_stuck_rank_is_named_with_the_users_own_lines(job, start, way):
    report = start(way, STALL=1, SAFEDIST_TIMEOUT=30).report
    assert (report["kind"], report["culprits"]) == ("rank-stuck", [1])
    lines = [line.strip() for line in report["evidence"] if line.startswith("    ")]
    assert all(line.startswith("train.py:") for line in lines)
    assert "time.sleep(600)" in lines[0]
    assert any(line.endswith("# shown") for line in lines[1:])


@pytest.mark.skipif(importlib.util.find_spec("lightning") is None, reason="needs lightning")
def test_a_loss_that_lightning_logs_over_all_ranks_does_not_hide_equal_batches(job):
    def script():
        import lightning

        class Network(lightning.LightningModule):
            def training_step(self, batch, index):
                loss = self.layer(batch).square().mean()
                self.log("loss", loss, sync_dist=True)
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        safedist.attach()
        torch.manual_seed(0)
        network, batches = Network(), iter(torch.randn(24, 2, 3))
        network.layer = nn.Linear(3, 1)
        options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
        trainer.fit(network, batches)

    job.write(script)
    job.torchrun()
    assert job.wait().codes == [0] and "feed the model the same batches" in job.log


def parts_under_lightning(rank, mistake, is_mended):
    import lightning

    class Network(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch, index):
            if mistake == "stop":
                stop, trainer = (rank, index) == (1, 2), self.trainer
                decide = trainer.strategy.reduce_boolean_decision
                trainer.should_stop = decide(stop, all=False) if is_mended else stop
            if mistake == "log" and rank == 0:
                self.log("index", 1.0, sync_dist=not is_mended, rank_zero_only=is_mended)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint("last.ckpt")

        if mistake == "decorator" and not is_mended:
            on_train_epoch_end = lightning.pytorch.utilities.rank_zero_only(on_train_epoch_end)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.rand(6 - (mistake == "loader") * rank, 3))

    safedist.attach()
    network = Network()
    options = {"max_epochs": 2, "logger": False, "limit_train_batches": 5 if is_mended else None}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options)
    trainer.fit(network, torch.utils.data.DataLoader(Stream()))
    safedist.check_in_sync(network)


@pytest.mark.skipif(importlib.util.find_spec("lightning") is None, reason="needs lightning")
@pytest.mark.parametrize("is_mended", [False, True])
@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("stop", "Rank 1 set trainer.should_stop"),
        ("loader", "The loader of rank 1 ended after batch 5"),
        ("log", "rank_zero_only=True"),
        ("decorator", "runs on_train_epoch_end on rank 0 alone"),
    ],
)
def test_the_advice_under_lightning_cures_it(job, mistake, advice, is_mended):
    job.write(parts_under_lightning, mistake=mistake, is_mended=is_mended)
    with job.together():
        for rank in range(2):
            job.start_rank(rank, 2, env={"LOCAL_RANK": rank})
    job.wait()
    if is_mended:
        assert job.codes == [0, 0]
    else:
        assert advice in job.report["advice"] and "saving" not in job.report["advice"]
        assert mistake == "log" or job.report["culprits"] == [int(mistake != "decorator")]
