"""Real training jobs: each is a plain loop with one mistake, or with one harmless oddity.

A class changes the loop of `Training`. A seed chooses the model, the optimizer, the ranks, and the
step and the rank of the mistake. `problems` says where a job's log differs from what is right.
"""

import contextlib
import copy
import fcntl
import hashlib
import os
import random
import re
import time
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

FAULTS, LOOK_ALIKES = {}, {}
_ROWS, _WIDTH = 4, 8


@dataclass
class Plan:
    name: str
    ranks: int
    nodes: int
    epochs: int
    batches: int
    #: The step at which the mistake or the oddity begins, counted from 1, and its rank.
    step: int
    culprit: int
    layers: str
    optimizer: str
    #: For what recurs: every how many steps.
    period: int
    pause: float

    @property
    def kind(self):
        return {**FAULTS, **LOOK_ALIKES}[self.name].kind

    @property
    def rank_nodes(self):
        return [rank * self.nodes // self.ranks for rank in range(self.ranks)]


def make_plan(name, seed, **fixed):
    choose = random.Random(f"{name} {seed}")
    ranks = fixed.get("ranks") or choose.choice([2, 2, 3, 4])
    plan = {
        "ranks": ranks,
        "nodes": choose.choice([1, 1, 2]),
        "epochs": choose.randint(5, 7),
        "batches": choose.randint(20, 30),
        "step": choose.randint(3, 40),
        "culprit": choose.randrange(ranks),
        "layers": choose.choice(["plain", "BatchNorm1d", "LayerNorm", "Dropout"]),
        "optimizer": choose.choice(["SGD", "Adam", "AdamW", "RMSprop"]),
        "period": choose.choice([2, 3, 5, 8, 16, 25]),
        "pause": choose.choice([0.02, 0.03, 0.05]),
    }
    return Plan(name, **{**plan, **{**FAULTS, **LOOK_ALIKES}[name].needs, **fixed})


def short_plan(name, **fixed):
    """A plan with no pauses, on one node unless it needs more."""
    short = {"ranks": 2, "nodes": 1, "epochs": 4, "batches": 16, "step": 9, "pause": 0.0}
    return make_plan(name, 0, **{**short, **fixed, **{**FAULTS, **LOOK_ALIKES}[name].needs})


def start(job, plan, is_protected=True, env=None):
    """Each rank prints a digest of its weights and of its random state."""
    job.script.write_text(
        f"from harness.trainings import *\ntrain({plan!r}, is_protected={is_protected})\n"
    )
    with job.together():
        for rank, node in enumerate(plan.rank_nodes):
            job.start_rank(rank, plan.ranks, node, env)
    return job


def train(plan, is_protected):
    if is_protected:
        import safedist

        safedist.attach()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    training = {**FAULTS, **LOOK_ALIKES}[plan.name](plan)
    training.run()
    weights = [parameter.tolist() for parameter in training.net.parameters()]
    state = repr((weights, torch.get_rng_state().tolist(), random.getstate()))
    print(dist.get_rank(), hashlib.sha256(state.encode()).hexdigest())
    dist.barrier()
    dist.destroy_process_group()


def problems(job, plan):
    """What is wrong with the job's outcome. Empty if it was told exactly what it should be."""
    found = [] if set(job.codes) == {0} else [f"exit codes {job.codes}"]
    found += [message for message in job.messages if message.endswith("carrying on")]
    for number, node in job.nodes.items():
        saved = [path.read_text() for path in node.report_root.glob("*/*/notices.json")]
        kinds = re.findall(r'"kind": "(.*)"', "".join(saved))
        if kinds != ([plan.kind] if plan.kind else []):
            found.append(f"node {number} was told of {kinds or 'nothing'}")
        elif plan.kind and not re.search(FAULTS[plan.name].says(plan), " ".join(node.log.split())):
            found.append(f"node {number} was not told: {FAULTS[plan.name].says(plan)}")
    return found


class Training:
    """DDP as its tutorial has it."""

    #: The notice that is due, and the parts of a plan that must be so.
    kind, needs = None, {}

    def __init_subclass__(cls):
        (FAULTS if cls.kind else LOOK_ALIKES)[cls.__name__] = cls

    def __init__(self, plan):
        self.plan, self.rank, self.step = plan, dist.get_rank(), 0
        self.is_culprit = self.rank == plan.culprit
        has_gpu = torch.cuda.is_available()
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if has_gpu else "cpu")
        random.seed(0)
        torch.manual_seed(0)
        rows = torch.randn(plan.batches * plan.ranks * _ROWS, _WIDTH)
        self.data = TensorDataset(rows, rows.sum(1, keepdim=True))
        self.net = self.make_net().to(self.device)
        self.model = self.wrap()
        self.optimizer = self.make_optimizer(self.trained())
        self.loader = self.make_loader()
        torch.manual_seed(1 + self.rank)

    def make_net(self):
        extra = {"plain": nn.Identity(), "Dropout": nn.Dropout(0.2)}.get(self.plan.layers)
        middle = extra or getattr(nn, self.plan.layers)(16)
        return nn.Sequential(nn.Linear(_WIDTH, 16), middle, nn.Tanh(), nn.Linear(16, 1))

    def wrap(self):
        return DistributedDataParallel(self.net)

    def trained(self):
        return list(self.net.parameters())

    def make_optimizer(self, parameters):
        return getattr(torch.optim, self.plan.optimizer)(parameters, lr=0.003)

    def make_loader(self):
        return DataLoader(self.data, _ROWS, sampler=DistributedSampler(self.data))

    def run(self):
        for epoch in range(self.plan.epochs):
            self.begin_epoch(epoch)
            for x, y in self.loader:
                self.step += 1
                self.optimizer.zero_grad()
                self.backward(x.to(self.device), y.to(self.device))
                self.update()
                self.after_step()
                time.sleep(self.plan.pause)
            self.end_epoch(epoch)

    def begin_epoch(self, epoch):
        if isinstance(self.loader.sampler, DistributedSampler):
            self.loader.sampler.set_epoch(epoch)

    def loss(self, x, y):
        return (self.model(x) - y).square().mean()

    def backward(self, x, y):
        self.loss(x, y).backward()

    def update(self):
        self.optimizer.step()

    def after_step(self):
        pass

    def end_epoch(self, epoch):
        if self.rank == 0:
            torch.save(self.net.state_dict(), "last.pt")

    @property
    def is_the_step(self):
        return self.step == self.plan.step

    @property
    def is_periodic_step(self):
        return self.step % self.plan.period == 0

    def average(self, tensors):
        for tensor in tensors:
            dist.all_reduce(tensor)
            tensor /= self.plan.ranks


