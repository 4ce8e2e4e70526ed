"""From a plan to the text of its script, which holds only what that job does.

Each value that a rank receives goes into `total`. Each file holds that and the weights, so a call
that is lost or gives a wrong result changes a file.
"""

import textwrap

from . import plans

#: The last line of a file that is whole.
END_MARK = "end\n"

_IMPORTS = """
import atexit, contextlib, ctypes, multiprocessing, os, signal, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel
"""

# The first sleep keeps a rank from opening a file in the instant between a peer's SIGTERM and its
# own.
_SAVE = f"""
def save(name, text, seconds=0, stall=0):
    time.sleep(0.2)
    with open(f"saved/{{name}}", "w") as file:
        print(text, file=file, flush=True)
        time.sleep(stall)
        for _ in range(4 * (seconds - stall)):
            print("." * 1000, file=file, flush=True)
            time.sleep(0.25)
        file.write({END_MARK!r})
"""

_SERVER = """
def join_side_world(place):
    store = dist.PrefixStore("weights", dist.FileStore("side-store", 2))
    made = c10d._new_process_group_helper(
        2, place, [], dist.Backend("gloo"), store, group_name="weights", timeout=TIMEOUT
    )
    group = made[0] if isinstance(made, tuple) else made
    c10d._pg_group_ranks[group] = {0: 0, 1: 1}
    return group

def serve():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    while not os.path.exists("side-store"):
        time.sleep(0.2)
    time.sleep(SERVER_START)  # loads its model
    side_world = join_side_world(1)
    for step in range(STEPS):
        time.sleep(SERVER_PAUSE if step == 1 else 0)
        dist.broadcast(torch.empty(1000), 0, group=side_world)

if rank == 0:
    multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
"""

_MODEL = """
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(1 + rank)
batches = [torch.randn(8, 4) for _ in range(STEPS)]
total = torch.zeros((), device=device)
state, waits = "untrained", []
"""

#: For each part of a step: what it needs before the loop, and its calls.
_PARTS = {
    "DDP": ("", "model(batch.to(device)).square().mean().backward()"),
    "async": (
        "statistics = dist.new_group(timeout=TIMEOUT)",
        """
        sums = [value.clone(), value.repeat(3)]
        works = [
            dist.all_reduce(sums[0], async_op=True),
            dist.all_reduce(sums[1], group=statistics, async_op=True),
        ]
        for work in reversed(works):
            work.wait()
        total += sums[0].sum() + sums[1].sum()
        """,
    ),
    "subgroups": (
        """
        halves = [dist.new_group(list(range(ranks))[i : i + 2], timeout=TIMEOUT) for i in (0, 1)]
        """,
        """
        for first, half in enumerate(halves):
            if first <= rank < first + 2:
                shared = value.clone()
                dist.all_reduce(shared, group=half)
                dist.broadcast(shared, first, group=half)
                total += shared.sum()
        """,
    ),
    "ring": (
        "",
        """
        received = torch.empty_like(value)
        send = dist.P2POp(dist.isend, value, (rank + 1) % ranks, tag=5000)
        receive = dist.P2POp(dist.irecv, received, (rank - 1) % ranks, tag=5000)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        total += received.sum()
        """,
    ),
    "objects": (
        "",
        """
        names = [None] * ranks
        dist.all_gather_object(names, "x" * (step + 10 * rank))
        total += len("".join(names))
        """,
    ),
    "recv from anyone": (
        "",
        """
        if rank == 0:
            for _ in range(ranks - 1):
                result = torch.empty_like(value)
                dist.recv(result, tag=6000)
                total += result.sum()
        else:
            dist.send(value, 0, tag=6000)
        """,
    ),
    "metrics thread": (
        """
        metrics = dist.new_group(timeout=TIMEOUT, backend="gloo")
        reporter = ThreadPoolExecutor(1)
        """,
        """
        seen = torch.tensor([step + rank])
        reporter.submit(dist.all_reduce, seen, group=metrics).result()
        total += seen.item()
        """,
    ),
    "side world": (
        "side_world = join_side_world(0) if rank == 0 else None\ndist.barrier()",
        """
        if rank == 0:
            dist.broadcast(torch.ones(1000), 0, group=side_world)
        dist.barrier()
        """,
    ),
    "exchange": (
        """
        PARTNER = (CULPRIT + 1) % ranks
        pair = dist.new_group(sorted([CULPRIT, PARTNER]), timeout=TIMEOUT)
        """,
        """
        if rank == CULPRIT:
            if step != EVENTFUL_STEP:
                dist.send(value, PARTNER, group=pair)
            dist.recv(value.clone(), PARTNER, group=pair)
        elif rank == PARTNER:
            dist.recv(value.clone(), CULPRIT, group=pair)
            dist.send(value, CULPRIT, group=pair)
        """,
    ),
}

