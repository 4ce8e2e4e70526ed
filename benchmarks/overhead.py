"""What safedist costs a healthy job: python benchmarks/overhead.py

Whole jobs scatter by more than is measured here, so short blocks with and without safedist's
patches alternate within the same processes, and the median of the pairs counts. Where valgrind is
installed, the instructions of rank 0's own thread are counted too, which takes minutes more.
`--time` leaves that out, and `--instructions` leaves out the times.
"""

import contextlib
import gc
import json
import os
import statistics
import sys
import time
import weakref

import instructions
from common import run_ranks, show

PAIRS, COUNTED_PAIRS = 300, 11
#: Steps until DDP has rebuilt its buckets and Python has specialised its code.
WARM_UP = 20
FRAMES, GROUPS = 30, 300
#: Seconds. The ranks' pace is compared only once that many have passed.
WINDOW = 60


@contextlib.contextmanager
def unpatched():
    from safedist._job import sessions

    made, recorder = sessions.current()._patches._made, sessions.current().recorder
    for owner, name, original, _ in reversed(made):
        setattr(owner, name, original)
    sessions.current().steps.need_hooks()  # safedist must know that they are on afterwards
    for group in recorder.groups.all():
        group.set_hooks(False)
    step_hooks = vars(sys.modules["torch.optim.optimizer"]).get("_global_optimizer_post_hooks", {})
    ours = dict(step_hooks)
    step_hooks.clear()
    yield
    step_hooks.update(ours)
    for owner, name, _, wrapper in made:
        setattr(owner, name, wrapper)
    for group in recorder.groups.all():
        group.set_hooks(True)


def compare(
    work, repeats, other=unpatched, other_work=None, pairs=PAIRS, clock=time.perf_counter, rest=None
):
    """The median cost of `work` the other way, and the medians of ours over it and minus it.

    The cost is in instructions if those are being counted. `rest` is called before each block.
    """

    def block(function):
        function()
        if rest:
            rest()
        if instructions.is_wanted():
            return instructions.count(function, repeats)
        began = clock()
        for _ in range(repeats):
            function()
        return (clock() - began) / repeats

    if instructions.is_wanted():
        pairs = COUNTED_PAIRS
        instructions.count_this_thread()
    times = []
    for number in range(pairs):
        spent = {}
        # Both orders call from one line, since a script's steps have one stack.
        for is_ours in (True, False) if number % 2 else (False, True):
            with contextlib.nullcontext() if is_ours else other():
                spent[is_ours] = block(work if is_ours else other_work or work)
        times.append((spent[True], spent[False]))
    del times[:2]  # in these, safedist sees that stack for the first time
    return {
        "plain": statistics.median(theirs for _, theirs in times),
        "ratio": statistics.median(ours / theirs for ours, theirs in times),
        "extra": statistics.median(ours - theirs for ours, theirs in times),
    }


def recording():
    """Under the patches lies a stand-in that returns at once: gloo's threads only add noise."""
    import torch
    import torch.distributed as dist

    import safedist

    tensor = torch.ones(16)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    finished = dist.all_reduce(tensor, async_op=True)
    finished.wait()
    dist.destroy_process_group()
    dist.ProcessGroup.allreduce = lambda group, *args: finished
    safedist.init()
    shallow = compare(lambda: dist.all_reduce(tensor), 200)
    if instructions.is_wanted():
        return shallow

    def descend(frames):
        return descend(frames - 1) if frames else dist.all_reduce(tensor)

    # The frames are new at each call, as in a real step. Their own cost is not torch's.
    return {**shallow, "deep": compare(lambda: descend(FRAMES), 200)["extra"]}


def collective():
    import torch
    import torch.distributed as dist

    import safedist

    safedist.init()
    tensor = torch.zeros(16)
    figures = compare(lambda: dist.all_reduce(tensor), 20)
    if hasattr(dist, "set_debug_level"):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        checked = dist.new_group()
        dist.set_debug_level(dist.DebugLevel.OFF)
        with unpatched():
            figures["detail"] = compare(
                lambda: dist.all_reduce(tensor, group=checked),
                20,
                contextlib.nullcontext,
                lambda: dist.all_reduce(tensor),
                pairs=30,
            )["ratio"]
    return figures


