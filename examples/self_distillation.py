"""Self-distillation, laid out as DINO is: a student learns to agree with its own running average.

torchrun --nproc_per_node=2 self_distillation.py
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import safedist

PROTOTYPES = 16


def clustered_points(count):
    return torch.randn(8, 32)[torch.randint(8, (count,))] + 0.3 * torch.randn(count, 32)


def mean_over_ranks(tensor):
    dist.all_reduce(tensor)  # a plain collective, which safedist watches too
    return tensor / dist.get_world_size()


job = safedist.init(timeout="10m")  # was dist.init_process_group(...)
safedist.barrier()  # was dist.barrier(), which guesses a GPU
torch.manual_seed(0)
points = clustered_points(1024)
sampler = DistributedSampler(points)
loader = DataLoader(points, batch_size=32, sampler=sampler, drop_last=True)
network = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, PROTOTYPES)).to(job.device)
student = safedist.wrap_ddp(network)  # was DistributedDataParallel(...)
teacher = copy.deepcopy(network).requires_grad_(False)
centre = torch.zeros(PROTOTYPES, device=job.device)
optimizer = torch.optim.AdamW(student.parameters(), lr=0.001)
torch.manual_seed(1 + job.rank)  # each rank draws its own views

for epoch in range(3):
    sampler.set_epoch(epoch)
    total = torch.zeros(1, device=job.device)
    for batch in loader:
        views = (batch + 0.3 * torch.randn(2, *batch.shape)).to(job.device)
        targets = teacher(views)
        sharpened = ((targets - centre) / 0.04).softmax(-1)
        guesses = (student(views) / 0.1).log_softmax(-1)
        loss = -(sharpened.flip(0) * guesses).sum(-1).mean()  # each view predicts the other
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            centre.lerp_(mean_over_ranks(targets.mean((0, 1))), 0.1)
            for slow, fast in zip(teacher.parameters(), network.parameters()):
                slow.lerp_(fast, 0.01)
            total += loss
    mean = mean_over_ranks(total).item() / len(loader)
    if job.rank == 0:
        print(f"epoch {epoch}: loss {mean:.3f}", flush=True)

safedist.check_in_sync(teacher)  # DDP does not hold the teacher, so nothing else would notice
if job.rank == 0:
    print("the teacher is the same on every rank", flush=True)
