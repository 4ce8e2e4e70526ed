"""The messages of NCCL and RCCL, and of both of torch's backends for them."""

from ...._findings.causes import CODE
from ...._findings.machine.known_errors import DOCTOR
from ..rule import (
    CAUSE,
    CERTAIN,
    ECHO,
    FIRST_CALL,
    HINT,
    ONLY_WAITED,
    POSSIBLE,
    RUN,
    SAME_CALLS,
    SYMPTOM,
    Rule,
)

_TIMEOUT = ("collective operation timeout",)
_WORK = r"collective operation timeout: WorkNCCL\("
#: What `../reason.py` compares. `member` counts within the group.
_CALL = (
    r"(?:\[(?:PG (?:ID \d+ PG GUID |ID )?(?P<group>\w+)[^\]]*?)?Rank (?P<member>\d{1,9})\] "
    r"(?:Watchdog caught )?)?" + _WORK + r"SeqNum=(?P<number>\d{1,18}), OpType=(?P<op>\w+)"
    r"(?:, NumelIn=(?P<elements>\d+))?"
)
_MORE_DETAIL = "Rerun with NCCL_DEBUG=INFO, and read the first NCCL WARN line of any rank."

WARNING = Rule(
    "nccl-warning",
    HINT,
    ("nccl warn ",),
    "NCCL warned: {quote}",
    quote_after="NCCL WARN ",
)
#: Stands for a warning where NCCL has then failed without saying why.
LAST_ERROR = Rule(
    "nccl-last-error",
    SYMPTOM,
    ("last error:",),
    "NCCL failed, and its last error was: {quote}",
    f"Those are NCCL's own words, which safedist does not know. {_MORE_DETAIL} {DOCTOR}",
    r"nccl.{0,400}?Last error:",
    quote_after="Last error:",
)
DUMP_SIGNAL = Rule(
    "dump-signal",
    ECHO,
    ("received a dump signal", "received a global timeout from", "received a timeout signal from"),
    "a collective timed out on {where}, and torch told the other ranks",
    f"Read the log of {{where}}. A rank that times out has only waited for another. {RUN}",
    r"(?:\[PG (?:ID \d+ PG GUID |ID )?(?P<group>\w+)[^\]]*\] )?Received a .{0,60}?from "
    r"(?P<where>rank \d+|another rank|this local rank)(?:.{0,120}?Last enqueued NCCL work: "
    r"(?P<enqueued>-?\d{1,18}), last completed NCCL work: (?P<completed>-?\d{1,18}))?",
)
#: These two are no messages, but what a comparison of the timeouts shows.
DIFFERENT_PATHS = Rule(
    "different-paths",
    CAUSE,
    (),
    "ranks timed out in different collectives: {calls}",
    SAME_CALLS,
    cause=CODE,
)
BEHIND = Rule(
    "rank-behind",
    SYMPTOM,
    (),
    "{who} never issued the collective in which the others timed out",
    f"The others only waited. Look for long work, a dead read or a branch on {{who}}. {RUN}",
)