def ddp_step():
    import torch
    from torch import nn

    import safedist

    safedist.init()
    # valgrind takes minutes for the full products, and safedist's work does not depend on them.
    width, rows = (8, 4) if instructions.is_wanted() else (384, 96)
    layers = [
        m for _ in range(4) for m in (nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU())
    ]
    model = safedist.wrap_ddp(nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(rows, width)

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    for _ in range(WARM_UP):
        step()
    return compare(step, 3, pairs=2 * PAIRS)


def resident_megabytes():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def at_rest():
    import torch
    import torch.distributed as dist

    def threads_cpu():
        from safedist._base.background import all_threads

        ours = [thread for thread in all_threads() if thread.name.startswith("safedist")]
        return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)

    def share_of_a_core(pause):
        began, before = time.monotonic(), threads_cpu()
        for _ in range(round(WINDOW / pause)):
            dist.all_reduce(torch.ones(1))
            time.sleep(pause)
        return (threads_cpu() - before) / (time.monotonic() - began)

    import safedist

    safedist.init()
    share_of_a_core(0.1)
    shares = torch.tensor([share_of_a_core(0.1), share_of_a_core(WINDOW)])
    dist.all_reduce(shares, dist.ReduceOp.MAX)
    return dict(zip(("training", "idle"), shares.tolist()))


def memory():
    import torch
    import torch.distributed as dist

    tensor = torch.zeros(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(10_000):
        dist.all_reduce(tensor)
    plain = resident_megabytes()
    dist.destroy_process_group()
    import safedist

    safedist.init()
    sizes = []
    for count in (10_000, 1_000_000):
        for _ in range(count):
            dist.all_reduce(tensor)
        sizes.append(resident_megabytes())
    kept = weakref.ref(tensor)
    del tensor
    for _ in range(10_000):
        dist.all_reduce(torch.ones(1))
    return {"added": sizes[0] - plain, "growth": sizes[1] - sizes[0], "kept": kept() is not None}


def start_up():
    import torch.distributed as dist

    gate = dist.FileStore(os.path.join(os.environ["TMPDIR"], "gate"), 99)
    gate.add("imported", 1)
    while gate.add("imported", 0) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.005)
    began = time.perf_counter()
    if os.environ["WITH"] == "safedist":
        import safedist

        safedist.init("gloo")
    else:
        dist.init_process_group("gloo")
    seconds = time.perf_counter() - began
    dist.barrier()
    dist.destroy_process_group()
    return seconds


def loading():
    began = time.process_time()
    import torch  # noqa: F401

    loaded = time.process_time()
    from safedist import init  # noqa: F401

    return [loaded - began, time.process_time() - loaded]


def making_groups():
    """The seconds for each hundred."""
    import torch.distributed as dist

    import safedist

    (safedist.init if os.environ["WITH"] == "safedist" else dist.init_process_group)("gloo")
    times = []
    for _ in range(GROUPS // 100):
        began = time.perf_counter()
        for _ in range(100):
            dist.new_group()
        times.append(time.perf_counter() - began)
    dist.barrier()
    return times


def checks():
    import safedist
    from safedist._job import init
    from safedist._job.start import rollcall

    spent = []

    def timed(function):
        def call(*args):
            began = time.perf_counter()
            result = function(*args)
            spent.append(time.perf_counter() - began)
            return result

        return call

    init.examine, rollcall.find_problems = timed(init.examine), timed(rollcall.find_problems)
    safedist.init("gloo")
    return sum(spent)


def model_check():
    import torch.distributed as dist
    from torch import nn

    import safedist
    from safedist._job.wrap import wrap

    safedist.init()
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5000)))
    wrap.DistributedDataParallel = lambda *args, **kwargs: None  # time the check alone
    times = []
    for _ in range(11):
        dist.barrier()
        began = time.perf_counter()
        safedist.wrap_ddp(model)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(function, ranks, **env):
    results = run_ranks(sys.argv[0], [function.__name__], ranks, env, limit=1200)
    for code, _, stderr in results:
        if code:
            sys.exit(stderr)
    return json.loads(results[0][1])


def choose(arguments):
    """Returns whether a function is to be timed, and whether its instructions are to be counted."""
    names = [argument for argument in arguments if not argument.startswith("--")]

    def is_named(function):
        return not names or function.__name__ in names

    return (
        lambda function: is_named(function) and "--instructions" not in arguments,
        lambda function: (
            is_named(function) and "--time" not in arguments and instructions.variables()
        ),
    )


