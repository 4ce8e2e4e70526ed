"""From a seed to the plan of one job.

Plain torch must give a job the same outcome every time. So any two events whose order decides an
exit code or a file are seconds apart, and the choices that would bring them closer are ruled out.
"""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

#: Seconds. The timeout of every group but the probe's.
TIMEOUT = 18
PROBE_TIMEOUT = 3
#: A long save outlasts a verdict and an early ending, and is over well before the timeout.
LONG_SAVE = 11
SHORT_SAVE = 1
#: Long enough for a wrong proof to be acted on.
PAUSE = 6
#: Beyond safedist's margin too, so that the wait for a late rank fails in both runs.
LATENESS = TIMEOUT + 10
#: How long ranks take to exit where that must leave time for two short saves.
SLOW_EXIT = 5
#: On NCCL, a sleep that ends between the timeout and torch's abort.
PAST_TIMEOUT = TIMEOUT + 7

HANGS = ("extra barrier", "other group", "both receive", "fewer batches, then barrier")
DEPARTURES = ("raise", "kill", "fewer batches")
FAULTS = (*HANGS, *DEPARTURES, "stuck", "late", "preempted")
PARTS = ("async", "subgroups", "pipeline", "ring", "objects", "metrics thread", "side world")
PIPELINES = ("one tag", "step tags", "spare irecv")
SAVERS = ("foreground", "thread", "daemon thread", "executor", "subprocess", "multiprocessing")
SAVING_HANDLERS = ("save and raise", "save and swallow", "save in finally", "save in with")
HANDLERS = ("log and raise", "swallow", *SAVING_HANDLERS)


@dataclass
class Plan:
    on_nccl: bool
    ranks: int
    nodes: int
    #: "torchrun" ends the other ranks at the first failure, and "by hand" does not.
    launcher: str
    #: "init" changes two lines of the script, and "attach" adds one.
    protection: str
    steps: int
    #: The calls of one step, in their order.
    parts: list[str]
    pipeline: str
    micro_batches: int
    #: The seconds by which a micro-batch is late: about when safedist first looks at a wait.
    hiccup: float
    has_loader: bool
    has_heartbeat: bool
    #: What keeps the others waiting before the eventful step, and on which rank.
    pause: str | None
    slow_rank: int
    #: How one rank misses a probe, whose error the others catch.
    probe: str | None
    fault: str | None
    culprit: int
    #: The step of the long save, and of the fault or the signal.
    eventful_step: int
    #: What makes the long save, on the rank `saver`.
    long_save: str | None
    saver: int
    #: The long save writes nothing for most of its time, as an upload that backs off.
    save_stalls: bool
    handler: str | None
    rescue_overwrites: bool
    every_rank_rescues: bool
    saves_at_exit: bool
    #: The seconds that each rank takes to exit.
    slow_exit: int
    on_sigterm: str | None
    gets_sigusr1: bool
    ending: list[str]
    #: The stuck rank first saves, in the time that torch lets pass after NCCL's timeout.
    saves_past_timeout: bool = False

    @property
    def is_healthy(self):
        return not self.fault and not self.probe

    @property
    def signal(self):
        """What the scheduler sends in the eventful step."""
        return "SIGTERM" if self.fault == "preempted" else "SIGUSR1" if self.gets_sigusr1 else None

    def __str__(self):
        parts = [f"pipeline ({self.pipeline})" if p == "pipeline" else p for p in self.parts]
        stalls = " that stalls" * self.save_stalls
        traits = [
            f"{self.ranks} ranks, {self.launcher}, {self.protection}",
            f"fault: {self.fault} on rank {self.culprit}" if self.fault else "no fault",
            ", ".join(parts + ["loader"] * self.has_loader + ["heartbeat"] * self.has_heartbeat),
            self.pause and f"pause: {self.pause}",
            self.probe and f"probe: {self.probe}",
            self.long_save and f"long save{stalls}: {self.long_save} on rank {self.saver}",
            self.saves_past_timeout and "saves past the timeout",
            self.handler and f"handler: {self.handler}",
            self.saves_at_exit and "saves at exit",
            self.on_sigterm and f"on SIGTERM: {self.on_sigterm}",
            self.gets_sigusr1 and "SIGUSR1",
        ]
        return "; ".join(filter(None, traits))