# Within a step, the stages run ahead of each other. The last micro-batch can come late.
_PIPELINE = """
for number in range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES):
    if step in (0, 1, STEPS) and (number + 1) % MICRO_BATCHES == 0 and rank < 2:
        time.sleep(HICCUP if rank == 0 else 0.3)
    activation = value.clone()
    if rank > 0:
        {receive}
    if rank < ranks - 1:
        dist.send(activation, rank + 1, tag={tag})
total += activation.sum()
"""
_PIPELINES = {
    "one tag": ("", _PIPELINE.format(receive="dist.recv(activation, rank - 1)", tag=0)),
    "step tags": (
        "",
        _PIPELINE.format(receive="dist.recv(activation, rank - 1, tag=number)", tag="number"),
    ),
    "spare irecv": (
        """
        def prefetch(number):
            buffer = torch.empty(8)
            return buffer, dist.irecv(buffer, rank - 1, tag=number)

        ahead = prefetch(0) if rank > 0 else None
        """,
        _PIPELINE.format(
            receive="(activation, work), ahead = ahead, prefetch(number + 1); work.wait()",
            tag="number",
        ),
    ),
}

_PROBE = """
dist.barrier()
probe = dist.new_group(timeout=timedelta(seconds={timeout}), backend="gloo")
dist.barrier()
if rank == SLOW_RANK:
    {absence}
else:
    try:
        dist.all_reduce(torch.ones(1), group=probe)
    except RuntimeError:
        total += 1000
dist.barrier()
"""

_EVALUATORS = """
evaluators = dist.new_group(timeout=TIMEOUT)
dist.all_reduce(torch.ones(1, device=device), group=evaluators)
"""

_HEARTBEAT = """
def beat():
    while True:
        with open(f"heartbeat-{rank}", "w") as file:
            print(time.time(), file=file)
        time.sleep(2)

threading.Thread(target=beat, daemon=True).start()
"""

_PAUSES = {
    "sleep": f"time.sleep({plans.PAUSE})",
    "GIL": f"ctypes.PyDLL(None).sleep({plans.PAUSE})",
    "GPU": f"torch.cuda._sleep({plans.PAUSE} * 10**9)",
}

_LONG_SAVES = {
    "foreground": 'save("last.pt", state, LONG_SAVE, STALL)',
    "thread": 'threading.Thread(target=save, args=("step.pt", state, LONG_SAVE, STALL)).start()',
    "daemon thread": """
        arguments = ("step.pt", state, LONG_SAVE, STALL)
        writer = threading.Thread(target=save, args=arguments, daemon=True)
        writer.start()
        waits.append(writer.join)
        """,
    "executor": """
        writers = ThreadPoolExecutor(1)
        waits.append(writers.submit(save, "step.pt", state, LONG_SAVE, STALL).result)
        """,
    "subprocess": """
        chunks = f"for i in $(seq {2 * (LONG_SAVE - STALL)}); do echo $i; sleep 0.5; done"
        upload = f"exec > saved/step.pt; echo '{state}'; sleep {STALL}; {chunks}; echo end"
        waits.append(subprocess.Popen(upload, shell=True).wait)
        """,
    "multiprocessing": """
        arguments = ("step.pt", state, LONG_SAVE, STALL)
        multiprocessing.get_context("fork").Process(target=save, args=arguments).start()
        """,
}