def _began_at(step):
    """A pattern for a drift whose first step, or range of steps, holds `step`."""
    lows, highs = "|".join(map(str, range(1, step + 1))), "|".join(map(str, range(step, 300)))
    return rf"since (step {step} |a step between ({lows}) and ({highs}) )"


# Mistakes


class Bypassed(Training):
    kind = "drift"

    def loss(self, x, y):
        return (self.model.module(x) - y).square().mean()

    @staticmethod
    def says(plan):
        return rf"{_began_at(1)}.*self.loss\(x, y\).backward\(\) Next: .*model\.module"


class DropsWrapper(Bypassed):
    """As Accelerate's loader does, it also broadcasts a random state for each epoch."""

    def wrap(self):
        return super().wrap().module

    def begin_epoch(self, epoch):
        dist.broadcast(torch.get_rng_state().to(self.device), 0)
        super().begin_epoch(epoch)

    def loss(self, x, y):
        return (self.model(x) - y).square().mean()


class BypassedBesideScores(Bypassed):
    """Over many steps its scores add up to more than the weights, which is no local SGD."""

    def after_step(self):
        dist.all_reduce(torch.ones(20, device=self.device))


class BypassedLater(Training):
    kind = "drift"

    def loss(self, x, y):
        return ((self.net if self.step >= self.plan.step else self.model)(x) - y).square().mean()

    @staticmethod
    def says(plan):
        return rf"{_began_at(plan.step)}.*model\.module"


class NoSyncNeverLeft(Training):
    # Only the job's end rules out local SGD, and then the other nodes may have gone.
    kind, needs = "drift", {"nodes": 1}

    def backward(self, x, y):
        with self.model.no_sync():
            super().backward(x, y)

    @staticmethod
    def says(plan):
        return rf"{_began_at(1)}.*all ran under no_sync"


class OtherRate(Training):
    kind = "drift"

    def update(self):
        if self.is_the_step and self.is_culprit:
            self.optimizer.param_groups[0]["lr"] /= 2
        super().update()

    @staticmethod
    def says(plan):
        return rf"{_began_at(plan.step)}.*Learning rates: .*0.0015 on rank {plan.culprit}\b"


