"""Who costs the job time, in jobs whose truth is known."""

import threading

import pytest

from harness.paces import PacedJob, at
from safedist._base.frames import Frame
from safedist._core.evidence import pace
from safedist._core.evidence.pace import Spent
from safedist._findings.pace.slowdown import Past, Stretch
from safedist._findings.pace.stragglers import announcement, find_stragglers, largest_pause
from safedist._record.waits.stack_reading import read_stack

USUAL, PLANTED = at(pace.FORWARD, 1), 41


def first_named(job, seconds=600):
    found = (find_stragglers(paces, n) for n, paces in enumerate(job.run(seconds), 1))
    return next(filter(None, found), None)


def slow(ranks, seconds, every=1, phase=pace.DATA, step=0.1, **facts):
    def work(rank, number, random):
        extra = seconds * (rank in ranks and number % every == 0)
        return [(at(phase, PLANTED, **facts), extra), (USUAL, step * random.uniform(0.9, 1.1))]

    return work


@pytest.mark.parametrize(
    ("size", "ranks", "seconds", "every", "phase", "cost"),
    [
        (4, [3], 0.15, 1, pace.DATA, 0.6),
        (4, [0], 1.2, 8, pace.DATA, 0.6),
        (2, [1], 0.8, 8, pace.OTHER, 0.5),
        (3, [0, 2], 0.05, 1, pace.BACKWARD, 0.33),
        (8, [5], 0.018, 1, pace.OPTIMIZER, 0.15),
        (4, [2], 3.0, 50, pace.GC, 0.37),
    ],
)
def test_the_slow_ranks_are_named_with_phase_line_and_cost(
    size, ranks, seconds, every, phase, cost
):
    for seed in range(3):
        found = first_named(PacedJob(size, slow(ranks, seconds, every, phase), seed))
        assert [rank.rank for rank in found.ranks] == ranks
        assert (found.excess.phase, [f.line for f in found.excess.lines]) == (phase, [PLANTED])
        assert found.cost == pytest.approx(cost, abs=0.08)


def test_a_large_loss_is_named_after_one_window():
    job = PacedJob(4, slow([1], 0.05))
    assert first_named(job)
    assert job.now < 61


def test_a_host_is_named_where_all_its_ranks_are_slow():
    text = announcement(first_named(PacedJob(4, slow([2, 3], 0.1), ranks_on_host=2)), "").text
    assert text.startswith("ranks 2-3 (all of node-1) cost the job ")
    assert first_named(PacedJob(4, slow([3], 0.1), ranks_on_host=2)).hosts == []


def test_ranks_that_are_slow_in_different_phases_are_shown_apart():
    def work(rank, step, random):
        extra = {1: (at(pace.DATA, 20), 0.17), 2: (at(pace.OPTIMIZER, 24), 0.13)}
        return [(USUAL, 0.05), extra.get(rank, (USUAL, 0))]

    said = announcement(first_named(PacedJob(4, work)), "")
    summary, *details = (line.strip() for line in said.text.splitlines())
    assert summary.endswith("of its time, in different phases")
    assert details[::2] == ["rank 1, in its DataLoader", "rank 2, in its optimizer"]
    assert (said.fields["phase"], said.fields["lines"]) == ("", ["train.py:20", "train.py:24"])


@pytest.mark.parametrize(("ranks_on_host", "named"), [(2, [0]), (1, [0, 1])])
def test_a_rank_on_a_queue_is_not_named_beside_a_slow_one_of_its_host(ranks_on_host, named):
    def work(rank, step, random):
        return [(USUAL, 0.05), (at(pace.OTHER, 9, is_on_process=rank == 1), 0.15 * (rank < 2))]

    found = first_named(PacedJob(4, work, ranks_on_host=ranks_on_host))
    assert [rank.rank for rank in found.ranks] == named


def test_one_ranks_evaluations_explain_why_the_others_are_slower():
    *_, paces = PacedJob(2, slow([0], 1, every=10, phase=pace.PAUSE)).run(70)
    assert largest_pause(paces) == pytest.approx(0.5, abs=0.08)
    *_, paces = PacedJob(2, slow([0, 1], 1, every=10, phase=pace.PAUSE)).run(70)
    assert largest_pause(paces) < 0.08


JITTERS = {
    "uniform": lambda random: random.uniform(0.02, 0.12),
    "long steps": lambda random: random.uniform(2, 8),
    "heavy tail": lambda random: random.lognormvariate(-2, 1.2),
    "stalls": lambda random: 0.1 + 2 * (random.random() < 0.05),
}