#: What the culprit does. "both receive" is in the part "exchange".
_FAULTS = {
    "extra barrier": "dist.barrier()",
    "other group": "dist.barrier(evaluators)",
    "fewer batches": "break",
    "fewer batches, then barrier": "break",
    "raise": 'raise ValueError("a bad sample")',
    "kill": "os.kill(os.getpid(), signal.SIGKILL)",
    "stuck": "time.sleep(3600)",
    "late": f"time.sleep({plans.LATENESS})",
}

_ON_SIGTERM = {
    "stop": 'signal.signal(signal.SIGTERM, lambda *_: requests.add("stop"))',
    "save and exit": """
        def on_sigterm(*_):
            if rank == SAVER:
                save("preempted.pt", state, SHORT_SAVE)
            sys.exit(0)

        signal.signal(signal.SIGTERM, on_sigterm)
        """,
}

# The update comes after the step's last call, so a fault leaves every rank with the same step.
_END_OF_STEP = """
votes = torch.tensor(["save" in requests, "stop" in requests, 1.0], device=device)
dist.all_reduce(votes)
must_save, must_stop, _ = votes.tolist()
optimizer.step()
optimizer.zero_grad()
state = f"step {step} total {total.item()} weights {next(model.parameters()).tolist()}"
if rank == SAVER and (step == 0 or must_stop):
    save("last.pt", state)
if rank == SAVER and must_save:
    save("requested.pt", state, SHORT_SAVE)
requests.discard("save" if must_save else None)
if must_stop:
    break
"""

_LOG = 'print(f"rank {rank} failed: {error!r}", file=sys.stderr)'
#: The lines before the training, and those after it.
_HANDLERS = {
    "log and raise": ("try:", f"except Exception as error:\n    {_LOG}\n    raise"),
    "swallow": ("try:", f"except Exception as error:\n    {_LOG}"),
    "save and raise": ("try:", "except Exception:\n    rescue()\n    raise"),
    "save and swallow": ("try:", "except RuntimeError:\n    rescue()"),
    "save in finally": ("try:", "finally:\n    rescue()"),
    "save in with": (
        "with contextlib.ExitStack() as on_the_way_out:\n    on_the_way_out.callback(rescue)",
        "",
    ),
}


def write_script(plan, is_protected):
    return _lines(
        f'"""{textwrap.fill(str(plan), 96)}"""',
        _IMPORTS,
        _constants(plan),
        _SAVE,
        "side world" in plan.parts and _SERVER,
        _start(plan, is_protected),
        _ways_out(plan),
        *(_part(plan, name)[0] for name in plan.parts),
        _guarded(plan, _training(plan)),
        gap="\n\n",
    )


def _constants(plan):
    return f"""
        rank, ranks = int(os.environ["RANK"]), {plan.ranks}
        TIMEOUT = timedelta(seconds={plans.TIMEOUT})
        STEPS, EVENTFUL_STEP = {plan.steps}, {plan.eventful_step}
        CULPRIT, SAVER, SLOW_RANK = {plan.culprit}, {plan.saver}, {plan.slow_rank}
        SHORT_SAVE, LONG_SAVE = {plans.SHORT_SAVE}, {plans.LONG_SAVE}
        MICRO_BATCHES, HICCUP = {plan.micro_batches}, {plan.hiccup}
        STALL = {(plans.LONG_SAVE - 1) * plan.save_stalls}
        SERVER_START = {plans.LONG_SAVE * (plan.pause == "server's start")}
        SERVER_PAUSE = {plans.PAUSE * (plan.pause == "server")}
        """


