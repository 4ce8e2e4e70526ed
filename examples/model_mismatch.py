"""A broken job: each rank sizes the head from its own shard, and one shard lacks a class.

torchrun --nproc_per_node=3 model_mismatch.py
"""

from collections import OrderedDict

import torch
from torch import nn

import safedist

job = safedist.init(timeout="10m")
labels = torch.randint(3 if job.rank == job.world_size - 1 else 4, (1024,))
classes = len(labels.unique())  # the bug
layers = OrderedDict(
    conv=nn.Conv2d(1, 8, 3), relu=nn.ReLU(), flatten=nn.Flatten(), head=nn.Linear(800, classes)
)
network = nn.Sequential(layers).to(job.device)
model = safedist.wrap_ddp(network)