RULES = (
    Rule(
        "no-nccl-interface",
        CAUSE,
        ("no socket interface found",),
        "NCCL found no network interface",
        "NCCL_SOCKET_IFNAME, in the environment or in /etc/nccl.conf, matches none on this host.",
        confidence=CERTAIN,
        cause=CODE,
    ),
    Rule(
        "no-peer-access",
        CAUSE,
        ("peer access is not supported between",),
        "two of the GPUs cannot reach each other peer-to-peer",
        "Set NCCL_P2P_DISABLE=1, which is slower. If each task sees only its own GPU, show it all "
        "of the node's GPUs instead.",
    ),
    Rule(
        "nvlink-multicast",
        CAUSE,
        ("failed to bind nvlink sharp",),
        "NCCL could not set up multicast on the host's NVSwitches",
        "NCCL_NVLS_ENABLE=0 goes around it. Ask the admins to check the host's Fabric Manager.",
    ),
    Rule(
        "nccl-versions-differ",
        CAUSE,
        ("mismatched nccl version detected", "nccl version mismatch with remote"),
        "the ranks run different releases of NCCL",
        "Install the same torch on every node.",
        confidence=CERTAIN,
        cause=CODE,
    ),
    Rule(
        "nccl-bootstrap",
        SYMPTOM,
        ("message truncated : received",),
        "NCCL's ranks misunderstood each other while they connected, before any data was sent",
        "Check that every node has the same release of NCCL and the same NCCL_* variables, and "
        "that all ranks make their groups in the same order.",
    ),
    Rule(
        "locked-memory",
        CAUSE,
        ("ibv_reg_mr", "call to ibv_create_"),
        "InfiniBand could not get locked memory",
        "Run `ulimit -l unlimited` before the launcher, or give docker `--ulimit memlock=-1`. "
        "Under SLURM, add `srun --propagate=NONE`. NCCL_IB_DISABLE=1 goes around InfiniBand.",
        r"(?:call to )?ibv_\w+ failed with error Cannot allocate memory",
    ),
    Rule(
        "infiniband-route",
        CAUSE,
        ("ibv_modify_qp failed",),
        "InfiniBand or RoCE could not open a connection to another rank",
        "Check that NCCL_IB_HCA names adapters that reach the other hosts, and on RoCE also "
        "NCCL_IB_GID_INDEX. NCCL_IB_DISABLE=1 goes around InfiniBand.",
    ),
    Rule(
        "sizes-differ",
        CAUSE,
        ("message truncated : receiving", "collective mismatch error"),
        "ranks issued different collectives, or tensors of different sizes",
        f"{SAME_CALLS} NCCL_PROTO or NCCL_ALGO that differ between nodes also cause this.",
        cause=CODE,
    ),
    Rule(
        "first-collective-timeout",
        SYMPTOM,
        _TIMEOUT,
        "the first collective of a group timed out",
        FIRST_CALL,
        rf"{_CALL}|to perform barrier as devices.{{0,1200}}?{_WORK}OpType=ALLREDUCE",
        holds=lambda fields: fields.get("number", "1") == "1",
    ),
    Rule(
        "barrier-timeout",
        SYMPTOM,
        _TIMEOUT,
        "an all_reduce of one element timed out, which is probably a barrier",
        f"Look for long work on one rank before a barrier, or a barrier in a branch. {ONLY_WAITED}",
        _CALL,
        holds=lambda fields: (fields["op"], fields.get("elements")) == ("ALLREDUCE", "1"),
    ),
    Rule(
        "nccl-timeout",
        SYMPTOM,
        (
            *_TIMEOUT,
            "collective operation timed out",
            "] operation timed out after",
            "detected operation timeout",
            "nccl operation timed out",
        ),
        "a collective timed out on NCCL",
        ONLY_WAITED,
        rf"{_CALL}|(?:collective |\] |detected |NCCL )operation time[d ]*out",
    ),
    Rule(
        "desync-report",
        SYMPTOM,
        ("] finished collective #", "are the lagging ranks that caused"),
        "rank {suspects} never came to the collective that timed out, by torch's desync report",
        f"That rank was slow, stuck or dead. The report counts ranks within their group. {RUN}",
        r"\[(?P<suspects>\d[\d, ]*)\] (?:finished collective #|are the lagging ranks)",
    ),
    DUMP_SIGNAL,
    Rule(
        "nccl-setup-timeout",
        SYMPTOM,
        ("is setting up nccl communicator",),
        "rank 0 of a group never came to that group's first collective",
        f"It was busy, had died, or called new_group differently. {RUN}",
    ),
    Rule(
        "nccl-watchdog-stuck",
        SYMPTOM,
        ("watchdog got stuck for",),
        "a CUDA or NCCL call hung, or the GIL was held, so torch ended the process",
        f"Look for destroy_process_group in a `finally`, which hides an exception. {RUN}",
        confidence=POSSIBLE,
    ),
    LAST_ERROR,
    WARNING,
    Rule(
        "communicator-aborted",
        ECHO,
        ("communicator was aborted",),
        "NCCL was aborted after a timeout or an error, usually another rank's",
        f"Read the other ranks' logs. {RUN}",
    ),
    Rule(
        "nccl-system-error",
        ECHO,
        ("unhandled system error", "ncclsystemerror"),
        "a system call failed inside NCCL",
        _MORE_DETAIL,
        is_vague=True,
    ),
    Rule(
        "nccl-error",
        ECHO,
        (
            *("unhandled cuda error", "ncclunhandledcudaerror"),
            *("internal error, nccl", "ncclinternalerror"),
            *("invalid usage, nccl", "ncclinvalidusage"),
        ),
        "a call of NCCL's failed",
        _MORE_DETAIL,
        is_vague=True,
    ),
    Rule(
        "bad-debug-level",
        HINT,
        ("nccl_debug=debug",),
        "NCCL_DEBUG=DEBUG is not a valid level, so NCCL logged nothing",
        "Use NCCL_DEBUG=WARN or INFO.",
    ),
)