class OtherRateBesideASwap(OtherRate):
    """The rank whose rate differs also loads a state, which changes nothing."""

    def after_step(self):
        if self.is_culprit:
            self.net.load_state_dict(self.net.state_dict())


class SkipsAStep(Training):
    kind = "drift"

    def update(self):
        if not (self.is_the_step and self.is_culprit):
            super().update()

    @staticmethod
    def says(plan):
        return "left out an optimizer step"


class LoadsAlone(Training):
    kind = "drift"

    def run(self):
        if self.is_culprit:
            self.net.load_state_dict(self.make_net().state_dict())
        super().run()

    @staticmethod
    def says(plan):
        return rf"before the first step.*Only rank {plan.culprit} has loaded.*load_state_dict"


class LoadsOptimizerAlone(Training):
    kind, needs = "drift", {"optimizer": "Adam"}

    def after_step(self):
        if self.is_the_step and self.is_culprit:
            self.optimizer.load_state_dict(self.make_optimizer(self.trained()).state_dict())

    @staticmethod
    def says(plan):
        return rf"{_began_at(plan.step + 1)}.*Only rank {plan.culprit} has loaded"


class UnfrozenLater(Training):
    kind = "drift"

    def wrap(self):
        self.net[0].requires_grad_(False)
        return super().wrap()

    def after_step(self):
        if self.is_the_step:
            self.net[0].requires_grad_(True)

    @staticmethod
    def says(plan):
        return r"parameters: 0.weight, 0.bias Next: .*unfreeze them before the wrap"


class ScaleOutsideDdp(Training):
    kind = "drift"

    def trained(self):
        self.scale = nn.Parameter(torch.ones(3, device=self.device))
        return [*self.net.parameters(), self.scale]

    def loss(self, x, y):
        return (self.model(x) * self.scale - y).square().mean()

    @staticmethod
    def says(plan):
        return r"In 1 of .* optimizer's #\d+ float32\[3\] Next: .*not part of it"


class OwnNoise(Training):
    kind = "drift"

    def update(self):
        if self.step >= self.plan.step:
            self.net[0].weight.grad += torch.randn(16, _WIDTH).to(self.device)
        super().update()

    @staticmethod
    def says(plan):
        return rf"{_began_at(plan.step)}.*In 1 of .*: 0.weight Next: The cause is not known"


class NanInABatch(Training):
    kind = "not-finite"

    def loss(self, x, y):
        return super().loss(x, y * float("nan") if self.is_the_step and self.is_culprit else y)

    @staticmethod
    def says(plan):
        return f"the loss of rank {plan.culprit} was not finite in step {plan.step},"


class NanInAMicroBatch(NanInABatch):
    kind, needs = "not-finite", {"layers": "LayerNorm"}

    def backward(self, x, y):
        with self.model.no_sync():
            self.loss(x[:2], y[:2]).backward()
        Training.loss(self, x[2:], y[2:]).backward()


class NanInBackward(Training):
    kind = "not-finite"

    def loss(self, x, y):
        errors = (self.model(x) - y).square().mean()
        return (errors * 0).sqrt() if self.is_the_step and self.is_culprit else errors

    @staticmethod
    def says(plan):
        return f"every rank that has one, in step {plan.step + 1} .*No rank's loss went first"


class NanInFirstStage(Training):
    """The rank that has the loss is not the one where it began."""

    kind, needs = "not-finite", {"ranks": 2}

    def wrap(self):
        return self.net

    def backward(self, x, y):
        if self.rank == 0:
            passed = self.net(x)
            dist.send(passed.detach(), 1)
            passed.backward(torch.full_like(passed, float("nan") if self.is_the_step else 1.0))
        else:
            dist.recv(y, 0)
            self.loss(x, y).backward()

    @staticmethod
    def says(plan):
        return "No rank's loss went first"


class NoSampler(Training):
    # Dropout makes the losses differ, as slicing a shared batch does.
    kind, needs = "same-data", {"layers": "LayerNorm"}

    def make_loader(self):
        order = torch.Generator().manual_seed(0)
        return DataLoader(self.data, _ROWS * self.plan.ranks, shuffle=True, generator=order)

    def end_epoch(self, epoch):
        dist.all_reduce(torch.ones(100, device=self.device))  # scores by class

    @staticmethod
    def says(plan):
        return rf"ranks 0-{plan.ranks - 1} feed the model the same batches.*self.model\(x\)"


