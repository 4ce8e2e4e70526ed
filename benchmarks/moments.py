"""Healthy jobs, judged from states of every moment: python benchmarks/moments.py [--nccl] [COUNT]

In a round, each rank's state is taken at a moment of its own, and a rank can be held on any line.
A real round seldom meets an awkward pair of moments. So here the ranks of real jobs keep states
from all along their calls, and states that could have met are judged afterwards. None may lead to
a report, even where a second look finds the very same states. A rank also pauses now and then, and
had the timeout run out there, it alone is to blame.
"""

import contextlib
import dataclasses
import json
import os
import pickle
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

CALLS_IN_JOB, ROUNDS_FOR_CALL = 12, 300
#: The share of the recorder's lines on which a rank is held while its state is taken.
SHARE_OF_LINES = 0.1
#: The share of those states that are also kept as a neighbour would read them in the black box.
SHARE_FROZEN = 0.1
#: Seconds. Long enough for a wait to be believed.
PAUSE = 3.0


def calls_of_healthy_job(rank, ranks, device):
    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
    from torch.nn import BatchNorm1d, Linear

    import safedist

    other, pair = dist.new_group(), dist.new_group([0, 1])
    plain, with_buffers = (safedist.wrap_ddp(m.to(device)) for m in (Linear(2, 2), BatchNorm1d(2)))
    tensor = torch.zeros(4, device=device)

    def parts():
        return [tensor.clone() for _ in range(ranks)]

    def step(model):
        model(torch.randn(4, 2, device=device)).sum().backward()

    def accumulate():
        with plain.no_sync():
            step(plain)
        step(plain)

    def join(model):
        with model.join():
            for _ in range(1 + rank):
                step(model)

    def overlap():
        groups = (None, other)
        for work in [dist.all_reduce(tensor.clone(), group=g, async_op=True) for g in groups]:
            work.wait()

    def pass_around():
        send = dist.P2POp(dist.isend, tensor, (rank + 1) % ranks)
        receive = dist.P2POp(dist.irecv, tensor.clone(), (rank - 1) % ranks)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()

    def receive_from_anyone():
        for _ in range(ranks - 1) if rank == 0 else ():
            dist.recv(tensor, group=other)
        if rank:
            dist.send(tensor, 0, other)

    def use_many_tags():
        for tag in range(70) if rank < 2 else ():
            (dist.recv if rank else dist.send)(tensor, 1 - rank, pair, tag)

    def use_group_once():
        group = dist.new_group()
        dist.all_reduce(tensor, group=group)
        tensor.sum().item()
        dist.destroy_process_group(group)

    def poll():
        work = dist.all_reduce(tensor, async_op=True)
        while not work.is_completed():
            time.sleep(0.01)

    def reduce_on_a_thread():
        thread = threading.Thread(target=dist.all_reduce, args=(tensor,))
        thread.start()
        thread.join()

    def go_first():
        with safedist.main_first():
            pass

    def step_with_hook():
        model = safedist.wrap_ddp(Linear(2, 2).to(device), find_unused_parameters=True)
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        step(model)

    def reduce_from_cpp():
        from torch.distributed import _functional_collectives as functional

        functional.all_reduce(tensor, "sum", dist.group.WORLD).wait()

    calls = {
        "step": lambda: step(plain),
        "step with buffers": lambda: step(with_buffers),
        "no_sync": accumulate,
        "join": lambda: join(plain),
        "join with buffers": lambda: join(with_buffers),
        "all_reduce": lambda: dist.all_reduce(tensor),
        "other group": lambda: dist.all_reduce(tensor, group=other),
        "pair": lambda: rank < 2 and dist.all_reduce(tensor, group=pair),
        "async": overlap,
        "future": lambda: dist.all_reduce(tensor, async_op=True).get_future().wait(),
        "broadcast": lambda: dist.broadcast(tensor, 1),
        "reduce": lambda: dist.reduce(tensor, 0),
        "gather": lambda: dist.gather(tensor, parts() if rank == 0 else None),
        "object": lambda: dist.all_gather_object([None] * ranks, "x" * 10**rank),
        "barrier": dist.barrier,
        "send": lambda: rank < 2 and (dist.recv if rank else dist.send)(tensor, 1 - rank),
        "ring": pass_around,
        "new_group": lambda: dist.barrier(dist.new_group()),
        "destroyed group": use_group_once,
        "polling": poll,
        "thread": reduce_on_a_thread,
        "main_first": go_first,
        "hook": step_with_hook,
        "evaluation": torch.no_grad()(lambda: with_buffers(torch.randn(4, 2, device=device))),
        "forward alone": lambda: safedist.wrap_ddp(Linear(4, 2).to(device))(tensor),
        "new model": lambda: step(safedist.wrap_ddp(Linear(2, 2).to(device))),
    }
    if device.type == "cpu":
        calls["recv from anyone"], calls["many tags"] = receive_from_anyone, use_many_tags
        calls["monitored_barrier"] = dist.monitored_barrier
    if hasattr(dist, "_functional_collectives"):
        calls["from C++"] = reduce_from_cpp
        calls["from C++ on one rank"] = calls["all_reduce"] if rank else reduce_from_cpp
        calls["from C++ on the rest"] = reduce_from_cpp if rank else calls["all_reduce"]
    return calls


