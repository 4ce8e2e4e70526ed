"""The report of a failed job: as an object, as JSON, on the console and in report.txt."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import Any, Dict, Iterator, List

from .._base.codec import decode
from .._base.durations import format_duration
from .._base.text import printable
from . import causes

_WIDTH = 100

SCHEMA = 1
WARNINGS_ON_CONSOLE = 3


def paragraph(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=f"  {label}: ",
        subsequent_indent=" " * (len(label) + 4),
        break_long_words=False,
        break_on_hyphens=False,
    )


@dataclass
class Report:
    """What went wrong. `str(report)` is the block that the console shows."""

    kind: str
    culprits: List[int]
    summary: str
    advice: str
    #: Who was where, or how the models differ: the lines between the summary and the advice.
    evidence: List[str] = field(default_factory=list)
    #: Lines that are too many for the console.
    details: List[str] = field(default_factory=list)
    #: The ranks' states, as in report.json.
    ranks: List[Dict[str, Any]] = field(default_factory=list)
    #: Where report.txt is on this node.
    path: str = ""
    #: What the checks at start-up found suspect, and what NCCL has warned of.
    warnings: List[str] = field(default_factory=list)
    #: Every rank's host and situation, in brief.
    overview: Dict[str, Any] = field(default_factory=dict)
    #: Where ranks took different paths: the branch, and each side's first call after it.
    parting: Dict[str, Any] = field(default_factory=dict)
    #: Whose fault it is: "code", "machine", "outside" or "unknown". Then the same in words.
    cause: str = causes.UNKNOWN
    cause_summary: str = ""
    #: The sorted hosts of the culprits. Where the cause is "machine", the faulty hosts.
    culprit_hosts: List[str] = field(default_factory=list)
    #: Whether a node's agent has vanished. That does not show whose fault it is.
    node_was_lost: bool = False
    #: The latest file that any rank has saved: `path`, `step`, `time`, `is_finished` and `rank`.
    #: The node that publishes the report adds its age as `seconds_ago`.
    last_save: Dict[str, Any] = field(default_factory=dict)

    @property
    def is_worth_a_retry(self) -> bool:
        """Whether the same job may well succeed the next time."""
        return self.cause in (causes.MACHINE, causes.OUTSIDE) or self.node_was_lost

    def __str__(self) -> str:
        cause = "" if self.cause_summary == causes.NOTHING_KNOWN else self.cause_summary
        lines = [self.summary, *paragraph("Cause", cause), ""]
        lines += [f"  {line}".rstrip() for line in self.evidence]
        if self.evidence and self.advice:
            lines.append("")
        lines += paragraph("Next", self.advice)
        lines += paragraph("Saved", _describe_save(self.last_save))
        for warning in self.warnings[:WARNINGS_ON_CONSOLE]:
            lines += paragraph("Also", warning)
        if self.path:
            lines.append(f"  Full report: {self.path}")
        return printable("\n".join(lines))

    def to_dict(self) -> dict[str, Any]:
        """Return what report.json holds."""
        return {"schema": SCHEMA, **vars(self)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Report:
        return decode(cls, data)


def _describe_save(save: dict[str, Any]) -> str:
    if not save:
        return ""
    age = f", {format_duration(save['seconds_ago'])} ago" if "seconds_ago" in save else ""
    doubt = "" if save["is_finished"] else ". That write had not finished, so check the file"
    since = " of this run" if save.get("is_after_load") else ""
    return f"{save['path']} at step {save['step']}{since}{age}{doubt}."


def render_full(report: Report) -> str:
    lines = [f"safedist: {report}"]
    details = [*report.details, *report.warnings[WARNINGS_ON_CONSOLE:]]
    if details:
        lines += ["", "==== Details ====", *details]
    for state in report.ranks:
        lines += ["", *rank_section(state)]
    return printable("\n".join(lines)) + "\n"


def rank_section(state: dict[str, Any]) -> Iterator[str]:
    yield f"==== Rank {state['rank']} ({state['host']}, pid {state['pid']}) ===="
    yield f"state: {state['phase']}, {state['presence']}; step {state['step']}"
    for name, value in state["facts"].items():
        if isinstance(value, dict):
            value = " ".join(f"{key}={item}" for key, item in value.items())
        yield f"{name}: {value}"
    if state["error"]:
        yield from ("", state["error"]["traceback"].rstrip())
    elif state.get("handling"):
        yield from ("", "It is handling this exception:", state["handling"]["traceback"].rstrip())
    if state["calls"]:
        yield from ("", "Recent collectives, oldest first:")
    for call in state["calls"]:
        site = f"  {call['site']['file']}:{call['site']['line']}" if call["site"] else ""
        what = f"{call['op']} #{call['number']} {call['detail']}".rstrip()
        ago = format_duration(call["seconds_ago"])
        yield f"  {ago:>8} ago  {call['state']:<8}  {what} on {call['group']}{site}"
    for thread, frames in state["threads"].items():
        yield from ("", f"Thread {thread}, innermost call last:")
        for frame in frames:
            yield f'  File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}'
            if frame["code"]:
                yield f"    {frame['code']}"
