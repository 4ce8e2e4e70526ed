"""A healthy job: a small network learns which way the stripes in a noisy picture run.

torchrun --nproc_per_node=3 train.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import safedist


def striped_pictures(count):
    x = torch.arange(12.0).expand(12, 12)
    y = x.t()
    patterns = torch.stack([x, y, x + y, x - y]).mul(1.5).sin()
    labels = torch.randint(len(patterns), (count,))
    return TensorDataset(patterns[labels, None] + 2 * torch.randn(count, 1, 12, 12), labels)


job = safedist.init(timeout="10m")  # was dist.init_process_group(...)
torch.manual_seed(0)
pictures = striped_pictures(3072)
sampler = DistributedSampler(pictures)
loader = DataLoader(pictures, batch_size=32, sampler=sampler)
network = nn.Sequential(nn.Flatten(), nn.Linear(144, 32), nn.ReLU(), nn.Linear(32, 4))
model = safedist.wrap_ddp(network.to(job.device))  # was DistributedDataParallel(...)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

for epoch in range(3):
    sampler.set_epoch(epoch)
    correct = torch.zeros(1, device=job.device)
    for images, labels in loader:
        images, labels = images.to(job.device), labels.to(job.device)
        scores = model(images)
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
        correct += (scores.argmax(1) == labels).sum()
    dist.all_reduce(correct)
    if job.rank == 0:
        print(f"epoch {epoch}: accuracy {correct.item() / len(pictures):.0%}", flush=True)
