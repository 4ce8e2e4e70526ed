"""Programs for the ranks of a simulation. One order of all their calls makes them finish."""

from dataclasses import dataclass, replace

from safedist._core.snapshot import WORLD


@dataclass(frozen=True)
class Release:
    """A backend, and what its release of torch can tell."""

    backend: str
    has_counter: bool = True
    #: Whether a flight recorder says which calls have completed.
    has_recorder: bool = True
    has_hooks: bool = False

    @property
    def is_on_device(self):
        return self.backend == "nccl"


RELEASES = {
    "gloo with no counter": Release("gloo", has_counter=False, has_recorder=False),
    "gloo": Release("gloo"),
    "gloo with hooks": Release("gloo", has_hooks=True),
    "nccl with no recorder": Release("nccl", has_recorder=False),
    "nccl": Release("nccl"),
    "nccl with hooks": Release("nccl", has_hooks=True),
}


@dataclass(frozen=True)
class Step:
    #: A collective, "send", "recv", "ddp" (a whole step), "wait" (for an asynchronous call),
    #: "synchronize" (with the device) or "hang".
    op: str
    group: str = WORLD
    size: int = 1
    #: The root, or the other end. A recv with none is from anyone.
    other: int = None
    tag: int = 0
    is_async: bool = False
    #: Whether nobody ever waits for it.
    is_spare: bool = False
    is_from_cpp: bool = False
    #: For "wait": the newest asynchronous call, and not the oldest.
    is_newest: bool = False
    #: For "ddp": the broadcasts of its buffers, which come before its `size` buckets.
    buffers: int = 0

    @property
    def is_transfer(self):
        return self.op in ("send", "recv")


def healthy_programs(random, release, ranks, length):
    """Returns the groups, and a program for each rank."""
    groups = {WORLD: list(range(ranks))}
    for name in "ab":
        groups[name] = sorted(random.sample(range(ranks), random.randint(2, ranks)))
    episodes = [_collective, _collective, _transfer, _transfer, _ddp_step, _ddp_step, _pipeline]
    episodes += [_synchronize] if release.is_on_device else [_from_anyone]
    episodes += [_sharded_layers] * release.has_counter
    programs = [[] for _ in range(ranks)]
    for number in range(length):
        group = random.choice(sorted(groups))
        episode = _many_calls if random.random() < 0.03 else random.choice(episodes)
        for rank, steps in episode(random, release, group, groups[group], 100 * number).items():
            programs[rank] += steps
            if random.random() < 0.3:
                programs[rank].append(Step("wait", is_newest=random.random() < 0.5))
    ending = [*[Step("wait")] * 2 * length, Step("synchronize")]
    return groups, [program + ending for program in programs]


# Each episode gives the steps of some members. The tags from `tags` + 1 on are its own.


def _sometimes_async(random, step):
    return replace(step, is_async=random.random() < 0.3)


def _collective(random, release, group, members, tags):
    op = random.choice(["all_reduce", "all_gather", "broadcast"])
    root = random.choice(members) if op == "broadcast" else None
    step = Step(op, group, random.choice([1, 8]), root)
    return {rank: [_sometimes_async(random, step)] for rank in members}


def _transfer(random, release, group, members, tags):
    (source, target), tag = random.sample(members, 2), random.choice([0, 0, tags + 1])
    ends = {source: ("send", target), target: ("recv", source)}
    return {
        rank: [_sometimes_async(random, Step(op, group, other=other, tag=tag))]
        for rank, (op, other) in ends.items()
    }


def _ddp_step(random, release, group, members, tags):
    step = Step("ddp", group, size=len(members) - 1, buffers=random.choice([0, 0, 1, 2]))
    return {rank: [step] for rank in members}


def _sharded_layers(random, release, group, members, tags):
    """As FSDP does: the next layer is gathered ahead, from Python or from C++."""
    gather = Step("all_gather", group, 8, is_async=True, is_from_cpp=random.random() < 0.6)
    scatter = Step("reduce_scatter", group, 8, is_from_cpp=random.random() < 0.5)
    wait = Step("wait", is_newest=True)
    return {rank: [gather, gather, wait, scatter, wait] for rank in members}


def _pipeline(random, release, group, members, tags):
    """The tags are step numbers. On the host, the next irecv is always posted, and one is spare."""
    source, target = random.sample(members, 2)
    numbers = range(tags + 1, tags + random.randint(3, 7))
    sends = [Step("send", group, other=target, tag=tag) for tag in numbers]
    receives = [Step("recv", group, other=source, tag=tag, is_async=True) for tag in numbers]
    spare = replace(receives[0], tag=numbers.stop, is_spare=True)
    waits = [Step("wait", is_newest=True)] * len(numbers)
    if release.is_on_device:
        return {source: sends, target: [*receives, *waits]}
    # Every other spare one is from anyone.
    spare = replace(spare, other=random.choice([source, None]))
    return {source: sends, target: [*receives, spare, *waits]}


def _from_anyone(random, release, group, members, tags):
    target = random.choice(members)
    steps = {rank: [Step("send", group, other=target, tag=tags + 1)] for rank in members}
    return {**steps, target: [Step("recv", group, tag=tags + 1)] * (len(members) - 1)}


def _synchronize(random, release, group, members, tags):
    return {random.choice(members): [Step("synchronize")]}


def _many_calls(random, release, group, members, tags):
    """More than the ring of a black box holds."""
    return {rank: [Step("all_reduce", group)] * 66 for rank in members}
