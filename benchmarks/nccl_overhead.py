"""What safedist costs the host on NCCL: python benchmarks/nccl_overhead.py

The time is the CPU time of the script's thread and of autograd's, since simulated GPUs share the
machine's cores. Where valgrind is installed, the instructions of those threads are counted too.
The arguments are those of overhead.py.

The model is a GPT with the layout of GPT-2 small: 12 blocks of attention and an MLP, between an
embedding and a head, trained with AdamW. Its width is 64 in place of 768, and the simulated kernels
compute nothing, because the host's work depends on the number of operators and not on their sizes.
DDP's buckets shrink with the weights, so there are about as many as at full width. FSDP2 shards
each block and the root, over 2 ranks.
"""

import json
import os
import statistics
import sys
import threading
import time

import instructions
from common import nccl_variables, show
from overhead import WARM_UP, choose, compare, measure, show_instructions

JOBS = 5
#: Two steps differ by about a tenth, so the median of this many is good to 0.4%.
PAIRS = 2000
RECORDER_OFF = {"TORCH_FR_BUFFER_SIZE": 0, "TORCH_NCCL_TRACE_BUFFER_SIZE": 0}
LAYERS, WIDTH, HEADS, TOKENS, BATCH = 12, 64, 4, 16, 2
#: GPT-2 small has 124 million weights, which DDP puts into buckets of 25 MiB.
VOCABULARY, FULL_WEIGHTS, FULL_BUCKET_MB = 4096, 124e6, 25


def collective():
    import torch
    import torch.distributed as dist

    import safedist

    tensor = torch.ones(16, device=safedist.init().device)
    found = compare(
        lambda: dist.all_reduce(tensor),
        100,
        pairs=60,
        clock=time.thread_time,
        rest=torch.cuda.synchronize,
    )
    dist.destroy_process_group()
    return found


def make_model():
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
            self.mlp = nn.Sequential(
                nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
            )

        def forward(self, x):
            parts = self.qkv(self.norm1(x)).split(WIDTH, dim=2)
            heads = [part.view(BATCH, TOKENS, HEADS, -1).transpose(1, 2) for part in parts]
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
            return x + self.mlp(self.norm2(x))

    class Gpt(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
            self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
            self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
            self.head.weight = self.words.weight

        def forward(self, tokens):
            x = self.words(tokens) + self.places(torch.arange(TOKENS, device=tokens.device))
            return self.head(self.norm(self.blocks(x)))

    return Gpt()


def compare_steps(model, device, pairs):
    import torch
    import torch.distributed as dist

    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(VOCABULARY, (BATCH, TOKENS)).to(device)
    threads = [threading.get_ident()]

    def step():
        optimizer.zero_grad()
        logits = model(tokens)
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    def on_autograds_thread(_):
        threads.append(threading.get_ident())
        if instructions.is_wanted():
            instructions.count_this_thread()

    def clock():
        return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in threads)

    for _ in range(WARM_UP):
        step()
    probe = torch.ones(1, device=device, requires_grad=True) * 2
    probe.register_hook(on_autograds_thread)
    probe.backward()
    found = compare(step, 1, pairs=pairs, clock=clock, rest=torch.cuda.synchronize)
    dist.destroy_process_group()
    return found


def ddp_step():
    import safedist

    device = safedist.init().device
    model = make_model().to(device)
    scale = sum(parameter.numel() for parameter in model.parameters()) / FULL_WEIGHTS
    model = safedist.wrap_ddp(model, bucket_cap_mb=FULL_BUCKET_MB * scale)
    return compare_steps(model, device, PAIRS)


def step_done():
    """The CPU time of the call and of its hooks on the optimizer, in the middle of real steps."""
    import torch

    import safedist

    device = safedist.init().device
    model = safedist.wrap_ddp(make_model().to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    tokens = torch.randint(VOCABULARY, (BATCH, TOKENS)).to(device)
    tables = vars(sys.modules["torch.optim.optimizer"])
    hooks = tables["_global_optimizer_pre_hooks"], tables["_global_optimizer_post_hooks"]
    earlier = [dict(table) for table in hooks]
    checkpoint = safedist.resume(
        f"{os.environ['TMPDIR']}/last.pt", model=model, optimizer=optimizer, scheduler=scheduler
    )
    spent = []

    def timed(function):
        def call(*arguments):
            began = time.thread_time()
            function(*arguments)
            spent[-1] += time.thread_time() - began

        return call

    for table, known in zip(hooks, earlier):
        table.update({key: timed(table[key]) for key in table.keys() - known.keys()})
    for _ in range(WARM_UP + 1000):
        spent.append(0.0)
        optimizer.zero_grad()
        model(tokens).sum().backward()
        optimizer.step()
        scheduler.step()
        timed(checkpoint.step_done)()
        torch.cuda.synchronize()
    torch.distributed.destroy_process_group()
    return {"extra": statistics.median(spent[WARM_UP:])}


def fsdp_step():
    from torch.distributed.fsdp import fully_shard

    import safedist

    device = safedist.init().device
    model = make_model().to(device)
    for module in (*model.blocks, model):
        fully_shard(module)
    return compare_steps(model, device, PAIRS // 4)


def main(arguments):
    wanted, counted = choose(arguments)
    variables = {**nccl_variables(), "FAKEGPU_ARITHMETIC": 0}
    if wanted(collective):
        jobs = [
            (
                measure(collective, 1, **variables),
                measure(collective, 1, **variables, **RECORDER_OFF),
            )
            for _ in range(JOBS)
        ]
        plain = statistics.median(off["plain"] for _, off in jobs)
        recorder = statistics.median(on["plain"] - off["plain"] for on, off in jobs)
        ours = statistics.median(on["extra"] for on, _ in jobs)
        show("Issuing an all_reduce in plain torch, recorder off", f"{plain * 1e6:.0f} us")
        show(
            "torch's flight recorder adds",
            f"{recorder * 1e6:.0f} us, {recorder / plain:.2f} of that",
        )
        show("safedist adds", f"{ours * 1e6:.0f} us, {ours / plain:.2f} of that")
    if counted(collective):
        show_instructions("Issuing an all_reduce", collective, 1, **variables)
    for name, function in (("A DDP step", ddp_step), ("An FSDP2 step", fsdp_step)):
        if wanted(function):
            found = measure(function, 2, **variables)
            what = f"{name} of {found['plain'] * 1e3:.0f} ms on the host, against plain torch"
            show(what, f"{found['ratio']:.3f}x; {found['extra'] * 1e6:.0f} us", "1.02x")
            if function is ddp_step:
                extra = measure(step_done, 2, **variables)["extra"]
                share = f"{extra / found['plain']:.1%} of that step; {extra * 1e6:.0f} us"
                show("step_done() adds", share, "2% of 15 ms")
        if counted(function):
            show_instructions(name, function, 2, "1.02x", **variables)


if __name__ == "__main__":
    if "RANK" in os.environ:
        instructions.enter_valgrind()
        print(json.dumps(globals()[sys.argv[1]]()))
    else:
        main(sys.argv[1:])
