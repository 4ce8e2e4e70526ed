"""The messages of torch's Python side, its store and DDP, whatever the backend."""

from ...._findings.causes import CODE
from ..rule import CAUSE, CERTAIN, ECHO, FIRST_CALL, HINT, NOISE, RUN, SAME_CALLS, SYMPTOM, Rule

UNRESOLVED = Rule(
    "master-unresolved",
    SYMPTOM,
    (),
    "the name of the master, {name}, does not resolve",
    "Check MASTER_ADDR, and try `getent hosts` with that name on this node. On Kubernetes, it "
    "resolves only once the master's pod and its headless service exist.",
)

RULES = (
    Rule(
        "port-taken",
        CAUSE,
        ("address already in use",),
        "the master port is taken",
        "Another job has it, or two processes are rank 0. Choose another --master_port.",
        # Of two agents on one host, the second warns of this and goes on.
        r"(?:RuntimeError|NetworkError): .{0,400}?address already in use",
        CERTAIN,
    ),
    Rule(
        "no-launcher",
        CAUSE,
        ("expected, but not set",),
        "the variable {name} is not set, so no launcher started this process",
        "Start it with torchrun. Under SLURM, use srun, whose variables safedist.init() reads.",
        r"variable (?P<name>\w+) expected, but not set",
        CERTAIN,
        cause=CODE,
    ),
    Rule(
        "master-unreachable",
        SYMPTOM,
        (
            "client socket has timed out",
            "connect() timed out",
            "client socket has failed to connect to any",
        ),
        "this process never reached the master",
        "Read rank 0's log. If rank 0 ran, check MASTER_ADDR, MASTER_PORT and the firewall.",
    ),
    Rule(
        "stale-store",
        ECHO,
        ("worker_count=",),
        "{count} ranks checked in to a job of {size}: the store has keys of an earlier attempt",
        "Those keys make a restart fail, so find what ended the first attempt, and delete an old "
        "file:// file. safedist.init() gives each attempt fresh keys.",
        r"world_size=(?P<size>\d{1,9}), worker_count=(?P<count>\d{1,9})",
        holds=lambda fields: int(fields["count"]) > int(fields["size"]),
    ),
    Rule(
        "ranks-missing",
        SYMPTOM,
        ("store based barrier", "waiting for clients", "socket timeout"),
        "not every rank joined",
        "Fewer processes started than the world size says. Look for sbatch without srun, "
        "rank=local_rank, a world size taken from the GPU count, or a crash in another log.",
        r"Timed out initializing process group in store based barrier"
        r"(?:.{0,120}?world_size=(?P<size>\d{1,9}), worker_count=(?P<count>\d{1,9}))?"
        r"|waiting for clients|in init_process_group.{0,1200}?Socket Timeout",
        holds=lambda fields: int(fields.get("count", 0)) <= int(fields.get("size", 0)),
    ),
    Rule(
        "loader-stuck",
        CAUSE,
        ("dataloader timed out after",),
        "a DataLoader worker never delivered",
        "Try num_workers=0. A worker that was forked while a thread held a lock waits for ever; "
        "multiprocessing_context='spawn' avoids that.",
    ),
    Rule(
        "first-collective-failed",
        SYMPTOM,
        ("params, while rank",),
        "the first collective failed; despite the message, the models need not differ",
        FIRST_CALL,
        # The count is then whatever the buffer held.
        r"params, while rank \d+ has inconsistent (?:0|-\d+|\d{6,}) params",
    ),
    Rule(
        "model-differs",
        CAUSE,
        ("params, while rank", "appears not to match s"),
        "the model differs across ranks",
        "safedist.wrap_ddp() shows which tensors differ, by name.",
        confidence=CERTAIN,
        cause=CODE,
    ),
    Rule(
        "unused-parameters",
        CAUSE,
        ("expected to have finished reduction", "has parameters that were not used in"),
        "some parameters got no gradient, or a backward was skipped",
        "Use every parameter in the loss, or pass find_unused_parameters=True.",
        confidence=CERTAIN,
        cause=CODE,
    ),
    Rule(
        "collectives-differ",
        CAUSE,
        ("detected mismatch between collectives", "op.preamble.length <= op.nbytes"),
        "ranks issued different collectives, or tensors of different sizes",
        SAME_CALLS,
        confidence=CERTAIN,
        cause=CODE,
    ),
    Rule(
        "monitored-barrier",
        SYMPTOM,
        ("failed to pass monitoredbarrier",),
        "rank {suspects} did not come to a monitored barrier",
        f"Find out where that rank was. {RUN}",
        r"Ranks? (?P<suspects>\d[\d, ]*) failed to pass monitoredBarrier",
    ),
    Rule(
        "peer-lost-in-model-check",
        ECHO,
        ("connection closed by peer", "connection reset by peer"),
        "another rank went away while this one was in DDP's constructor",
        "The cause is in that rank's log: it crashed or could not be reached before DDP's first "
        f"collective. It does not mean that the models differ. {RUN}",
        r"_verify_(?:param|model)\w*across.{0,700}?Connection (?:closed|reset) by peer",
    ),
    Rule(
        "peer-lost",
        ECHO,
        (
            "connection closed by peer",
            "connection reset by peer",
            "closed by remote peer",
            "remote process exit",
        ),
        "another rank went away, and this one only noticed",
        "Read the other ranks' logs. If they show no error, a rank finished early or its node was "
        "lost. torchrun spends a restart on a lost node and --max-restarts is 0 by default; "
        "`safedist run` goes on without spending one.",
        # With an errno, it is Python's own error, from a download or a logger.
        r"(?<!104\] )(?<!104, ')Connection (?:closed|reset) by peer|closed by remote peer"
        r"|remote process exit",
    ),
    Rule(
        "store-lost",
        ECHO,
        (
            "socket timeout",
            "wait timeout after",
            "failed to recv, got",
            "connectfullmesh failed",
            "broken pipe",
        ),
        "the store or a rank stopped answering",
        f"Read rank 0's log, and those of the other nodes. {RUN}",
        r"Socket Timeout|wait timeout after|failed to recv, got|connectFullMesh failed"
        r"|(?:RuntimeError|NetworkError|TCPStore).{0,120}?Broken pipe",
    ),
    Rule(
        "guessed-gpu",
        HINT,
        ("to perform barrier as devices",),
        "a barrier guessed its GPU",
        "If torch guessed right, device_ids= only removes the warning: it fixes no hang.",
    ),
    Rule(
        "group-not-destroyed",
        NOISE,
        ("was not called before program exit", "has not been destroyed before"),
        "torch says this at any exit without destroy_process_group",
    ),
    Rule(
        "name-resolution",
        NOISE,
        ("network addresses of (", "hostname of the client socket cannot"),
        "ordinary name resolution; it matters only if it repeats until a timeout",
        pattern=r"network addresses of \((?P<name>[^,]*)|hostname of the client socket cannot",
        when_repeated=UNRESOLVED,
    ),
)
