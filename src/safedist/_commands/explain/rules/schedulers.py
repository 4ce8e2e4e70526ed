"""What SLURM says when it ends a job."""

from ...._findings.causes import MACHINE, OUTSIDE
from ..rule import CAUSE, CERTAIN, RUN, Rule

RULES = (
    Rule(
        "scheduler",
        CAUSE,
        ("due to time limit", "due to preemption", "due to job requeue"),
        "the scheduler ended the job, due to {reason}",
        f"If the job was hanging until then, its log does not say where. {RUN}",
        r"DUE TO (?P<reason>TIME LIMIT|PREEMPTION|JOB REQUEUE)",
        CERTAIN,
        cause=OUTSIDE,
        is_launchers=True,
    ),
    Rule(
        "scheduler",
        CAUSE,
        ("due to node failure",),
        "the scheduler ended the job, due to NODE FAILURE",
        "The host on that line is only the job's first. slurmctld's log names the one that failed.",
        confidence=CERTAIN,
        cause=MACHINE,
    ),
)
