"""A hung job: one of rank 1's samples never loads, as on a stale network mount.

torchrun --nproc_per_node=3 stuck_rank.py
"""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import safedist


class Pictures(Dataset):
    def __len__(self):
        return 1024

    def __getitem__(self, index):
        if job.rank == 1 and index == 700:
            time.sleep(3600)  # the read that never returns
        return torch.randn(1, 12, 12), index % 4


def train_one_epoch(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005)
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images.to(job.device)), labels.to(job.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


job = safedist.init(timeout="15s")
network = nn.Sequential(nn.Flatten(), nn.Linear(144, 32), nn.ReLU(), nn.Linear(32, 4))
model = safedist.wrap_ddp(network.to(job.device))
train_one_epoch(model, DataLoader(Pictures(), 32))
