"""Reading the arguments of ProcessGroup's methods, under every name that they have had."""

from __future__ import annotations

import sys
import traceback
from itertools import islice
from types import FrameType
from typing import Any, Callable, Mapping, NamedTuple

import torch
import torch.distributed as dist

from ..._core.snapshot import DDP_FORWARD, JOIN, LOGGING, SYNC_BATCH_NORM


class Method(NamedTuple):
    """How to read the arguments of one of ProcessGroup's methods."""

    op: str
    #: The argument whose first tensor is described.
    tensor_at: int = 0
    #: Whether that tensor's size and dtype must be the same on every rank.
    sized: bool = True
    reduces: bool = False
    rooted: bool = False


# Pieces of a list may be uneven, but the first piece of the same list is the same everywhere.
_NAMES = {
    Method("all_reduce", reduces=True): ("allreduce",),
    Method("all_reduce", sized=False, reduces=True): ("allreduce_coalesced",),
    Method("all_gather"): ("allgather",),
    Method("all_gather", 1): ("_allgather_base", "all_gather_single"),
    Method("all_gather", 1, sized=False): (
        "allgather_coalesced",
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced",
    ),
    Method("reduce_scatter", 1, reduces=True): ("reduce_scatter",),
    Method("reduce_scatter", reduces=True): ("_reduce_scatter_base", "reduce_scatter_single"),
    Method("reduce_scatter", sized=False, reduces=True): (
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced",
    ),
    Method("all_to_all", 1, sized=False): ("alltoall", "alltoall_base", "all_to_all_single"),
    Method("broadcast", rooted=True): ("broadcast",),
    Method("reduce", reduces=True, rooted=True): ("reduce",),
    Method("gather", 1, rooted=True): ("gather", "gather_single", "gather_into_tensor"),
    Method("scatter", rooted=True): ("scatter",),
    Method("barrier", sized=False): ("barrier",),
}
COLLECTIVES = {name: method for method, names in _NAMES.items() for name in names}
#: Methods that only some members call, or that torch counts differently on each.
UNCOUNTED = {
    "send": Method("send"),
    "recv": Method("recv"),
    "recv_anysource": Method("recv"),
    "monitored_barrier": Method("monitored_barrier"),
}
BUFFERS = Method(DDP_FORWARD, sized=False)
#: Where every backward pass goes through. torch.compile knows the public function by its identity,
#: so that is wrapped only before torch 2.3, which has no other.
BACKWARD = (
    torch.autograd,
    "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward",
)
#: The methods of Store that wait for another rank to write.
BLOCKING_ON_STORE = ("get", "wait", "multi_get", "queue_pop")

_bindings = vars(torch._C._distributed_c10d)
OPTIONS = frozenset(kind for name, kind in _bindings.items() if name.endswith("Options"))
#: What torch answers with where no backend is called. None in releases that refuse such a call.
FAKE_WORK = _bindings.get("FakeWork")
_FAKE_MODE = getattr(getattr(torch._C, "_TorchDispatchModeKey", None), "FAKE", None)
# ReduceOp became a class in 1.13, which at first could not be hashed.
code_of_reduction: Callable[[Any], int] = dist.ReduceOp.__hash__ or (lambda op: hash(op.op))  # type: ignore[truthy-function]
_WRAPPERS = ("/distributed_c10d.py", "/c10d_logger.py")
#: The frames between a script's dist.all_reduce and the method: the function, and later its logger.
WRAPPER_FRAMES = 2 if hasattr(dist.all_reduce, "__wrapped__") else 1
#: The file that averages a value for `self.log`, and how far from the collective it is at most.
_LIGHTNINGS_LOGGING, _FRAMES_OF_LOGGING = "/logger_connector/result.py", 5
_ISSUERS = {
    "/nn/modules/_functions.py": SYNC_BATCH_NORM,
    "/nn/parallel/distributed.py": JOIN,
    "/distributed/algorithms/join.py": JOIN,
}


def outside_groups() -> list[tuple[Any, str]]:
    """The methods that wait for other processes, with no ProcessGroup to say for which."""
    connecting = [(_bindings.get(name), "__init__") for name in ("ProcessGroupGloo", "TCPStore")]
    return [*connecting, *((_bindings.get("Backend"), name) for name in (*COLLECTIVES, *UNCOUNTED))]


