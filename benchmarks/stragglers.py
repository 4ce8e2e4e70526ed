"""Who finds a planted straggler, and at what cost: python benchmarks/stragglers.py --traceml DIR

Runs 100 random jobs, half of them healthy, under safedist and under TraceML, and then measures the
overhead of both. It needs Linux, `unshare` and `ip`, and runs in a network namespace of its own.
TraceML is no dependency of safedist. Put it in a folder outside the repository:

    python -m pip install --target /tmp/traceml traceml-ai==0.5.0

That release has no telemetry or update check, and its aggregator is told to bind to loopback.

The scored jobs' ranks are forked from a process that has imported torch, so TraceML runs as its
documentation says for other launchers: `traceml serve`, with `init` and `trace_step` in the script.
Any straggler among the findings of its final summary counts, not only the verdict. It names one
rank, no host and no line, and of the phases only input and forward. Its "unattributed" is taken
as right for the phase "other". The overhead is measured with each tool's real launcher.
"""

import argparse
import contextlib
import ctypes
import itertools
import json
import os
import re
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from importlib.metadata import distributions, version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from straggler_jobs import HEALTHY, ONE_RANK, PHASES, SECONDS, TWO_OF_THREE, WHOLE_HOST, make_job

from harness.processes import Zygote, base_environment, end_all_in, running_in, wait_until
from safedist._job.attach import protect_children

PLAIN, SAFEDIST, TRACEML = "torch", "safedist", "traceml"
SAFEDIST_VARIABLES = {"SAFEDIST_TIMEOUT": "22", "SAFEDIST_LOG": "json"}
TRACEML_PHASES = {"input": "data", "forward": "forward", "sync": "other"}
PR_SET_CHILD_SUBREAPER = 36
IN_NAMESPACE = "STRAGGLERS_IN_NAMESPACE"

# Nothing else listens in the namespace, and outgoing connections use higher ports.
ports = itertools.count(20000)
starting = threading.Lock()

SERVE = """\
import sys

from traceml_ai.launcher.cli import main

sys.argv[1:] = {arguments!r}
main()
"""

BUSY_SCRIPT = """\
import contextlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
{setup}


def cpu_seconds_of_job():
    ticks = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{{pid}}/cwd") == os.getcwd():
                with open(f"/proc/{{pid}}/stat") as file:
                    ticks += sum(map(int, file.read().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def train(steps):
    batches = TensorDataset(torch.randn(1, 256, 256).expand(steps, -1, -1))
    for (batch,) in DataLoader(batches, batch_size=None):
        {step}
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()


dist.init_process_group("gloo")
layers = [layer for _ in range(5) for layer in (nn.Linear(256, 256), nn.ReLU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
train(50)
cpu_before = cpu_seconds_of_job()
dist.barrier()
began = time.perf_counter()
train({steps})
step_seconds = (time.perf_counter() - began) / {steps}
cpu_seconds = cpu_seconds_of_job() - cpu_before
dist.barrier()
if dist.get_rank() == 0:
    with open("figures", "w") as file:
        print(step_seconds, cpu_seconds, file=file)
dist.destroy_process_group()
"""


@dataclass
class Accusation:
    ranks: list
    phase: str
    time: float
    hosts: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    cost: float = None


@dataclass
class Outcome:
    job: object
    accusations: list = field(default_factory=list)
    has_slowdown: bool = False
    began: float = 0
    ended: float = 0
    failure: str = ""

    @property
    def accuses_healthy_rank(self):
        return any(set(said.ranks) - set(self.job.slow_ranks) for said in self.accusations)

    @property
    def found(self):
        """The first accusation, unless some accusation is of a healthy rank."""
        return None if self.accuses_healthy_rank else next(iter(self.accusations), None)

    @property
    def has_ranks(self):
        return bool(self.found) and sorted(self.found.ranks) == self.job.slow_ranks

    @property
    def has_phase(self):
        return bool(self.found) and self.found.phase == self.job.phase

    @property
    def has_line(self):
        """The line that is given first, so that a long list earns nothing."""
        first = self.found.lines[:1] if self.found else []
        return any(os.path.basename(line) in self.job.planted_lines for line in first)

    @property
    def has_host(self):
        return self.has_ranks and sorted(self.found.hosts) == self.job.slow_hosts

    def __str__(self):
        said = "; ".join(
            f"{said.ranks} {said.phase} {' '.join(map(os.path.basename, said.lines))}".rstrip()
            + (f" cost {said.cost:.0%}" if said.cost else "")
            + f" at {said.time - self.began:.0f} s"
            for said in self.accusations
        )
        checks = {"ranks": self.has_ranks, "phase": self.has_phase, "line": self.has_line}
        lacking = [name for name, is_right in checks.items() if self.job.phase and not is_right]
        notes = [
            said or "nobody",
            self.has_slowdown and "slowdown",
            self.accuses_healthy_rank and "FALSE ACCUSATION",
            lacking and f"MISSED {', '.join(lacking)}",
            f"FAILED: {self.failure}" if self.failure else f"ran {self.ended - self.began:.0f} s",
        ]
        return f"{self.job}: {' | '.join(filter(None, notes))}"


