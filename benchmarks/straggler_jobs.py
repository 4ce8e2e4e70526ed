"""Random training scripts for stragglers.py, with and without a planted straggler.

Even job numbers have one and odd ones have none. The kinds go round in a fixed order, so that any
dozen numbers in a row give a mix, and the seed decides the rest. Sleeps stand for the work.
"""

import random
import textwrap
from dataclasses import dataclass, field

SECONDS = 26
PHASES = ("data", "forward", "backward", "optimizer", "gc", "other")
HEALTHY = (
    "even steps",
    "uniform jitter",
    "heavy-tailed jitter",
    "slow first step",
    "slow warm-up",
    "checkpoint",
    "checkpoint, barrier",
    "evaluation",
    "evaluation, barrier",
    "pipeline",
)
ONE_RANK, WHOLE_HOST, TWO_OF_THREE = "one rank", "a whole host", "two ranks of three"
PLANTED_MARK = "  # planted"

# Each kind of work is one line of the script. A phase has two, so that its name gives no line away.
_WORK = {
    "data": ("read", "decode"),
    "forward": ("attention", "mlp"),
    "backward": ("attention_grad", "mlp_grad"),
    "optimizer": ("moments", "decay"),
    "other": ("metrics", "log"),
}
_SHARES = {"data": 0.15, "forward": 0.25, "backward": 0.4, "optimizer": 0.12, "other": 0.08}
# A line's time is multiplied by one of these, whose mean is 1.
_JITTERS = {
    "none": "1",
    "mild": "dice.uniform(0.85, 1.15)",
    "uniform": "dice.uniform(0.1, 1.9)",
    "lognormal": "dice.lognormvariate(-0.5, 1)",
    "pareto": "min(dice.paretovariate(1.5), 200) / 2.86",
}
_SECONDS_TO_COLLECT_A_LIST = 50e-9

_TOP = """\
import gc
import io
import random
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
@traceml

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
dice = random.Random({dice} + rank)
STEPS = {steps}
WORK = {work}
step = 0


def seconds(work):
    return WORK[work] * {jitter}


@definitions
"""

_DDP = """\
class Samples(Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        @read
        @decode
        return torch.randn(8, 8)


class Kernels(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden):
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        @mlp_grad
        @attention_grad
        return gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.{norm}(8), nn.Linear(8, 1)

    def forward(self, batch):
        hidden = self.norm(self.first(batch))
        @attention
        @mlp
        return self.last(Kernels.apply(hidden))


class Optimizer(torch.optim.SGD):
    def step(self):
        @moments
        super().step()
        @decay


def report(loss):
    @reduce
    @metrics
    @log


model = DistributedDataParallel(Model())
optimizer = Optimizer(model.parameters(), lr=0.001)
loader = DataLoader(Samples(), batch_size=None, num_workers={workers})
@before
began = time.time()
for step, batch in enumerate(loader):@loop
    @step
    @between
"""

_DDP_STEP = """\
optimizer.zero_grad()
loss = model(batch).square().mean()
loss.backward()
optimizer.step()
report(loss.detach())
@collect"""

_PIPELINE = """\
model = nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
is_first, is_last = rank == 0, rank == world_size - 1


def forward(batch):
    if not is_first:
        dist.recv(batch, rank - 1)
    batch.requires_grad_()
    output = model(batch)
    @stage
    if not is_last:
        dist.send(output.detach(), rank + 1)
    return batch, output


def backward(batch, output):
    gradient = torch.ones_like(output)
    if not is_last:
        dist.recv(gradient, rank + 1)
    output.backward(gradient)
    @stage_grad
    if not is_first:
        dist.send(batch.grad, rank - 1)


began = time.time()
for step in range(STEPS):
    @step
"""

_PIPELINE_STEP = """\
optimizer.zero_grad()
passes = [forward(torch.randn(8, 8)) for _ in range({microbatches})]
for batch, output in reversed(passes):
    backward(batch, output)
optimizer.step()
loss = output.detach().mean()
@reduce"""

_END = """\
print("trained", began, time.time(), flush=True)
dist.destroy_process_group()
"""

_SLOW_STORAGE = """\
class RemoteFile(io.FileIO):
    def write(self, data):
        time.sleep(len(data) * seconds_per_byte)
        return super().write(data)


sample = io.BytesIO()
torch.save(model.module.state_dict(), sample)
seconds_per_byte = {seconds:.3f} / sample.tell()"""

_CHECKPOINT = """\
with RemoteFile("checkpoint.pt", "w") as file:
    torch.save(model.module.state_dict(), file)"""

_EVALUATION = """\
model.eval()
with torch.no_grad():
    for held_out in DataLoader(Samples(), batch_size=None, sampler=range({batches})):
        model.module(held_out).square().mean().item()
model.train()"""

_FINALIZER = """\
class Shard:
    def __init__(self, is_remote):
        self.is_remote, self.owner = is_remote, self  # a cycle, which only the collector frees

    def __del__(self):
        if self.is_remote:
            time.sleep({delay:.3f}){mark}

"""