@pytest.mark.parametrize("jitter", JITTERS)
@pytest.mark.parametrize("size", [2, 5])
def test_jitter_accuses_nobody(jitter, size):
    def work(rank, step, random):
        return [(at(pace.DATA, 1), JITTERS[jitter](random))]

    for seed in range(2):
        assert first_named(PacedJob(size, work, seed), 900) is None


def test_a_small_loss_and_one_quick_rank_are_left_alone():
    assert first_named(PacedJob(4, slow([1], 0.004))) is None
    assert first_named(PacedJob(8, slow(range(1, 8), 0.1))) is None


def test_warm_up_is_no_straggler():
    def work(rank, step, random):
        return [(USUAL, 0.1 + (rank == 0) * (30 if step == 1 else 1 if step < 30 else 0))]

    assert first_named(PacedJob(2, work)) is None


def test_a_slow_start_does_not_make_a_straggler_of_a_small_loss():
    def work(rank, step, random):
        usual = 0.4 * random.uniform(0.85, 1.15) * (1.03 if rank == 1 else 1)
        return [(at(pace.DATA, 2), 0.87 * (rank == 1 and step < 20)), (USUAL, usual)]

    assert not any(first_named(PacedJob(3, work, seed), 200) for seed in range(40))


@pytest.mark.parametrize(
    ("work", "barriers"),
    [
        (slow([0], 0.3, every=3, phase=pace.PAUSE), lambda step: 0),
        (slow([0], 3, every=40, phase=pace.OTHER), lambda step: 0),
        (slow([0], 1, every=8, phase=pace.OTHER), lambda step: step // 8),
        (slow([0], 1, every=8, phase=pace.FORWARD, may_be_evaluation=True), lambda step: 0),
    ],
    ids=["named", "rare", "with a barrier", "outside DDP's step"],
)
def test_checkpoints_and_evaluations_are_no_stragglers(work, barriers):
    assert first_named(PacedJob(2, work, barriers=barriers)) is None


@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("save_pretrained", pace.PAUSE),
        ("_save_training_state", pace.PAUSE),
        ("run_evaluation", pace.PAUSE),
        ("train_and_evaluate", pace.OTHER),
        ("interval", pace.OTHER),
    ],
)
def test_a_function_is_a_pause_by_its_name(name, phase):
    found = []
    source = f"def {name}(): stop.wait(60)"
    scope = {"stop": threading.Event()}
    exec(compile(source, "train.py", "exec"), scope)
    thread = threading.Thread(target=scope[name])
    thread.start()
    while thread.is_alive() and not found:
        found = [r.phase for r in [read_stack(thread.ident)] if r and r.line]
    scope["stop"].set()
    thread.join()
    assert found == [phase]


def test_only_ranks_with_the_same_work_are_compared():
    pipelines = {0: [2], 2: [0], 1: [3], 3: [1]}
    for ranks, named in (([2, 3], None), ([3], [3])):
        job = PacedJob(4, slow(ranks, 0.1))
        job.peers = pipelines
        found = first_named(job, 200)
        assert (found and [rank.rank for rank in found.ranks]) == named
    apart = PacedJob(4, slow([2, 3], 0.1))
    apart.groups = {0: ["a"], 1: ["a"], 2: ["b"], 3: ["b"]}
    assert first_named(apart, 200) is None


def stretch(seconds, paused=0.0):
    reading = 1 - paused - 0.1 / seconds
    phases = [(pace.FORWARD, 0.1 / seconds), (pace.DATA, reading), (pace.PAUSE, paused)]
    line = Spent(pace.DATA, Frame("data.py", 7, "read"), reading, reading, 0)
    return Stretch(seconds, True, [Spent(p, None, s, s, 0) for p, s in phases], [line])


@pytest.mark.parametrize(
    ("stretches", "now"),
    [
        ([stretch(0.1)] * 6 + [stretch(0.2)] * 6, 0.2),
        ([stretch(0.1)] * 6 + [stretch(0.2)] * 5, None),
        ([stretch(0.1)] * 6 + [stretch(0.12)] * 9, None),
        ([stretch(0.3)] * 6 + [stretch(0.1)] * 9, None),
        ([stretch(0.1), stretch(0.2)] * 9, None),
        ([stretch(0.1)] * 6 + [stretch(0.16, paused=0.375)] * 6, None),
    ],
)
def test_a_job_is_slower_than_its_past_only_if_that_lasts(stretches, now):
    past = Past()
    for each in stretches:
        past.add(each)
    found = past.slowdown()
    assert (found and found.now) == now
    if found:
        assert (found.before, found.excess.phase, found.excess.lines[0].line) == (0.1, "data", 7)