def in_rpc() -> list[tuple[Any, str]]:
    """Where RPC waits for other workers. Its calls, rpc_sync too, wait on a Future."""
    rpc = sys.modules.get("torch.distributed.rpc")
    names = {
        "api": ("_all_gather",),  # under shutdown and RPC's barrier
        "PyRRef": ("to_here", "local_value", "backward", "_get_type"),
        "RpcAgent": ("join", "sync", "shutdown"),
        "ProcessGroupAgent": ("join", "sync", "shutdown"),
        "TensorPipeAgent": ("join", "shutdown"),
    }
    members = [(getattr(rpc, owner, None), name) for owner in names for name in names[owner]]
    return [(rpc, "_init_rpc_backend"), *members]


def first_tensor(args: Any, at: int) -> tuple[Any, Any, Any]:
    """The first tensor of the argument at that place, its dtype and its shape; or three Nones."""
    tensor = args[at] if len(args) > at else None
    while type(tensor) is list:
        tensor = tensor[0] if tensor else None
    return (tensor, tensor.dtype, tensor.shape) if isinstance(tensor, torch.Tensor) else (None,) * 3


def is_fake(tensor: Any) -> bool:
    """Whether a call with this tensor, or with None, only works out shapes and sends nothing."""
    if _FAKE_MODE is not None and torch._C._get_dispatch_mode(_FAKE_MODE) is not None:
        return True
    return bool(getattr(tensor, "is_meta", False)) or hasattr(tensor, "fake_mode")


def options_in(args: Any, kwargs: Mapping[str, Any]) -> Any:
    options = kwargs.get("opts") if kwargs else args[-1]
    return options if type(options) in OPTIONS else None


def read_transfer(args: Any) -> tuple[Any, int | None, object]:
    """The tensor, the other end's rank in the group, and the tag; None where absent."""
    tensor = args[0][0] if args and isinstance(args[0], list) and args[0] else None
    if len(args) == 3:
        return tensor, args[1], args[2]
    return tensor, None, args[1] if len(args) == 2 else None  # a recv from any rank


def runs_on_cpu(tensor: Any, options: Any = None) -> bool:
    """Whether a call runs on the CPU. A barrier has no tensor, so its options tell."""
    device = getattr(options if tensor is None else tensor, "device", None)
    return getattr(device, "type", "") == "cpu"


def accumulates(backward_arguments: Mapping[str, Any]) -> bool:
    """Whether a backward pass fills `.grad`. torch.autograd.grad takes the same way without."""
    return bool(backward_arguments.get("accumulate_grad", True))


def root_of_buffers(args: Any) -> int:
    return int(args[2]) if len(args) > 2 else 0


def bytes_in_buffers(args: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in args[0]) if args else 0


def reduction_name(options: Any) -> str:
    op = getattr(options, "reduceOp", None)
    return "" if op is None else str(getattr(op, "op", op)).rpartition(".")[2]


def issuer(frame: FrameType | None) -> str:
    """What has issued a collective on the script's behalf, if that is notable."""
    while frame is not None and frame.f_code.co_filename.endswith(_WRAPPERS):
        frame = frame.f_back
    callers = islice(traceback.walk_stack(frame), _FRAMES_OF_LOGGING) if frame else ()
    files = [caller.f_code.co_filename for caller, _ in callers] or [""]
    if any(file.endswith(_LIGHTNINGS_LOGGING) for file in files):
        return LOGGING
    return next((name for end, name in _ISSUERS.items() if files[0].endswith("/torch" + end)), "")


def came_through_wrappers(frame: FrameType | None) -> bool:
    """Whether the `WRAPPER_FRAMES` frames from a method's caller outwards are torch's."""
    for _ in range(WRAPPER_FRAMES):
        if frame is None or not frame.f_code.co_filename.endswith(_WRAPPERS):
            return False
        frame = frame.f_back
    return frame is not None


def source_of(work: Any) -> int:
    """The member, by its place in the group, that has answered a completed recv."""
    return int(work._source_rank())