@dataclass
class StragglerJob:
    number: int
    kind: str = ""
    hosts: list = field(default_factory=list)  # of each rank
    slow_ranks: list = field(default_factory=list)
    phase: str = ""
    pace: str = ""
    extent: str = ""
    cost: float = 0
    template: str = ""
    step: str = ""
    parts: dict = field(default_factory=dict)

    def script(self, traced=False):
        """Plain torch, or with the edits that TraceML's README asks for."""
        parts = {**self.parts, "step": self.step}
        if traced:
            parts["traceml"] = '\nimport traceml_ai as traceml\n\ntraceml.init(mode="auto")'
            parts["step"] = "with traceml.trace_step(model):\n" + textwrap.indent(self.step, "    ")
        loop = PLANTED_MARK if parts.get("waits_for_worker") else ""
        return _fill(self.template.replace("@loop", loop), parts)

    @property
    def planted_lines(self):
        """One, or two where the time is spent in a worker or finalizer: also the line held up."""
        lines = enumerate(self.script().splitlines(), 1)
        return [f"train.py:{number}" for number, line in lines if line.endswith(PLANTED_MARK)]

    @property
    def slow_hosts(self):
        spared = {host for rank, host in enumerate(self.hosts) if rank not in self.slow_ranks}
        return sorted(set(self.hosts) - spared)

    def __str__(self):
        planted = f", {self.slow_ranks} cost {self.cost:.0%} at {' '.join(self.planted_lines)}"
        return f"job {self.number} ({self.kind}, {len(self.hosts)} ranks{self.phase and planted})"


def _fill(template, parts):
    """Put each part in place of its line `@name`, and drop such lines that have none."""
    text = ""
    for line in template.splitlines():
        name = line.strip()
        if name.startswith("@") and name != "@staticmethod":
            part = _fill(parts.get(name[1:], ""), parts)
            text += textwrap.indent(part, line[: line.index("@")])
        else:
            text += line + "\n"
    return text


def _hosts(dice, ranks):
    layouts = ["aaaa", "abcd", "aabb"] if ranks == 4 else ["aaaa", "abcd"]
    return [f"node-{letter}" for letter in dice.choice(layouts)[:ranks]]


def _finish(job, dice, template, work, steps, jitter):
    work = {name: round(seconds, 4) for name, seconds in work.items()}
    top = _TOP.format(dice=dice.randrange(10**6), steps=steps, work=work, jitter=_JITTERS[jitter])
    job.template = top + template + _END
    for name in work:
        job.parts.setdefault(name, f'time.sleep(seconds("{name}"))')
    if dice.random() < 0.35:
        job.parts["reduce"] = "dist.all_reduce(loss)"
    return job


def _ddp_work(dice, step_seconds):
    weights = {
        name: _SHARES[phase] * dice.uniform(0.5, 1.5) for phase in _WORK for name in _WORK[phase]
    }
    return {name: step_seconds * weight / sum(weights.values()) for name, weight in weights.items()}


def _finish_ddp(job, dice, work, steps, jitter, workers=0):
    # BatchNorm's buffers make DDP broadcast in forward, so the ranks also wait there.
    norm = "BatchNorm1d" if dice.random() < 0.25 else "LayerNorm"
    job.step = _DDP_STEP
    return _finish(job, dice, _DDP.format(norm=norm, workers=workers), work, steps, jitter)


def _plant_collection(job, when, is_slow, delay, has_heap):
    if has_heap:
        job.kind += ", a large heap"
        lists = round(delay / _SECONDS_TO_COLLECT_A_LIST)
        job.parts["before"] = (
            "gc.disable()\n"
            f"annotations = [[] for _ in range({lists} if rank in {job.slow_ranks} else 10)]\n"
            "gc.enable()\ngc.collect()\ndist.barrier()"
        )
        job.parts["collect"] = (f"if {when}:\n    " if when else "") + f"gc.collect(){PLANTED_MARK}"
    else:
        job.kind += ", a finalizer"
        job.parts["definitions"] = _FINALIZER.format(delay=delay, mark=PLANTED_MARK)
        job.parts["collect"] = (
            f"Shard(is_remote={is_slow})\n"
            # Enough new containers to set off a young collection in any version of Python.
            f"len([[] for _ in range(2500)]){PLANTED_MARK}"
        )


