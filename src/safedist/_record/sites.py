"""What repeats from call to call at one line: worked out and encoded once."""

from __future__ import annotations

import math
import zlib
from types import FrameType
from typing import Any

from .._codec import to_json
from .._frames import Frame
from .._host.blackbox import LONGEST_DESCRIPTION, slot_writer
from .._state.signatures import signature_of
from .._text import shorten
from .._torch.methods import Method


class CallSite:
    """One kind of call from one stack. Made on the script's thread, and read on any."""

    __slots__ = (
        "checksum",
        "detail",
        "encoded",
        "frame",
        "is_on_device",
        "meeting",
        "op",
        "peer",
        "signature",
        "size",
        "stack",
        "tally",
        "write",
    )

    def __init__(
        self,
        op: str,
        group: str,
        frame: FrameType | Frame | None,
        detail: str = "",
        peer: int | None = None,
        meeting: str = "",
        signature: str = "",
        via: str = "",
        timeout: float | None = None,
        stack: int = 0,
        tally: list[int] | None = None,
    ) -> None:
        """`tally` holds the number of calls from that `stack`, for all of its sites together."""
        self.stack, self.tally = stack, tally or [0]
        self.op, self.detail, self.peer, self.meeting = op, detail, peer, meeting
        self.signature, self.checksum = signature, zlib.crc32(signature.encode()) >> 8
        #: Whether a device may carry it out, in a group that also has a backend for the CPU.
        self.is_on_device = False
        if isinstance(frame, FrameType):
            frame = Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        self.frame = frame
        fields: dict[str, object] = {"op": op, "group": group, "detail": detail, "peer": peer}
        fields.update(meeting=meeting, signature=signature, via=via, stack=stack)
        if timeout is not None:
            fields["timeout"] = timeout
        self.encoded = to_json({**fields, "site": self.frame}).encode()
        if len(self.encoded) > LONGEST_DESCRIPTION:
            self.encoded = to_json({**fields, "site": None}).encode()
        self.size = len(self.encoded)
        self.write = slot_writer(self.size)


def name_tensor(tensor: Any) -> str:
    shape = getattr(tensor, "shape", None)
    return "" if shape is None else shorten(f"{_dtype(tensor)}{list(shape)}", 100)


def is_on_device(tensor: Any) -> bool:
    return getattr(getattr(tensor, "device", None), "type", "cpu") != "cpu"


def signature_for(method: Method, tensor: Any, reduction: str, root: int | None) -> str:
    """What every rank must pass alike. The shape may differ as long as the size does not."""
    if not method.sized or not hasattr(tensor, "shape"):
        return signature_of(method.op, reduction=reduction, root=root)
    return signature_of(method.op, _dtype(tensor), math.prod(tensor.shape), reduction, root)


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).replace("torch.", "")