def enter_network_namespace():
    if IN_NAMESPACE not in os.environ:
        os.environ[IN_NAMESPACE] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    ip = shutil.which("ip") or "/usr/sbin/ip"
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)


def environment(tool, options):
    variables = base_environment()
    if tool == SAFEDIST:
        variables.update(SAFEDIST_VARIABLES)
    elif tool == TRACEML:
        variables["PYTHONPATH"] += os.pathsep + str(options.traceml)
        variables["TRACEML_ON_MISSING_AGGREGATOR"] = "raise"
    return variables


def fork(zygote, folder, script, name, variables):
    files = {kind: folder / f"{name}.{kind}" for kind in ("stdout", "stderr", "status")}
    return zygote.fork(script=folder / script, cwd=folder, env=variables, hold="", **files)


def start_aggregator(job, zygote, folder, variables):
    port = str(next(ports))
    variables.update(TRACEML_AGGREGATOR_PORT=port, TRACEML_SESSION_ID="job")
    nodes = len(set(job.hosts))
    arguments = (
        f"serve --mode summary --run-name job --aggregator-bind-host 127.0.0.1 --nnodes {nodes} "
        f"--aggregator-port {port} --nproc-per-node {len(job.hosts) // nodes}"
    )
    (folder / "serve.py").write_text(SERVE.format(arguments=arguments.split()))
    return fork(zygote, folder, "serve.py", "aggregator", variables)


def start_ranks(job, zygote, folder, variables):
    port, ranks = next(ports), []
    for rank, host in enumerate(job.hosts):
        (folder / host).mkdir(exist_ok=True)
        place = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "RANK": rank,
            "WORLD_SIZE": len(job.hosts),
            "LOCAL_RANK": job.hosts[:rank].count(host),
            "LOCAL_WORLD_SIZE": job.hosts.count(host),
            "GROUP_RANK": sorted(set(job.hosts)).index(host),
            "SAFEDIST_HOST": host,
            "SAFEDIST_DIR": folder / host / "reports",
            "TMPDIR": folder / host,
        }
        place = {name: str(value) for name, value in place.items()}
        ranks.append(fork(zygote, folder, "train.py", f"rank-{rank}", {**variables, **place}))
    return ranks


def read_safedist(folder, outcome):
    for path in folder.glob("rank-*.stderr"):
        for event in map(json.loads, re.findall(r'^\{.*"safedist".*\}$', path.read_text(), re.M)):
            outcome.has_slowdown |= event["event"] == "slowdown"
            if event["event"] == "straggler":
                when = datetime.fromisoformat(event["timestamp"].replace("Z", "+00:00"))
                fields = {
                    name: event[name] for name in ("ranks", "phase", "hosts", "lines", "cost")
                }
                outcome.accusations.append(Accusation(time=when.timestamp(), **fields))
    # Every node says it.
    distinct = {}
    for said in sorted(outcome.accusations, key=lambda said: said.time):
        distinct.setdefault((*said.ranks, said.phase), said)
    outcome.accusations = list(distinct.values())


def read_traceml(folder, outcome):
    path = folder / "logs" / "job" / "final_summary.json"
    summary = json.loads(path.read_text())["step_time"]
    # Or a fault of this benchmark's would pass for a miss of TraceML's.
    assert summary["metadata"]["global_ranks_used"] == len(outcome.job.hosts), "it lacks a rank"
    for issue in summary["issues"]:
        if issue["kind"].endswith("STRAGGLER"):
            phase = TRACEML_PHASES.get(issue["phase"], issue["phase"])
            outcome.accusations.append(Accusation(issue["ranks"], phase, path.stat().st_mtime))


def wait_for(processes, what):
    wait_until(lambda: all(each.poll() is not None for each in processes), what, 4 * SECONDS)
    codes = [each.poll() for each in processes]
    assert not any(codes), f"{what} ended with {codes}"