def show_instructions(what, function, ranks, target="", **env):
    found = measure(function, ranks, **env, **instructions.variables())
    figure = f"{found['ratio']:.4f}x; {found['extra']:,.0f} on {found['plain']:,.0f}"
    show(f"{what}, in instructions", figure, target)


def main(arguments):
    wanted, counted = choose(arguments)
    if wanted(recording):
        # A shared machine is at times half as fast, so the quietest of five runs counts.
        found = min((measure(recording, 1) for _ in range(5)), key=lambda run: run["plain"])
        figure = f"{found['extra'] * 1e6:.1f} us; torch's Python: {found['plain'] * 1e6:.1f} us"
        show("Recording one collective, issue and wait", figure)
        ratio = f"{found['deep'] / found['plain']:.1f}x; {found['deep'] * 1e6:.1f} us"
        show(f"The same under {FRAMES} more frames, over torch's Python", ratio, "2x")
    if counted(recording):
        show_instructions("Recording one collective", recording, 1)
    if wanted(collective):
        found = measure(collective, 2)
        what = f"A small all_reduce on 2 ranks ({found['plain'] * 1e6:.0f} us), against plain torch"
        show(what, f"{found['ratio']:.2f}x; DETAIL mode {found.get('detail', float('nan')):.1f}x")
    if wanted(ddp_step):
        # Two ranks wait for each other, which adds more scatter than safedist costs.
        for ranks in (2, 1):
            found = measure(ddp_step, ranks)
            what = f"A DDP step of {found['plain'] * 1e3:.0f} ms on {ranks} rank(s), against torch"
            show(what, f"{found['ratio']:.3f}x; {found['extra'] * 1e6:.0f} us", "1.01x")
    if counted(ddp_step):
        found = measure(ddp_step, 2, **instructions.variables())
        show("Instructions added to a DDP step", f"{found['extra']:,.0f}")
    if wanted(at_rest):
        found = measure(at_rest, 4)
        shares = f"{found['idle']:.2%} idle, {found['training']:.2%} training"
        show("safedist's threads on the busiest rank, share of a core", shares, "0.3%")
    if wanted(memory):
        found = measure(memory, 1)
        show("Memory above plain torch", f"{found['added']:.1f} MB", "10 MB")
        show("Growth over a million collectives", f"{found['growth']:.1f} MB", "none")
        show("A tensor kept alive", "yes" if found["kept"] else "no", "no")
    if wanted(start_up):
        pairs = [
            [measure(start_up, 4, WITH=way) for way in ("safedist", "torch")] for _ in range(7)
        ]
        extra = statistics.median(ours - theirs for ours, theirs in pairs)
        show("import safedist and init on 4 ranks, above plain torch", f"{extra:.2f} s", "0.3 s")
    if wanted(loading):
        runs = [measure(loading, 1) for _ in range(7)]
        share = statistics.median(ours / torchs for torchs, ours in runs)
        seconds = statistics.median(ours for _, ours in runs)
        show("Loading safedist, over import torch", f"{share:.2f}x; {seconds:.2f} s", "0.1x")
    if wanted(making_groups):
        ways = ("safedist", "torch")
        pairs = [[measure(making_groups, 2, WITH=way) for way in ways] for _ in range(5)]
        ratio = statistics.median(sum(ours) / sum(theirs) for ours, theirs in pairs)
        show(f"Making {GROUPS} groups on 2 ranks, against plain torch", f"{ratio:.2f}x", "1.5x")
        for way, runs in zip(ways, zip(*pairs)):
            hundreds = (f"{statistics.median(times):.2f}" for times in zip(*runs))
            show(f"  each hundred with {way}", ", ".join(hundreds) + " s")
    if wanted(checks):
        show("The checks in init, on rank 0 of 2", f"{measure(checks, 2) * 1e3:.0f} ms", "100 ms")
    if wanted(model_check):
        seconds = measure(model_check, 2)
        show("Model check of 10,000 equal tensors", f"{seconds * 1e3:.0f} ms", "100 ms")


if __name__ == "__main__":
    if "RANK" in os.environ:
        instructions.enter_valgrind()
        print(json.dumps(globals()[sys.argv[1]]()))
    else:
        main(sys.argv[1:])