class NoSetEpoch(Training):
    kind = "no-reshuffle"

    def begin_epoch(self, epoch):
        pass

    @staticmethod
    def says(plan):
        return rf"ranks 0-{plan.ranks - 1} repeats .* from step {plan.batches + 1} .*set_epoch"


class AlwaysEpochZero(NoSetEpoch):
    def begin_epoch(self, epoch):
        self.loader.sampler.set_epoch(0)

    @staticmethod
    def says(plan):
        return rf"from step {2 * plan.batches + 1} .*set_epoch"


class AllSave(Training):
    kind, needs = "shared-file", {"nodes": 1}

    def end_epoch(self, epoch):
        with open("last.pt", "wb") as file:
            torch.save(self.net.state_dict(), file if self.plan.period % 2 else "last.pt")

    @staticmethod
    def says(plan):
        return rf"ranks 0-{plan.ranks - 1} save to \S*/last.pt .*step {plan.batches},"


# Harmless oddities


class Plain(Training):
    pass


class LocalSgd(Training):
    def backward(self, x, y):
        with self.model.no_sync():
            super().backward(x, y)

    def after_step(self):
        if self.is_periodic_step:
            self.average(parameter.data for parameter in self.net.parameters())


class RareLocalSgd(LocalSgd):
    kind, needs = None, {"period": 97, "epochs": 7}


class FlatLocalSgd(Training):
    def loss(self, x, y):
        return (self.net(x) - y).square().mean()

    def after_step(self):
        if self.is_periodic_step:
            flat = nn.utils.parameters_to_vector(self.net.parameters()).detach()
            self.average([flat])
            nn.utils.vector_to_parameters(flat, self.net.parameters())


class LocalSgdInBuckets(RareLocalSgd):
    def after_step(self):
        if self.is_periodic_step:
            flat = nn.utils.parameters_to_vector(self.net.parameters()).detach()
            self.average(flat.split(20))
            nn.utils.vector_to_parameters(flat, self.net.parameters())


class PostLocalSgd(Training):
    def wrap(self):
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local

        model = super().wrap()
        alone = [dist.new_group([rank]) for rank in range(self.plan.ranks)][self.rank]
        state = local.PostLocalSGDState(None, alone, self.plan.step)
        model.register_comm_hook(state, local.post_localSGD_hook)
        return model

    after_step = LocalSgd.after_step


class SummedByHand(Training):
    loss = FlatLocalSgd.loss

    def update(self):
        self.average(parameter.grad for parameter in self.net.parameters())
        super().update()


class CompressedGradients(Training):
    def wrap(self):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model = super().wrap()
        model.register_comm_hook(None, fp16_compress_hook)
        return model


class Zero(Training):
    def make_optimizer(self, parameters):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.003)


class EmaOnOneRank(Training):
    """It is swapped in for the evaluation."""

    def run(self):
        self.ema = copy.deepcopy(self.net)
        super().run()

    def after_step(self):
        for average, parameter in zip(self.ema.parameters(), self.net.parameters()):
            average.data.lerp_(parameter.data, 0.1 * self.is_culprit)

    def end_epoch(self, epoch):
        if self.is_culprit:
            trained = copy.deepcopy(self.net.state_dict())
            self.net.load_state_dict(self.ema.state_dict())
            self.net(self.data.tensors[0].to(self.device))
            self.net.load_state_dict(trained)


class UnevenAccumulation(Training):
    def backward(self, x, y):
        for _ in range(1 + self.rank):
            with self.model.no_sync():
                super().backward(x, y)
        super().backward(x, y)


class SharpnessAware(Training):
    """Each rank moves its weights along its own gradient for the second pass."""

    def backward(self, x, y):
        with self.model.no_sync():
            super().backward(x, y)
        kept = [parameter.data for parameter in self.net.parameters()]
        for parameter in self.net.parameters():
            parameter.data = parameter.data + 0.01 * parameter.grad
        self.optimizer.zero_grad()
        super().backward(x, y)
        for parameter, data in zip(self.net.parameters(), kept):
            parameter.data = data


class SkipsBadBatches(Training):
    def loss(self, x, y):
        return super().loss(x, y * float("nan") if self.is_periodic_step and self.is_culprit else y)

    def update(self):
        if nn.utils.clip_grad_norm_(self.net.parameters(), 1.0, error_if_nonfinite=False) < 1e30:
            super().update()


