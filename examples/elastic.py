"""A job that goes on from its last checkpoint while nodes leave and join.

On each node, with a folder that all of them share:

safedist run --nnodes=1:4 --rdzv_backend=c10d --rdzv_endpoint=HOST:29400 elastic.py FOLDER
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn

BATCH, SAVE_EVERY = 48, 5

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--pause", type=float, default=0.1, help="stands for a large model's step")
arguments = parser.parse_args()
checkpoint = os.path.join(arguments.folder, "checkpoint.pt")

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
truth, network = torch.randn(8, 1), nn.Linear(8, 1)
optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.5)
done = 0
if os.path.exists(checkpoint):
    done, weights, optimizer_state = torch.load(checkpoint)
    network.load_state_dict(weights)
    optimizer.load_state_dict(optimizer_state)
model = nn.parallel.DistributedDataParallel(network)

for step in range(done + 1, arguments.steps + 1):
    # The batch depends on the step alone, so the number of nodes does not change what is learned.
    batch = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    share = batch[rank::world_size]
    loss = (model(share) - share @ truth).square().sum() * world_size / BATCH
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(arguments.pause)
    if rank == 0:
        print(f"step {step} on {world_size} ranks: loss {loss.item():.6f}", flush=True)
    if rank == 0 and step % SAVE_EVERY == 0:
        # A node can go at any moment, so the checkpoint is replaced in one move.
        torch.save((step, network.state_dict(), optimizer.state_dict()), f"{checkpoint}.new")
        os.replace(f"{checkpoint}.new", checkpoint)
