"""The messages of Ray and DeepSpeed. torchrun.py has how their launchers report an exit."""

from ...._findings.causes import CODE
from ..rule import CAUSE, CERTAIN, ECHO, HINT, MORE_MEMORY, SYMPTOM, Rule

RULES = (
    Rule(
        "ray-out-of-memory",
        CAUSE,
        ("killed due to memory pressure", "due to the node running low on memory"),
        "the host ran out of memory, and Ray killed a worker",
        f"{MORE_MEMORY} Or put fewer of Ray's workers on each node.",
        r"\b[1-9]\d* Workers \(tasks / actors\) killed due to memory pressure"
        r"(?:.{0,200}?IP: (?P<host>[\w.:]+))?|killed due to the node running low on memory",
        CERTAIN,
    ),
    Rule(
        "ray-node-lost",
        SYMPTOM,
        ("has missed too many heartbeats",),
        "Ray lost a node",
        "Read raylet.out and `dmesg` on that node. It may have been preempted, or out of memory.",
    ),
    Rule(
        "ray-worker-lost",
        ECHO,
        ("the actor died unexpectedly", "a worker died or was killed while", "trainingfailederror"),
        "Ray saw a worker end",
        "Read what that worker printed before. If it printed nothing, look at `dmesg` on its node.",
        is_launchers=True,
    ),
    Rule(
        "loss-scale",
        CAUSE,
        ("loss scale already at minimum",),
        "the gradients kept overflowing in fp16, until DeepSpeed gave up",
        "Look for a loss that is NaN or infinite. Try bf16, or a lower learning rate.",
        cause=CODE,
    ),
    Rule(
        "zero-3-order",
        HINT,
        ("invalidate trace cache @ step",),
        "under DeepSpeed's ZeRO-3, modules ran in another order than before",
        "That is harmless if all ranks did the same. If they ran different modules, they hang.",
    ),
)
