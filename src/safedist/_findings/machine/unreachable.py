"""Naming ranks that the store cannot reach, and that NCCL has given up for dead."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..._base.ranks import name_ranks
from ..._core.evidence import signs
from ..._core.snapshot import Presence
from .. import kinds
from ..case import Case
from ..finding import Fault, Finding, Words
from ..hangs.undecided import Unexplained


@dataclass(frozen=True)
class Unreachable(Fault):
    """NCCL has heard nothing from `ranks` for a minute. A rank that only waits still answers."""

    kind = kinds.RANK_DIED

    def words(self) -> Words:
        return Words(
            f"{name_ranks(self.culprits)} died or went off the network",
            f"Neither the store nor NCCL reaches {self.ranks[0].host}. Look at the scheduler's "
            "log, and at `dmesg` there.",
        )


def name_unreachable(finding: Finding | None, case: Case) -> Finding | None:
    """Replace a finding that names nobody, if NCCL has given up some ranks for dead."""
    if not isinstance(finding, Unexplained):
        return finding
    seen = (sign for snapshot in case.ranks.values() for sign in snapshot.signs)
    addresses = {sign.subject: sign.detail for sign in seen if sign.kind == signs.NCCL_DEAD}
    ranks = [
        replace(s, host=addresses[str(rank)]) if s.presence == Presence.UNSEEN else s
        for rank, s in case.ranks.items()
        if str(rank) in addresses
        and s.presence in (Presence.SILENT, Presence.UNSEEN)
        and not s.gone
    ]
    return Unreachable(ranks) if ranks else finding
