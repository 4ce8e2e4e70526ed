"""Whether a finding is the fault of the code, of a machine, or of something outside the job."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from .._state import causes, kinds, known_errors, obstacle, signs
from .._state.known_errors import KnownError, find_known_error
from .._state.signs import Sign
from .._state.snapshot import Error, Snapshot
from .findings import BlockedInHandler, Exited, Finding, Killed, Stuck

#: A link that went down this long before the waits began still counts.
_LINK_SLACK = 120.0
#: No machine can make a rank wait for one of these.
_OWN_OBSTACLES = (obstacle.PROMPT, obstacle.DEBUGGER, obstacle.FORKED_LOCK)


class HostSign(NamedTuple):
    """A sign, and where it was seen."""

    host: str
    sign: Sign


@dataclass(frozen=True)
class Cause:
    """Whose fault it is, and the evidence for that."""

    name: str
    #: The error that says most, and the ranks that have raised it.
    error: KnownError | None = None
    raised_by: Sequence[Snapshot] = ()
    #: The signs that have decided it, and the others.
    deciding: Sequence[HostSign] = ()
    others: Sequence[HostSign] = ()
    #: Whether the culprits are still handling the error.
    is_in_handler: bool = False

    @property
    def faulty_hosts(self) -> list[str]:
        if self.name != causes.MACHINE:
            return []
        return sorted({seen.host for seen in self.deciding} or {s.host for s in self.raised_by})


def find_cause(finding: Finding, ranks: Mapping[int, Snapshot]) -> Cause:
    culprits = [ranks[rank] for rank in finding.culprits if rank in ranks]
    cause, seen = _from_errors(finding, culprits, ranks), _signs_of_job(ranks)
    # A failed kernel looks like the script's fault on several hosts, unless a GPU says otherwise.
    is_kernel = cause.error is not None and cause.error.name == "kernel-failed"
    if (cause.name in (causes.UNKNOWN, causes.MACHINE) or is_kernel) and not _is_held_up_on_host(
        finding
    ):
        hosts = {snapshot.host for snapshot in cause.raised_by or culprits}
        near = [entry for entry in seen if entry.host in hosts or not hosts]
        if faults := list(_faults(finding, cause.error, near, ranks)):
            cause = replace(cause, name=causes.MACHINE, deciding=faults)
        elif cause.name == causes.UNKNOWN and _was_killed_for_memory(cause.error, culprits):
            leaks = [entry for entry in near if entry.sign.grower]
            cause = replace(cause, name=causes.CODE, deciding=leaks) if leaks else cause
    others = [entry for entry in seen if entry not in cause.deciding]
    return replace(cause, others=others, is_in_handler=isinstance(finding, BlockedInHandler))


def slowing_signs(slow: Collection[int], ranks: Mapping[int, Snapshot]) -> list[HostSign]:
    """Those of the hosts and the GPUs of the `slow` ranks. Any rank of a host may have seen one."""
    places = {(ranks[rank].host, ranks[rank].gpu) for rank in slow if rank in ranks}
    return [
        seen
        for seen in _signs_of_job(ranks)
        if seen.sign.kind in signs.SLOWING
        if any(
            host == seen.host and (not seen.sign.is_about_gpu or seen.sign.is_about(gpu))
            for host, gpu in places
        )
    ]


def _from_errors(
    finding: Finding, culprits: Sequence[Snapshot], ranks: Mapping[int, Snapshot]
) -> Cause:
    usual = _usual_cause(finding)
    if usual != causes.UNKNOWN and finding.kind != kinds.RANK_CRASHED:
        return Cause(usual)
    raised: dict[KnownError | None, list[Snapshot]] = defaultdict(list)
    for snapshot in culprits or ranks.values():
        if own := snapshot.handling if isinstance(finding, BlockedInHandler) else snapshot.error:
            raised[_known_error_of(own)].append(snapshot)
    for error, raised_by in raised.items():
        if error and error.cause == causes.MACHINE:
            return Cause(causes.MACHINE, error, raised_by)
    if finding.kind != kinds.RANK_CRASHED or not raised:
        return Cause(usual)
    error, raised_by = next(iter(raised.items()))
    if error is None:
        return Cause(usual)
    # GPUs of several hosts do not break at the same moment.
    is_widespread = error.name == "kernel-failed" and len({s.host for s in raised_by}) > 1
    return Cause(causes.CODE if is_widespread else error.cause, error, raised_by)


def _usual_cause(finding: Finding) -> str:
    # The script may have given up because of an error that it caught.
    gave_up = isinstance(finding, Exited) and any(s.exit_code for s in finding.ranks)
    # The out-of-memory killer can end a whole job, too.
    if gave_up or isinstance(finding, Killed):
        return causes.UNKNOWN
    if isinstance(finding, Stuck) and (holdup := finding.holdup):
        locks_itself = any(h.is_rank_itself and h.rank == holdup.rank for h in holdup.holders)
        if holdup.obstacle.kind in _OWN_OBSTACLES or locks_itself:
            return causes.CODE
    return causes.of_kind(finding.kind)


def _is_held_up_on_host(finding: Finding) -> bool:
    """By a file, a socket, a lock or a child, for which a faulty GPU is no reason."""
    if not isinstance(finding, Stuck):
        return False
    return bool(finding.loader or (finding.holdup and finding.holdup.is_lasting))


def _known_error_of(error: Error) -> KnownError | None:
    """The exceptions that led to it count too. Lines of source, which are indented, do not."""
    messages = [line for line in error.traceback.splitlines() if not line.startswith(" ")]
    own, chained = map(find_known_error, (error.headline, "\n".join(messages)))
    return own if own and own.cause == causes.CODE else chained or own


def _signs_of_job(ranks: Mapping[int, Snapshot]) -> list[HostSign]:
    """Each once, and none of a GPU that another job on the same host has."""
    gpus: dict[str, set[str]] = defaultdict(set)
    found: dict[tuple[object, ...], HostSign] = {}
    for snapshot in ranks.values():
        gpus[snapshot.host].add(snapshot.gpu)
        for sign in snapshot.signs:
            xid = sign.value if sign.kind == signs.XID else 0
            key = snapshot.host, sign.kind, sign.subject, sign.detail, xid
            if key not in found or sign.grower or sign.is_full:
                found[key] = HostSign(snapshot.host, sign)
    return [
        entry
        for entry in found.values()
        if not entry.sign.is_about_gpu or any(map(entry.sign.is_about, gpus[entry.host]))
    ]


def _faults(
    finding: Finding,
    error: KnownError | None,
    seen: Sequence[HostSign],
    ranks: Mapping[int, Snapshot],
) -> Iterator[HostSign]:
    """The signs that explain this failure. A link that is down explains no failed write."""
    part = error.part if error else ""
    is_of_transport = part == known_errors.NETWORK or not finding.culprits
    waited = max((wait.seconds for s in ranks.values() for wait in s.waits), default=0.0)
    for entry in seen:
        sign = entry.sign
        has_flapped = sign.kind == signs.LINK_FLAPPED and sign.seconds_ago <= waited + _LINK_SLACK
        if sign.kind == signs.REMAP_FAILED:
            explains = part == known_errors.GPU
        elif sign.is_gpu_fault:
            explains = part not in (known_errors.DISK, known_errors.HOST)
        elif sign.kind == signs.LINK_DOWN or has_flapped:
            explains = is_of_transport and not isinstance(finding, Killed)
        else:
            explains = sign.is_full and part == known_errors.DISK
        if explains:
            yield entry


def _was_killed_for_memory(error: KnownError | None, culprits: Sequence[Snapshot]) -> bool:
    is_loader = error is not None and error.name == "loader-killed"
    return is_loader or any(snapshot.clues.get("oom_kills") for snapshot in culprits)
