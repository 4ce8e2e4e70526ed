"""A detector, laid out as YOLOv6 is: one rank builds the label cache, and one evaluates alone.

torchrun --nproc_per_node=2 detector.py
"""

import copy
import os
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import safedist

SIZE, SIDE = 12, 4


def pictures_of_squares(count):
    pictures = 0.05 * torch.randn(count, 1, SIZE, SIZE)
    for picture, (top, left) in zip(pictures, torch.randint(SIZE - SIDE + 1, (count, 2)).tolist()):
        picture[0, top : top + SIDE, left : left + SIDE] += 1
    return pictures


def find_centres(pictures):
    """Stands for the slow pass over a data set's label files."""
    return torch.stack([(picture[0] > 0.5).nonzero().float().mean(0) for picture in pictures])


job = safedist.init(timeout="10m")  # was dist.init_process_group(...)
torch.manual_seed(0)
pictures = pictures_of_squares(1280)

cache = Path(tempfile.gettempdir(), f"detector-labels-{os.environ.get('MASTER_PORT', 0)}.pt")
with safedist.main_first(timeout="1h", per_node=True) as is_first:  # was a pair of barriers
    if is_first:
        torch.save(find_centres(pictures), cache)
        print(f"rank {job.rank} built the label cache", flush=True)
    centres = torch.load(cache)
if is_first:
    cache.unlink()  # every rank has read it, since all leave the block together

training = TensorDataset(pictures[256:], centres[256:])
sampler = DistributedSampler(training)
loader = DataLoader(training, batch_size=16, sampler=sampler)
network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(800, 2))
model = safedist.wrap_ddp(network.to(job.device))  # was DistributedDataParallel(...)
average = copy.deepcopy(network).requires_grad_(False) if job.rank == 0 else None
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

for epoch in range(20):
    sampler.set_epoch(epoch)
    for images, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(images.to(job.device)), targets.to(job.device)).backward()
        optimizer.step()
        if job.rank == 0:
            for slow, fast in zip(average.parameters(), network.parameters()):
                slow.lerp_(fast.detach(), 0.1)
    is_good_enough = False
    if job.rank == 0:
        error = (average(pictures[:256].to(job.device)).cpu() - centres[:256]).abs().mean().item()
        print(f"epoch {epoch}: off by {error:.2f} pixels", flush=True)
        is_good_enough = error < 0.25
    safedist.barrier(timeout="2h")  # evaluation may take longer than the job's timeout
    if safedist.on_any_rank(is_good_enough):  # a break on rank 0 alone would strand the others
        break

safedist.check_in_sync(model)
if job.rank == 0:
    print(f"stopped after epoch {epoch}, with the same weights on every rank", flush=True)
