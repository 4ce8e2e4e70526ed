"""How a group's backend behaves in this release of torch, with the user's settings."""

from __future__ import annotations

from typing import Any, Collection, NamedTuple

from . import flight_recorder, nccl_backend


class Traits(NamedTuple):
    """The defaults assume nothing, and are for the backends that safedist does not know."""

    #: The flight recorder that has the group's calls, and whether it notes their completion.
    recorder: str = ""
    records_completions: bool = False
    #: Whether the backend's count of collectives leaves out sends and receives.
    counts_transfers_apart: bool = False
    #: Whether a send or recv holds up the group's later calls even if nobody waits on it.
    runs_transfers_in_line: bool = False
    #: Whether a call that has raised stays in the record as unfinished.
    lists_failed_calls: bool = False
    #: Whether a thread of torch's notes errors, and whether it then ends the process.
    notes_errors: bool = False
    aborts_after_error: bool = False
    #: Whether a call that cannot complete ends in time, so that the script can react.
    raises_errors: bool = False

    @property
    def cancels_before_abort(self) -> bool:
        """Whether a failed call looks done to the script, which may end before torch aborts it."""
        return self.raises_errors and self.aborts_after_error


def traits_of(process_group: Any, backends: Collection[str]) -> Traits:
    if set(backends) == {"gloo"}:
        exists = flight_recorder.exists(flight_recorder.GLOO)
        return Traits(flight_recorder.GLOO, records_completions=exists, raises_errors=True)
    if "nccl" not in backends:
        return Traits()
    recorder, has_watchdog = nccl_backend.recorder_of(process_group), nccl_backend.has_watchdog()
    records_completions = has_watchdog and flight_recorder.exists(recorder)
    is_nccl2 = records_completions and recorder != flight_recorder.CLASSIC
    return Traits(
        recorder,
        records_completions,
        counts_transfers_apart=flight_recorder.exists(recorder),
        runs_transfers_in_line=is_nccl2,
        lists_failed_calls=is_nccl2,
        notes_errors=has_watchdog,
        aborts_after_error=has_watchdog and nccl_backend.aborts_after_error(process_group),
        raises_errors=nccl_backend.raises_errors(is_nccl2),
    )
