"""A small training with all that a checkpoint must keep together, and the truth about each step."""

import copy
import os
import random
import signal
import time

import torch
import torch.distributed as dist
from torch import nn

import safedist

PLACES = ("forward", "backward", "update", "end")


class Batches:
    """Stands for a stateful loader: its state differs by rank, and moves before a step does."""

    def __init__(self, rank):
        self.next = 1000 * rank

    def take(self):
        self.next += 1
        # The default generators must come back too.
        return torch.randn(8, 4) + self.next % 7 + random.random()

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Training:
    def __init__(self, timeout=600, optimizer="Adam"):
        job = safedist.init(timeout=timeout)
        self.rank, self.device = job.rank, job.device
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.model = safedist.wrap_ddp(net.to(self.device))
        options = {"momentum": 0.9} if optimizer == "SGD" else {}
        self.optimizer = getattr(torch.optim, optimizer)(net.parameters(), lr=0.01, **options)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 7, 20], 0.5)
        self.batches = Batches(job.rank)
        torch.manual_seed(job.rank)
        random.seed(job.rank)
        names = ("model", "optimizer", "scheduler", "batches")
        self.objects = {name: getattr(self, name) for name in names}

    def step(self, at=lambda place: None):
        batch = self.batches.take()
        batch = batch.pin_memory() if self.device.type == "cuda" else batch
        at("forward")
        loss = self.model(batch.to(self.device, non_blocking=True)).square().mean()
        self.optimizer.zero_grad()
        at("backward")
        loss.backward()
        at("update")
        self.optimizer.step()
        self.scheduler.step()
        at("end")

    def run(self, steps, at=lambda step, place: None, path="last.pt", every="30m", pause=0.0):
        """`at` gets the number of the steps that are done, and each of `PLACES`."""
        checkpoint = safedist.resume(path, every=every, **self.objects)
        for step in range(checkpoint.step, steps):
            self.step(lambda place, step=step: at(step, place))
            checkpoint.step_done()
            time.sleep(pause)
        return checkpoint

    def state(self):
        objects = {**self.objects, "model": self.model.module}
        return copy.deepcopy({name: kept.state_dict() for name, kept in objects.items()})


def blend(step, averaged, trained):
    averaged.data.lerp_(trained.data, 0.1)


def dies_with_an_average(rank, update=blend, steps=12, victim=1, holders=(0, 1)):
    """Two kept modules lie outside DDP: a frozen one, and one whose parameters `update` changes."""
    training = Training()
    net = training.model.module
    average, teacher = copy.deepcopy(net), copy.deepcopy(net)
    # As torch's wrapper for activation checkpointing does, this renames the keys of its state.
    teacher._register_state_dict_hook(lambda _, state, *__: {f"_{k}": v for k, v in state.items()})
    kept = {"average": average if rank in holders else None, "teacher": teacher}
    checkpoint = safedist.resume("last.pt", **kept, **training.objects)
    for step in range(steps):
        if step != 2:  # as when a scaler skips the update
            training.step()
        for averaged, parameter in zip(average.parameters(), net.parameters()):
            update(step, averaged, parameter)
        checkpoint.step_done()
    torch.save(average.state_dict(), f"average-{rank}.pt")
    time.sleep(1)  # for the comparisons in the background
    if rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    training.step()
    torch.cuda.synchronize()  # on gloo, that step has raised
    time.sleep(600)


def write_truth(steps, **options):
    """Train without a checkpoint, and keep this rank's state after each step."""
    training = Training(**options)
    states = [training.state()]
    for _ in range(steps):
        training.step()
        states.append(training.state())
    torch.save(states, f"truth-{training.rank}.pt")
    dist.destroy_process_group()


def read_truth(folder, ranks):
    return [load(os.path.join(folder, f"truth-{rank}.pt")) for rank in range(ranks)]


def load(path):
    return torch.load(path, map_location="cpu")


def is_same(left, right, tolerance=0.0):
    if isinstance(left, dict):
        keys = isinstance(right, dict) and left.keys() == right.keys()
        return keys and all(is_same(left[key], right[key], tolerance) for key in left)
    if isinstance(left, (list, tuple)):
        pairs = zip(left, right)
        return len(left) == len(right) and all(is_same(*pair, tolerance) for pair in pairs)
    if isinstance(left, torch.Tensor):
        return left.shape == right.shape and torch.allclose(left, right, tolerance, tolerance)
    return left == right


def is_whole_step(content, truth):
    """Whether a checkpoint is, bit for bit, what one rank had at the end of its step."""
    by_rank = [states[content["step"]] for states in truth]
    is_ones = any(all(is_same(content[n], own[n]) for n in own) for own in by_rank)
    return is_ones and all(
        own["batches"] == states[own.get("as of step", content["step"])]["batches"]
        for own, states in zip(content["by_rank"], truth)
    )


def weights_in(state):
    return {key: value for key, value in state["model"].items() if "running" not in key}