def run_job(job, tool, zygote, root, options):
    folder, outcome = root / f"{tool}-{job.number}", Outcome(job)
    folder.mkdir()
    (folder / "train.py").write_text(job.script(traced=tool == TRACEML))
    variables = environment(tool, options)
    try:
        # Starting takes the most CPU time, and jobs that start together would end together too.
        with starting:
            if tool == TRACEML:
                aggregator = start_aggregator(job, zygote, folder, variables)
            ranks = start_ranks(job, zygote, folder, variables)
            time.sleep(2)
        wait_for(ranks, "the ranks")
        times = re.search(r"trained (\S+) (\S+)", (folder / "rank-0.stdout").read_text())
        outcome.began, outcome.ended = map(float, times.groups())
        if tool == TRACEML:
            aggregator.send_signal(signal.SIGTERM)
            wait_for([aggregator], "the aggregator")
        (read_safedist if tool == SAFEDIST else read_traceml)(folder, outcome)
    except (AssertionError, OSError) as error:
        outcome.failure = str(error)
    finally:
        end_all_in(folder)
    print(f"{tool:<8} {outcome}\n", end="", flush=True)
    return outcome


def run_jobs(jobs, tools, root, options):
    """The tools take turns, so that both meet the same load."""
    with contextlib.ExitStack() as stack:
        zygotes = {}
        for tool in tools:
            variables = environment(tool, options)
            if tool == SAFEDIST:
                protect_children(variables)
            zygotes[tool] = stack.enter_context(contextlib.closing(Zygote(variables)))
        pool = stack.enter_context(ThreadPoolExecutor(options.parallel))
        runs = {tool: [] for tool in tools}
        for job, tool in itertools.product(jobs, tools):
            runs[tool].append(pool.submit(run_job, job, tool, zygotes[tool], root, options))
            stack.callback(runs[tool][-1].cancel)
        return {tool: [run.result() for run in runs[tool]] for tool in tools}


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def reap_orphans():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def measure_overhead(tool, folder, options):
    """The mean step time, and the CPU time of all processes in those steps and in the whole job."""
    folder.mkdir()
    edits = {"setup": "", "step": "if True:"}
    if tool == TRACEML:
        edits["setup"] = 'import traceml_ai as traceml\n\ntraceml.init(mode="auto")'
        edits["step"] = "with traceml.trace_step(model):"
    (folder / "train.py").write_text(BUSY_SCRIPT.format(steps=options.steps, **edits))
    launcher = {
        PLAIN: "torch.distributed.run",
        SAFEDIST: "safedist run",
        TRACEML: "traceml_ai.launcher.cli run --aggregator-bind-host=127.0.0.1 "
        f"--aggregator-port={next(ports)}",
    }[tool]
    place = f"--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={next(ports)}"
    command = [sys.executable, "-m", *launcher.split(), *place.split(), "train.py"]
    variables = {**environment(tool, options), "SAFEDIST_DIR": str(folder), "TMPDIR": str(folder)}
    before = cpu_seconds_of_children()
    try:
        with open(folder / "output", "w") as file:
            streams = {"stdout": file, "stderr": file}
            subprocess.run(command, cwd=folder, env=variables, check=True, timeout=300, **streams)
        wait_until(lambda: not running_in(folder), "the job's last processes")
    finally:
        end_all_in(folder)
    reap_orphans()
    return (
        *map(float, (folder / "figures").read_text().split()),
        cpu_seconds_of_children() - before,
    )


def run_overhead(tools, root, options):
    # So that a process that outlives its parent still counts as a child.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    order, figures = [PLAIN, *tools], {tool: [] for tool in (PLAIN, *tools)}
    for repeat in range(options.repeats):
        for tool in order:
            folder = root / f"overhead-{tool}-{repeat}"
            figures[tool].append(measure_overhead(tool, folder, options))
        order.append(order.pop(0))
    return figures


def row(what, cells):
    print(f"{what:<48}" + "".join(f"{cell:<28}" for cell in cells).rstrip(), flush=True)


def scatter(values, form, unit):
    if not values:
        return "-"
    return (
        f"{statistics.median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"
    )