def _planted(job, dice):
    index = job.number // 2
    turn, place = divmod(index, len(PHASES))
    job.phase, job.pace = PHASES[place], ("steady", "spiky")[(turn + place) % 2]
    job.kind = f"{job.pace} {job.phase}"
    # 11 shares no factor with the 12 phases and paces, so each meets every extent.
    extents = {2: WHOLE_HOST, 5: WHOLE_HOST, 7: TWO_OF_THREE, 10: WHOLE_HOST}
    job.extent = extents.get(index % 11, ONE_RANK)
    if job.extent == WHOLE_HOST:
        job.hosts = ["node-a", "node-a", "node-b", "node-b"]
        job.slow_ranks = dice.choice([[0, 1], [2, 3]])
    else:
        ranks, slow = (3, 2) if job.extent == TWO_OF_THREE else (dice.randint(2, 4), 1)
        job.hosts, job.slow_ranks = _hosts(dice, ranks), sorted(dice.sample(range(ranks), slow))

    # A large heap takes real CPU time, which the jobs beside it would lack if there were more.
    has_heap = job.phase == "gc" and job.extent == ONE_RANK and turn % 4 < 2
    job.cost = dice.uniform(0.22, 0.4 if has_heap else 0.7)
    period = dice.randint(4, 10) if job.pace == "spiky" else 1
    # A spike at least every second, or the short run would have few of them.
    step_seconds = min(dice.uniform(0.06, 0.12), (1 - job.cost) / period)
    delay = step_seconds * period * job.cost / (1 - job.cost)
    work, workers = _ddp_work(dice, step_seconds), 0
    steps = round(SECONDS * (1 - job.cost) / step_seconds)

    counter = "index" if job.phase == "data" else "step"
    when = "" if period == 1 else f"{counter} % {period} == {dice.randrange(period)}"
    if period > 1 and not has_heap and dice.random() < 0.5:
        when = f"random.Random({counter}).random() < 1 / {period}"
    is_slow = f"rank in {job.slow_ranks}" + (when and f" and {when}")
    if job.phase == "gc":
        _plant_collection(job, when, is_slow, delay, has_heap)
    else:
        if job.kind == "steady data" and turn % 4 == 2:
            # A worker loads during the step, so only what takes longer than that holds it up.
            job.kind += ", in a worker"
            job.parts["waits_for_worker"], workers = True, 1
            rest = step_seconds - work["read"] - work["decode"]
            delay = rest / (1 - job.cost) - work["read"] - work["decode"]
            steps = round(SECONDS * (1 - job.cost) / rest)
        name = dice.choice(_WORK[job.phase])
        usual = f'seconds("{name}")'
        if dice.random() < 0.7:  # a line that every rank runs, as with a bad disk or device
            slow_line = f"time.sleep({usual} + ({delay:.3f} if {is_slow} else 0))"
        else:
            slow_line = f"time.sleep({usual})\nif {is_slow}:\n    time.sleep({delay:.3f})"
        job.parts[name] = slow_line + PLANTED_MARK
    return _finish_ddp(job, dice, work, steps, dice.choice(["none", "mild", "mild"]), workers)


def _pipeline(job, dice):
    microbatches, stage = dice.choice([2, 4, 8]), dice.uniform(0.006, 0.015)
    job.step = _PIPELINE_STEP.format(microbatches=microbatches)
    steps = round(SECONDS / (3 * stage * (microbatches + len(job.hosts) - 1)))
    return _finish(job, dice, _PIPELINE, {"stage": stage, "stage_grad": 2 * stage}, steps, "mild")


def _healthy(job, dice):
    turn, place = divmod(job.number // 2, len(HEALTHY))
    job.kind, job.hosts = HEALTHY[place], _hosts(dice, dice.randint(2, 4))
    if job.kind == "pipeline":
        return _pipeline(job, dice)
    step_seconds, seconds, jitter = dice.uniform(0.06, 0.12), SECONDS, "mild"
    work, late_rank = _ddp_work(dice, step_seconds), dice.randrange(len(job.hosts))
    if job.kind == "even steps":
        jitter = "none"
    elif job.kind == "uniform jitter":
        jitter, seconds = "uniform", SECONDS / 1.15  # each step waits for its slowest rank
    elif job.kind == "heavy-tailed jitter":
        jitter, seconds = ("lognormal", "pareto")[turn % 2], SECONDS / 1.4
    elif job.kind in ("slow first step", "slow warm-up"):
        lost = dice.uniform(3, 8) if job.kind == "slow first step" else dice.uniform(2, 4)
        name, count = ("mlp", 1) if job.kind == "slow first step" else ("read", dice.randint(5, 20))
        job.parts[name] = (
            f"if rank == {late_rank} and step < {count}:\n    time.sleep({lost / count:.3f})\n"
            f'time.sleep(seconds("{name}"))'
        )
        seconds -= lost
    else:
        interval, share = dice.uniform(1.5, 6), dice.uniform(0.1, 0.3)
        period, pause = round(interval * (1 - share) / step_seconds), interval * share
        if job.kind.startswith("checkpoint"):
            job.parts["before"], chore = _SLOW_STORAGE.format(seconds=pause), _CHECKPOINT
        else:
            batch_seconds = sum(work[name] for name in (*_WORK["data"], *_WORK["forward"]))
            chore = _EVALUATION.format(batches=round(pause / batch_seconds))
        job.parts["chore"] = chore
        job.parts["barrier"] = "dist.barrier()" if job.kind.endswith("barrier") else ""
        job.parts["between"] = (
            f"if step % {period} == {period - 1}:\n    if rank == 0:\n        @chore\n    @barrier"
        )
        seconds *= 1 - share
    workers = int(job.kind != "slow warm-up" and dice.random() < 0.15)
    return _finish_ddp(job, dice, work, round(seconds / step_seconds), jitter, workers)


def make_job(number, seed=0):
    make = _healthy if number % 2 else _planted
    return make(StragglerJob(number), random.Random(f"{seed} {number}"))