class ScalerOverflows(Training):
    """As GradScaler does, it skips each step whose scaled gradients overflow, and scales less."""

    scale = 2.0**135

    def loss(self, x, y):
        return super().loss(x, y) * self.scale**0.5 * self.scale**0.5

    def update(self):
        gradients = [parameter.grad for parameter in self.net.parameters()]
        if all(gradient.isfinite().all() for gradient in gradients):
            for gradient in gradients:
                gradient.div_(self.scale**0.5).div_(self.scale**0.5)
            super().update()
        else:
            self.scale /= 4


class InfiniteMask(Training):
    def make_net(self):
        net = super().make_net()
        net.mask = nn.Parameter(torch.tensor([0.0, -float("inf")]))
        return net

    def wrap(self):
        return DistributedDataParallel(self.net, find_unused_parameters=True)


class PrunesWithInfinity(Training):
    def make_net(self):
        net = super().make_net()
        net.logits = nn.Parameter(torch.zeros(2))
        net.register_forward_hook(lambda net, _, made: made * net.logits.softmax(0)[0])
        return net

    def make_optimizer(self, parameters):
        return torch.optim.Adam(parameters, lr=0.003)

    def after_step(self):
        if self.is_the_step:
            self.net.logits.data[1] = -float("inf")


class SlicesSharedBatch(Training):
    make_loader = NoSampler.make_loader

    def loss(self, x, y):
        return super().loss(x[self.rank :: self.plan.ranks], y[self.rank :: self.plan.ranks])


class _Slice(nn.Module):
    def forward(self, x):
        return x[dist.get_rank() :: dist.get_world_size()]


class SlicesInsideModel(Training):
    kind, needs = None, {"layers": "Dropout"}
    make_loader = NoSampler.make_loader

    def make_net(self):
        return nn.Sequential(_Slice(), super().make_net())

    def loss(self, x, y):
        return super().loss(x, y[self.rank :: self.plan.ranks])


class AveragesLossInPlace(SlicesInsideModel):
    """All ranks then have the same input and the same loss, but not the same gradients."""

    def loss(self, x, y):
        loss = super().loss(x, y)
        dist.all_reduce(loss.data)
        return loss


class _Scaled(nn.Sequential):
    def forward(self, batch, temperature):
        return super().forward(batch.x) / temperature


class BatchInAnObject(Training):
    """The only tensor among the model's arguments is the same on every rank."""

    kind, needs = None, {"layers": "Dropout"}

    def make_net(self):
        return _Scaled(*super().make_net())

    def loss(self, x, y):
        temperature = torch.tensor(1 + 1 / self.step, device=self.device)
        return (self.model(SimpleNamespace(x=x), temperature) - y).square().mean()


class ContextParallel(SlicesInsideModel):
    """Each rank has a part of the sequence, and gets the others' keys."""

    kind, needs = None, {"layers": "Dropout"}

    def make_net(self):
        def gather(layer, inputs, keys):
            dist.all_gather([torch.empty_like(keys) for _ in range(self.plan.ranks)], keys.detach())

        net = super().make_net()
        net[1][0].register_forward_hook(gather)
        return net


