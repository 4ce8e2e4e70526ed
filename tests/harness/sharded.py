"""Small sharded trainings, each with what has made a sharded checkpoint go wrong."""

import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness.resumable import is_same

STEPS = 5


class Tally(nn.Module):
    """Its extra state grows, has numbers for keys, and differs by rank."""

    def __init__(self):
        super().__init__()
        self.tally, self.offset = {}, dist.get_rank() % 2

    def forward(self, x):
        self.tally[len(self.tally)] = torch.ones(len(self.tally) + self.offset)
        return x * (1 + sum(key * len(ones) for key, ones in self.tally.items()) / 1000)

    def get_extra_state(self):
        return dict(self.tally)

    def set_extra_state(self, state):
        self.tally = state


class OddAdam(torch.optim.Adam):
    """It takes no step that the script has not asked for, and a part of its state comes late."""

    is_asked = False

    @torch.no_grad()
    def step(self):
        assert self.is_asked
        super().step()
        for parameter, state in self.state.items():
            if state["step"] > 1:
                late = state.setdefault("late", {"unused": {}, 7: [torch.zeros_like(parameter)]})
                parameter.sub_(late[7][0].add_(parameter.grad), alpha=0.01 + len(late["unused"]))


class Net(nn.Sequential):
    def __init__(self, seed):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        torch.manual_seed(seed)
        layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8)
        super().__init__(*layers, checkpoint_wrapper(nn.Linear(8, 1)), Tally())


def rename(state, old, new):
    for key in [key for key in state if key.startswith(old)]:
        state[new + key[len(old) :]] = state.pop(key)


def build(kind, device):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    size, rank = dist.get_world_size(), dist.get_rank()
    net = Net(rank if kind == "stages" else 0).to(device)
    if kind.startswith("fsdp1"):
        net[0].requires_grad_(kind == "fsdp1")
        net[2] = torch.compile(net[2], backend="eager") if "compiled" in kind else net[2]
        return fsdp.FullyShardedDataParallel(net, use_orig_params=kind != "fsdp1")
    net[0].requires_grad_(False)
    if kind == "own experts":
        net._register_state_dict_hook(lambda _, state, *__: rename(state, "2.", "shared."))
        net._register_load_state_dict_pre_hook(lambda state, *_: rename(state, "shared.", "2."))
    if kind == "stages":
        mesh = init_device_mesh(device.type, (size, 1), mesh_dim_names=("stage", "shard"))
        return fsdp.fully_shard(net, mesh=mesh["shard"])
    mesh = init_device_mesh(device.type, (size,))
    if kind == "tensor parallel":
        net[-1].offset = 0  # these ranks must have the same activations
        plan = {"2": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        return parallel.parallelize_module(net, mesh, plan)
    fsdp.fully_shard(net[2], mesh=mesh)
    return net if kind == "own experts" else fsdp.fully_shard(net, mesh=mesh)


class Training:
    """The first layer may be frozen until step 1, and a validation follows each step."""

    def __init__(self, kind):
        is_on_gpu = "nccl" in dist.get_backend()
        self.device = torch.device("cuda" if is_on_gpu else "cpu")
        self.model = build(kind, self.device)
        # FSDP1 knows only a flat state.
        make = torch.optim.Adam if kind.startswith("fsdp1") else OddAdam
        self.optimizer = make(self.model.parameters(), 0.01, weight_decay=0.1, foreach=False)
        self.objects = {"model": self.model, "optimizer": self.optimizer}
        self._data_rank = 0 if kind == "tensor parallel" else dist.get_rank()

    def run(self, steps, checkpoint=None):
        self.optimizer.is_asked = True
        for step in steps:
            torch.manual_seed(10 * step + self._data_rank)
            batch = torch.randn(4, 8).to(self.device)
            if step >= 1:
                for group in self.optimizer.param_groups:
                    for parameter in group["params"]:
                        parameter.requires_grad_(True)
            self.optimizer.zero_grad()
            self.model(batch).square().mean().backward()
            self.optimizer.step()
            with torch.no_grad():
                self.model(batch).sum().item()
            if checkpoint is not None:
                checkpoint.step_done()
        return self

    def own_part(self):
        tensors = (*self.optimizer.param_groups[0]["params"], *self.model.buffers())
        return [(t.to_local() if hasattr(t, "to_local") else t).detach().cpu() for t in tensors]


def check_against_unbroken_run(kind):
    """Neither a save nor a resume changes a bit, also before the first step."""
    unbroken = Training(kind).run(range(STEPS)).own_part()
    for saved_at in (0, 3):
        path = f"{kind}-{saved_at}"
        for is_resumed in (False, True):
            training = Training(kind)
            checkpoint = safedist.resume(path, **training.objects)
            if not is_resumed:
                training.run(range(saved_at), checkpoint)
                assert checkpoint.save()
            assert checkpoint.step == saved_at
            training.run(range(saved_at, STEPS), checkpoint)
            assert is_same(training.own_part(), unbroken), (path, is_resumed)