def show_scores(outcomes):
    def count(what, among, is_counted):
        groups = [[each for each in run if among(each.job)] for run in outcomes.values()]
        if groups[0]:
            row(what, [f"{sum(map(is_counted, group))} of {len(group)}" for group in groups])

    def spread(what, among, figure, form, unit):
        groups = [[figure(each) for each in run if among(each)] for run in outcomes.values()]
        row(what, [scatter(group, form, unit) for group in groups])

    def is_planted(job):
        return job.phase

    def is_healthy(job):
        return not job.phase

    count("The right ranks, exactly", is_planted, lambda run: run.has_ranks)
    for name, values in (
        ("phase", PHASES),
        ("pace", ("steady", "spiky")),
        ("extent", (ONE_RANK, WHOLE_HOST, TWO_OF_THREE)),
    ):
        for value in values:
            count(
                f"  {value}",
                lambda job, name=name, value=value: getattr(job, name) == value,
                lambda run: run.has_ranks,
            )
    count("Some slow rank, and no other", is_planted, lambda run: bool(run.found))
    count("  and the right phase", is_planted, lambda run: run.has_phase)
    count("  and the right line", is_planted, lambda run: run.has_line)
    count(
        "Ranks, phase and line all right",
        is_planted,
        lambda run: run.has_ranks and run.has_phase and run.has_line,
    )
    count("A whole host named", lambda job: job.extent == WHOLE_HOST, lambda run: run.has_host)
    count(
        "A healthy rank accused beside a slow one", is_planted, lambda run: run.accuses_healthy_rank
    )
    count("A healthy job accused", is_healthy, lambda run: run.accuses_healthy_rank)
    for kind in HEALTHY:
        count(
            f"  {kind}",
            lambda job, kind=kind: job.kind == kind,
            lambda run: run.accuses_healthy_rank,
        )
    count("A healthy job said to have slowed down", is_healthy, lambda run: run.has_slowdown)
    count("Jobs that failed to run", lambda job: True, lambda run: bool(run.failure))
    spread(
        "Said after the first step",
        lambda run: run.found,
        lambda run: run.found.time - run.began,
        ".0f",
        " s",
    )
    # Much more than planned means that the ranks were starved: lower --parallel.
    spread(
        f"Training took (planned: {SECONDS} s)",
        lambda run: not run.failure,
        lambda run: run.ended - run.began,
        ".0f",
        " s",
    )


def show_overhead(figures):
    plain = figures.pop(PLAIN)
    names = ("Step time", "CPU time of all processes, in training", "  with start and exit")
    for column, name in enumerate(names):
        ratios = [
            [ours[column] / theirs[column] for ours, theirs in zip(repeats, plain)]
            for repeats in figures.values()
        ]
        row(name, [scatter(each, ".3f", "x") for each in ratios])
    step, training, whole = zip(*plain)
    print(
        f"Ratios to plain torch in the same round: median (range) of {len(plain)}. Plain torch: "
        f"a step {scatter([seconds * 1000 for seconds in step], '.2f', ' ms')},\n"
        f"CPU time {scatter(training, '.1f', ' s')} in training, "
        f"{scatter(whole, '.1f', ' s')} in all."
    )


def read_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--traceml", type=lambda path: Path(path).resolve(), help="the folder that TraceML is in")
    add("--tool", choices=(SAFEDIST, TRACEML), help="only this one")
    add("--count", type=int, default=100, help="the first COUNT jobs; 0 for the overhead alone")
    add("--jobs", type=int, nargs="+", help="these numbers: even ones have a straggler")
    add("--seed", type=int, default=0)
    add("--parallel", type=int, default=8, help="jobs at a time")
    add("--repeats", type=int, default=5, help="rounds of the overhead; 0 for none")
    add("--steps", type=int, default=500, help="timed steps in each of those")
    add("--keep", type=Path, help="a new folder for each job's script and output")
    options = parser.parse_args()
    options.tools = [options.tool] if options.tool else [SAFEDIST, TRACEML]
    options.versions = {SAFEDIST: version("safedist")}
    for found in distributions(name="traceml-ai", path=[str(options.traceml)]):
        options.versions[TRACEML] = found.version
    if TRACEML in options.tools and TRACEML not in options.versions:
        parser.error("give the folder that TraceML is in with --traceml, or --tool safedist")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists")
    return options


def main():
    options = read_options()
    enter_network_namespace()
    jobs = [make_job(number, options.seed) for number in options.jobs or range(options.count)]
    began, outcomes = time.monotonic(), {}
    with tempfile.TemporaryDirectory(prefix="stragglers-") as temporary:
        root = (options.keep or Path(temporary)).resolve()
        root.mkdir(parents=True, exist_ok=True)
        if jobs:
            outcomes = run_jobs(jobs, options.tools, root, options)
            cores = cpu_seconds_of_children() / (time.monotonic() - began)
            print(f"The jobs kept {cores:.1f} of {os.cpu_count()} cores busy.\n")
        titles = [f"{tool} {options.versions[tool]}" for tool in options.tools]
        row(f"torch {version('torch')}, seed {options.seed}", titles)
        if jobs:
            show_scores(outcomes)
        if options.repeats:
            show_overhead(run_overhead(options.tools, root, options))
    print(f"Took {(time.monotonic() - began) / 60:.1f} minutes.")
    return any(outcome.failure for run in outcomes.values() for outcome in run)


if __name__ == "__main__":
    sys.exit(main())