def rank_main(seed, folder):
    import torch
    import torch.distributed as dist

    import safedist
    from safedist._base.background import start_thread
    from safedist._core.snapshot import Phase, Presence
    from safedist._job import sessions
    from safedist._system.boxes import blackbox
    from safedist._system.boxes.replay import replay

    with contextlib.suppress(ImportError):
        import torch.distributed._functional_collectives
    device = safedist.init(timeout=600).device
    rank, ranks, session = dist.get_rank(), dist.get_world_size(), sessions.current()
    observer = session.observer
    calls = calls_of_healthy_job(rank, ranks, device)
    shared, own = Random(seed), Random(f"{seed} {rank}")
    dist.all_reduce(torch.ones(1, device=device))  # NCCL's first batch of sends needs every member
    names, states, pauses = [], [], []
    is_wanted, is_taken = threading.Event(), threading.Event()

    def keep_states():
        while len(names) <= CALLS_IN_JOB:
            was_wanted = is_wanted.wait(0.1)
            is_wanted.clear()
            state, number = observer.snapshot().outline(), len(names) - 1
            states.append((number, time.monotonic(), state))
            if not was_wanted or own.random() < SHARE_FROZEN:
                contents = blackbox.parse(bytes(session.recorder.box.map))
                now = time.monotonic()
                states.append((len(names) - 1, now, replay(contents, Presence.SILENT, now)))
            if was_wanted:
                is_taken.set()

    def hold(frame, event, argument):
        if "safedist/_record/calls" not in frame.f_code.co_filename:
            return None
        if own.random() < SHARE_OF_LINES:
            is_taken.clear()
            is_wanted.set()
            # The rank may have a lock that the state needs. Now and then it goes on meanwhile.
            is_taken.wait(own.choice([0.1, 0.1, 0.001]))
        return hold

    sys.setswitchinterval(1e-4)
    keeper = start_thread("moments", keep_states)
    for number in range(CALLS_IN_JOB):
        names.append(shared.choice(sorted(calls)))
        if shared.randrange(3 * ranks) == rank:
            pauses.append((number, time.monotonic()))
            time.sleep(PAUSE)
        sys.settrace(hold)
        calls[names[-1]]()
        sys.settrace(None)
        if device.type == "cuda":
            torch.cuda.synchronize()
        # The job would be as healthy if it ended here.
        final = dataclasses.replace(observer.snapshot(), phase=Phase.EXITED)
        states.append((number, time.monotonic(), final))
    names.append("the end")
    keeper.join()
    Path(folder, f"{rank}.states").write_bytes(pickle.dumps((names, states, pauses)))


def rounds_in(states_by_rank, number, random):
    """States around one rank's moment in that call. Past a rank's end, nobody has gone on."""
    from safedist._base.timing import ANSWER_PATIENCE

    moments = [at for states in states_by_rank for n, at, _ in states if n == number]
    for _ in range(ROUNDS_FOR_CALL):
        span, has_ended = random.choice([0.1, 0.5, ANSWER_PATIENCE]), random.random() < 0.5
        began = random.choice(moments) - random.uniform(0, span)
        chosen = []
        for states in states_by_rank:
            near = [(n, s) for n, at, s in states if 0 <= at - began <= span and not s.gone]
            choices = [s for n, s in near if n <= number or not has_ended]
            final = [s for n, at, s in states if n == number and s.gone and at <= began + span]
            if has_ended and final and (not choices or random.random() < 0.5):
                choices = final
            chosen += random.sample(choices, 1) if choices else []
        if len(chosen) == len(states_by_rank):
            yield chosen