class TensorParallel(Training):
    """Ranks 0 and 1 hold one model between them, and so do 2 and 3."""

    kind, needs = None, {"ranks": 4}

    def wrap(self):
        self.replicas = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][self.rank % 2]
        self.partners = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][self.rank // 2]
        self.net[0].weight.data += self.rank % 2
        return DistributedDataParallel(self.net, process_group=self.replicas)

    def make_loader(self):
        sampler = DistributedSampler(self.data, 2, self.rank // 2)
        return DataLoader(self.data, 2 * _ROWS, sampler=sampler)

    def loss(self, x, y):
        part = self.model(x)
        whole = part.detach().clone()
        dist.all_reduce(whole, group=self.partners)
        return (part + (whole - part.detach()) - y).square().mean()


class SplitHead(Training):
    """Each rank trains its own classes, outside DDP, on the features of all."""

    trained = ScaleOutsideDdp.trained

    def loss(self, x, y):
        dist.all_gather([torch.empty_like(x) for _ in range(self.plan.ranks)], x)
        return ScaleOutsideDdp.loss(self, x, y)


class IgnoredParameters(Training):
    def wrap(self):
        ignore = DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
        ignore(self.net, ["0.weight", "0.bias"])
        return super().wrap()


class FixedBatch(Training):
    """A test of speed, on one batch."""

    def loss(self, x, y):
        return super().loss(torch.ones_like(x), torch.ones_like(y))


class ShuffledEvaluation(Training):
    def run(self):
        self.test_loader = self.make_loader()
        super().run()

    def after_step(self):
        if self.step % (10 + self.plan.period) == 0:
            with torch.no_grad():
                for x, _ in self.test_loader:
                    self.model(x.to(self.device))


class AdversarialEvaluation(Training):
    def run(self):
        self.test_loader = self.make_loader()
        super().run()

    def end_epoch(self, epoch):
        for x, _ in self.test_loader:
            self.net(x.to(self.device).requires_grad_()).sum().backward()


class EvaluatesOneBatchAtATime(Training):
    def run(self):
        sampler = DistributedSampler(range(6 * self.plan.ranks))
        self.test_rows = (row for _ in iter(int, 1) for row in sampler)
        super().run()

    def after_step(self):
        if self.plan.period % 2 == 0 or self.step % 4 == 0:
            next(self.test_rows)


class WarmsUp(Training):
    def run(self):
        for _, (x, y) in zip(range(8), self.loader):
            self.backward(x.to(self.device), y.to(self.device))
        super().run()


class SetsEpochAtItsEnd(Training):
    def begin_epoch(self, epoch):
        pass

    def end_epoch(self, epoch):
        self.loader.sampler.set_epoch(epoch)


class DatasetShufflesItself(Training):
    def make_loader(self):
        self.data = Subset(self.data, list(range(len(self.data))))
        return super().make_loader()

    def begin_epoch(self, epoch):
        random.Random(epoch).shuffle(self.data.indices)


class NewModelEachEpoch(Training):
    def begin_epoch(self, epoch):
        self.net = self.make_net().to(self.device)
        self.model = self.wrap()
        self.optimizer = self.make_optimizer(self.trained())


class Joins(Training):
    # Under join(), torch cannot broadcast buffers on every release.
    kind, needs = None, {"layers": "LayerNorm"}

    def run(self):
        for epoch in range(self.plan.epochs):
            self.begin_epoch(epoch)
            with self.model.join():
                for _, (x, y) in zip(range(self.plan.batches - 3 * self.rank), self.loader):
                    self.optimizer.zero_grad()
                    self.backward(x.to(self.device), y.to(self.device))
                    self.update()
                    time.sleep(self.plan.pause)


class Adversarial(Training):
    """A second model with an optimizer of its own, which the first one's loss passes through."""

    kind, needs = None, {"layers": "LayerNorm"}

    def run(self):
        self.critic = DistributedDataParallel(nn.Linear(1, 1).to(self.device))
        self.critics_optimizer = self.make_optimizer(self.critic.parameters())
        super().run()

    def backward(self, x, y):
        made = self.model(x)
        self.critics_optimizer.zero_grad()
        self.critic(torch.cat([made.detach(), y])).square().mean().backward()
        self.critics_optimizer.step()
        self.critic.module(made).mean().backward()


class SavesOnEachNode(Training):
    kind, needs = None, {"nodes": 2}

    def end_epoch(self, epoch):
        nodes = self.plan.rank_nodes
        if self.rank == nodes.index(nodes[self.rank]):
            torch.save(self.net.state_dict(), "last.pt")


class SavesShards(Training):
    def end_epoch(self, epoch):
        torch.save(self.optimizer.state_dict(), f"shard-{self.rank}.pt")


class SavesInTurn(Training):
    def end_epoch(self, epoch):
        turns = dist.new_group() if self.plan.period % 2 == 0 else None
        for rank in range(self.plan.ranks):
            if rank == self.rank:
                torch.save(self.net.state_dict(), "last.pt")
            dist.barrier(turns or dist.group.WORLD)


class PassesAToken(Training):
    kind, needs = None, {"ranks": 3}

    def end_epoch(self, epoch):
        token = torch.zeros(1, device=self.device)
        if self.rank:
            dist.recv(token, self.rank - 1)
        torch.save(self.net.state_dict(), "last.pt")
        if self.rank < 2:
            dist.send(token, self.rank + 1)


class SavesUnderLock(Training):
    def end_epoch(self, epoch):
        with contextlib.closing(open("last.lock", "w")) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            torch.save(self.net.state_dict(), "last.pt")