def make_plan(seed, on_nccl):
    random = Random(seed)

    def chance(probability):
        return random.random() < probability

    def maybe(probability, choices):
        return random.choice(choices) if chance(probability) else None

    ranks, steps = random.choice([2, 2, 3, 3, 3, 4]), random.randint(4, 6)
    parts = [part for part in PARTS if chance(0.3)]
    parts += ["DDP"] * chance(0.6) + ["recv from anyone"] * chance(0.25)
    random.shuffle(parts)
    fault = maybe(0.7, (*FAULTS, *HANGS, "both receive", "preempted", "preempted"))
    plan = Plan(
        on_nccl=on_nccl,
        ranks=ranks,
        nodes=random.randint(1, 2),
        launcher="torchrun" if chance(0.6) else "by hand",
        protection=random.choice(["init", "attach"]),
        steps=steps,
        parts=parts,
        pipeline=random.choice(PIPELINES),
        micro_batches=random.choice([4, 70]),
        hiccup=round(random.uniform(0.9, 1.8), 1),
        has_loader=chance(0.7 if fault == "preempted" else 0.1),
        has_heartbeat=chance(0.2),
        pause=maybe(0.25 if fault else 0.9, ["sleep", "sleep", "GIL", *["GPU"] * on_nccl]),
        slow_rank=random.randrange(ranks),
        probe=maybe(0.12, ["absent", "late"]),
        fault=fault,
        culprit=random.randrange(ranks),
        eventful_step=random.randrange(2, steps),
        long_save=maybe(0.8, (*SAVERS, "foreground", "subprocess")),
        saver=random.choice([0, random.randrange(ranks)]),
        save_stalls=chance(0.15),
        handler=maybe(0.85 if fault == "preempted" else 0.5, HANDLERS),
        rescue_overwrites=chance(0.5),
        every_rank_rescues=chance(0.3),
        saves_at_exit=chance(0.3),
        slow_exit=0,
        on_sigterm=maybe(0.5 if fault == "preempted" else 0.2, ["stop", "save and exit"]),
        gets_sigusr1=not fault and chance(0.2),
        ending=[call for call in ("barrier", "destroy") if chance(0.5)],
    )
    if "side world" in parts and plan.pause and chance(0.6):
        plan.pause = random.choice(["server", "server's start"])
    _fit_backend(plan)
    _fit_fault(plan)
    _rule_out_races(plan)
    return plan


def _fit_backend(plan):
    if not plan.on_nccl:
        return
    # NCCL has no tags and no recv from anyone, and a spare irecv blocks it.
    plan.pipeline, plan.micro_batches = "one tag", 4
    plan.parts = [part for part in plan.parts if part != "recv from anyone"]
    # The others have timed out when a late rank returns, so it would only hang once more.
    if plan.fault == "late":
        plan.fault = "stuck"
        plan.saves_past_timeout = plan.long_save != "foreground"


def _fit_fault(plan):
    if plan.fault == "both receive":
        plan.parts.insert(0, "exchange")
        # Where there is a third rank, it saves while the pair hangs.
        plan.saver = (plan.culprit + 2) % plan.ranks
    if plan.fault == "fewer batches":
        plan.ending = []
    if plan.fault == "fewer batches, then barrier":
        plan.ending = ["barrier", "destroy"]


def _rule_out_races(plan):
    # Forked children inherit a handler of SIGTERM, and a loader raises when its worker is killed.
    if plan.on_sigterm:
        plan.has_loader = False
    if plan.on_sigterm == "save and exit":
        if plan.long_save == "multiprocessing":
            plan.long_save = "subprocess"
        # A signal that waits for a failing call is handled a few bytecodes later: before a
        # `finally` or inside it, as the frames between them have it.
        if plan.fault == "preempted" and plan.handler in ("save in finally", "save in with"):
            plan.handler = "save and raise"
        # After any other fault, the launcher's signal races with the error of the lost peer.
        if plan.fault == "stuck":
            plan.saver, plan.every_rank_rescues = plan.culprit, False
        elif plan.fault not in (None, "preempted"):
            plan.on_sigterm = "stop"
    # A killed rank's workers hold its sockets open for 5 s, so its peers exit near a save's end.
    if plan.fault == "kill":
        plan.has_loader = False
    # A late rank that also saves first would come back close to the launcher's SIGKILL.
    if plan.fault == "late" and plan.long_save == "foreground":
        plan.long_save = "thread"
    if plan.launcher == "torchrun":
        _keep_saves_clear_of_the_launcher(plan)


def _keep_saves_clear_of_the_launcher(plan):
    """A save on the way out must surely finish before the first rank exits, or surely not."""
    if plan.fault == "kill":
        plan.rescue_overwrites = False
    elif plan.fault in DEPARTURES:
        plan.saver, plan.every_rank_rescues = plan.culprit, False
    elif plan.fault not in (None, "preempted") and (
        plan.saves_at_exit or plan.handler in SAVING_HANDLERS
    ):
        # A rank that comes to its wait after a long save may time out that much later.
        plan.slow_exit = SLOW_EXIT + LONG_SAVE * (plan.long_save == "foreground")