def _start(plan, is_protected):
    init, wrap = "dist.init_process_group", "DistributedDataParallel"
    if is_protected and plan.protection == "init":
        init, wrap = "safedist.init", "safedist.wrap_ddp"
    gpu = """
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        """
    absence = f"time.sleep({plans.PAUSE})" if plan.probe == "late" else "pass"
    return _lines(
        is_protected and "import safedist",
        is_protected and plan.protection == "attach" and "safedist.attach()",
        gpu if plan.on_nccl else 'device = torch.device("cpu")',
        f'{init}("{"nccl" if plan.on_nccl else "gloo"}", timeout=TIMEOUT)',
        # As a group's first call, a barrier would guess the GPU, and wrongly on a second node.
        "dist.all_reduce(torch.ones(1, device=device))",
        _MODEL,
        "DDP" in plan.parts and f"model = {wrap}(model)",
        plan.has_loader and "batches = torch.utils.data.DataLoader(batches, None, num_workers=1)",
        plan.has_heartbeat and _HEARTBEAT,
        plan.fault == "other group" and _EVALUATORS,
        plan.probe and _PROBE.format(timeout=plans.PROBE_TIMEOUT, absence=absence),
    )


def _ways_out(plan):
    name = "last.pt" if plan.rescue_overwrites else "rescue.pt"
    rescue = f'save("{name}" if rank == SAVER else f"shard-{{rank}}.pt", state, SHORT_SAVE)'
    if not plan.every_rank_rescues:
        rescue = _block("if rank == SAVER:", f'save("{name}", state, SHORT_SAVE)')
    at_exit = 'atexit.register(lambda: save("summary.txt", state, SHORT_SAVE))'
    return _lines(
        "requests = set()",
        plan.on_sigterm and _ON_SIGTERM[plan.on_sigterm],
        plan.gets_sigusr1 and 'signal.signal(signal.SIGUSR1, lambda *_: requests.add("save"))',
        plan.slow_exit and f"atexit.register(time.sleep, {plan.slow_exit})  # flushes the logs",
        plan.saves_at_exit and _block("if rank == SAVER:", at_exit),
        plan.handler in plans.SAVING_HANDLERS and _block("def rescue():", rescue),
    )


def _part(plan, name):
    return _PIPELINES[plan.pipeline] if name == "pipeline" else _PARTS[name]


def _training(plan):
    step = _lines(
        "value = torch.full((8,), float(step + rank), device=device)",
        plan.pause in _PAUSES
        and _block("if step == 1 and rank == SLOW_RANK:", _PAUSES[plan.pause]),
        _events(plan),
        *(_part(plan, name)[1] for name in plan.parts),
        _END_OF_STEP,
    )
    return _lines(
        _block("for step, batch in enumerate(batches):", step),
        # In this last pass the first stage finishes while the others still wait.
        # They read the result, or else torch's exit on NCCL would crash in about half of all runs.
        "pipeline" in plan.parts
        and not plan.fault
        and _lines("step = STEPS  # evaluation", _part(plan, "pipeline")[1], "total.item()"),
        'save(f"result-{rank}.txt", state)',
        "for wait in waits:\n    wait()",
        "barrier" in plan.ending and "dist.barrier()",
        "destroy" in plan.ending and "dist.destroy_process_group()",
    )


def _events(plan):
    # The culprit first lets the others finish the step before, and get into their next call.
    late_save = f'time.sleep({plans.PAST_TIMEOUT})\nsave("late.pt", state, SHORT_SAVE)'
    misdeed = plan.fault in _FAULTS and _lines(
        "time.sleep(1)", plan.saves_past_timeout and late_save, _FAULTS[plan.fault]
    )
    is_slow_already = plan.long_save == "foreground" and plan.saver == plan.culprit
    if plan.signal and not is_slow_already:
        misdeed = "time.sleep(4)  # a slow batch, during which the signal comes"
    events = _lines(
        plan.signal and 'open(f"cue-ready-{rank}", "w").close()',
        plan.long_save and _block("if rank == SAVER:", _LONG_SAVES[plan.long_save]),
        misdeed and _block("if rank == CULPRIT:", misdeed),
    )
    return events and _block("if step == EVENTFUL_STEP:", events)


def _guarded(plan, training):
    if not plan.handler:
        return training
    before, after = _HANDLERS[plan.handler]
    return _lines(_block(before, training), after)


def _block(head, body):
    return f"{head}\n{textwrap.indent(_lines(body), '    ')}"


def _lines(*pieces, gap="\n"):
    """The pieces that are not false, each without its indentation."""
    return gap.join(textwrap.dedent(piece).strip() for piece in pieces if piece)