def rounds_at_timeout(states_by_rank, pauses_by_rank):
    """At the end of a pause of one rank alone: that rank, the call and the states."""
    from safedist._core.snapshot import Presence

    def expired(state):
        waits = [dataclasses.replace(w, timeout=w.timeout and PAUSE / 2) for w in state.waits]
        return dataclasses.replace(state, waits=waits)

    pauses = [(rank, *pause) for rank, own in enumerate(pauses_by_rank) for pause in own]
    for late, number, began in pauses:
        if sum(abs(other - began) < PAUSE for _, _, other in pauses) > 1:
            continue
        near = [
            {s.presence: s for _, at, s in states if 0.1 < began + PAUSE - at < 0.6 and not s.gone}
            for states in states_by_rank
        ]
        for presence in (Presence.LIVE, Presence.SILENT):
            states = [
                own.get(presence if r == late else Presence.LIVE) for r, own in enumerate(near)
            ]
            if all(states):
                yield late, number, list(map(expired, states))


def judge_job(seed, make_job):
    from harness.made_up_states import judge_twice

    random, counts, wrong = Random(seed), Counter(), Counter()
    ranks = random.randint(2, 3)
    with make_job() as job:
        job.script = Path(__file__).resolve()
        for rank in range(ranks):
            job.start_rank(rank, ranks, env={"PLAN": json.dumps([seed, str(job.folder)])})
        try:
            job.wait().assert_healthy()
        except AssertionError:
            print(f"seed {seed}: codes {job.codes}\n{job.log[-2000:]}", flush=True)
            return Counter(reports=1)
        kept = [pickle.loads((job.folder / f"{r}.states").read_bytes()) for r in range(ranks)]
    (names, *_), states_by_rank, pauses_by_rank = zip(*kept)
    for number in range(CALLS_IN_JOB):
        for states in rounds_in(states_by_rank, number, random):
            verdict = judge_twice(states)
            counts["rounds"] += 1
            counts["claims"] += bool(verdict.claim)
            likely = [said.text for said in verdict.announcements if said.kind == "suspicion"]
            if verdict.report or likely:
                summary = verdict.report.summary if verdict.report else likely[0].splitlines()[0]
                counts["reports"] += 1
                wrong[f"at call {number} ({names[number]}): {summary}"] += 1
    for late, number, states in rounds_at_timeout(states_by_rank, pauses_by_rank):
        if report := judge_twice(states).report:
            counts["timeouts"] += 1
            if report.culprits != [late] or report.kind not in ("rank-stuck", "rank-frozen"):
                counts["wrong blame"] += 1
                wrong[f"rank {late} before call {number} ({names[number]}): {report.summary}"] += 1
    for what, count in wrong.items():
        print(f"seed {seed}, {count} times {what}", flush=True)
    return counts


def main():
    from common import show
    from seeded_jobs import job_maker, parse_seeds

    seeds, on_nccl = parse_seeds(default_count=30)
    with job_maker(on_nccl) as make_job, ThreadPoolExecutor(3) as pool:
        counts = sum(pool.map(lambda seed: judge_job(seed, make_job), seeds), Counter())
    figure = f"{counts['reports']:,} of {counts['rounds']:,}"
    show(f"Rounds in {len(seeds)} healthy jobs that led to a report", figure, "0")
    show("Rounds that led to a claim", f"{counts['claims']:,}", "0")
    figure = f"{counts['wrong blame']} of {counts['timeouts']}"
    show("Timeouts in a pause that got another verdict or culprit", figure, "0")
    return bool(counts["reports"] or counts["claims"] or counts["wrong blame"])


if __name__ == "__main__":
    if "RANK" in os.environ:
        rank_main(*json.loads(os.environ["PLAN"]))
    else:
        sys.exit(main())
