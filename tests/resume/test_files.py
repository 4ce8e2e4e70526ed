"""No good checkpoint is lost. These run in one process, which needs no process group."""

import os
import resource
import shutil
import signal
import zipfile
from collections import defaultdict, deque
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import safedist
from harness import resumable
from harness.releases import from_torch
from harness.resumable import load
from safedist._record.signals.stop_signals import stop_signals

SAMPLE = Path(__file__).parents[1] / "samples" / "checkpoint-1.pt"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    yield
    stop_signals.reset()


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def save_steps(count, model=None, **others):
    """Each checkpoint's bias is its step."""
    model = model or nn.Linear(64, 2)
    checkpoint = safedist.resume("last.pt", model=model, **others)
    for _ in range(count):
        checkpoint.step_done()
        model.bias.data.fill_(checkpoint.step)
        assert checkpoint.save()
    return checkpoint, model


def steps_on_disk():
    return {name: load(name)["step"] for name in sorted(os.listdir())}


def test_the_file_is_a_plain_dict_and_its_predecessor_stays():
    checkpoint, _ = save_steps(3)
    assert checkpoint.save()
    assert steps_on_disk() == {"last.pt": 3, "last.pt.previous": 2}
    assert list(load("last.pt")) == ["step", "model", "by_rank"]
    assert b"safedist" not in Path("last.pt").read_bytes()


def test_a_checkpoint_of_format_1_loads():
    shutil.copy(SAMPLE, "last.pt")
    model, box = nn.Linear(2, 1), Box()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    assert safedist.resume("last.pt", model=model, optimizer=optimizer, box=box).step == 7
    assert model.weight.tolist() == [[1.0, 2.0]] and optimizer.param_groups[0]["lr"] == 0.25
    assert box.value.tolist() == [[1, 2, 3]] and torch.initial_seed() == 1234


def test_numpys_values_come_back():
    numpy.random.seed(1)  # NumPy imports its generator only on first use
    array = numpy.arange(6, dtype=numpy.uint32).reshape(2, 3)
    save_steps(1, box=Box([array, numpy.float64(0.5)]))
    expected, box = numpy.random.rand(), Box()
    save_steps(0, box=box)
    assert box.value[0].dtype == array.dtype and (box.value[0] == array).all()
    assert box.value[1] == 0.5 and numpy.random.rand() == expected


def test_paths_and_pythons_containers_come_back():
    def containers():
        return [defaultdict(list), deque(maxlen=2), None]

    box = Box(containers())
    checkpoint, _ = save_steps(0, box=box)
    box.value[0]["a"].append(1)
    box.value[1].extend([1, 2])
    box.value[2] = Path("best.pt")
    assert checkpoint.save()
    restored = Box(containers())
    save_steps(0, box=restored)
    assert repr(restored.value) == repr(box.value)


@from_torch(2, 4)
def test_a_state_that_turns_odd_is_saved_with_a_warning(job):
    def script(rank):
        safedist.init()
        batches = resumable.Batches(rank)
        checkpoint = safedist.resume("last.pt", batches=batches)
        batches.next = range(rank)
        assert checkpoint.save()

    assert job.run(script).codes == [0, 0] and "resume will refuse an object" in job.log


def test_no_flipped_bit_in_the_table_of_contents_gives_an_error():
    save_steps(2)
    whole, previous = Path("last.pt").read_bytes(), Path("last.pt.previous").read_bytes()
    for place in range(len(whole) - 700, len(whole), 7):
        flipped = bytes([whole[place] ^ (1 << place % 8)])
        Path("last.pt").write_bytes(whole[:place] + flipped + whole[place + 1 :])
        Path("last.pt.previous").write_bytes(previous)
        checkpoint, model = save_steps(0)
        assert checkpoint.step in (1, 2) and model.bias[0] == checkpoint.step


def flip_a_weight(data):
    with zipfile.ZipFile("last.pt") as archive:
        weights = archive.read(next(n for n in archive.namelist() if n.endswith("data/0")))
    return data.replace(weights, bytes(len(weights)))


@pytest.mark.parametrize("damage", [lambda data: data[:900], lambda data: b"", flip_a_weight])
def test_a_damaged_file_is_named_and_never_becomes_the_predecessor(damage, capfd):
    save_steps(2)
    Path("last.pt").write_bytes(damage(Path("last.pt").read_bytes()))
    checkpoint, model = save_steps(0)
    assert (checkpoint.step, model.bias[0]) == (1, 1)
    assert "last.pt is damaged" in capfd.readouterr().err
    checkpoint.step_done()
    assert checkpoint.save()
    os.remove("last.pt.damaged")
    assert steps_on_disk() == {"last.pt": 2, "last.pt.previous": 1}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: Path("last.pt").write_text("version https://git-lfs"), "is damaged or no check"),
        (lambda: torch.save(nn.Linear(64, 2).state_dict(), "last.pt"), "it has no step"),
        (lambda: os.mkdir("last.pt"), "is no file"),
    ],
)
def test_anything_else_at_the_path_is_left_alone(write, message):
    write()
    with pytest.raises(safedist.ConfigError, match=message):
        save_steps(1)
    assert os.listdir() == ["last.pt"]


def test_a_file_that_does_not_fit_gives_a_diff_and_stays():
    save_steps(1)
    with pytest.raises(safedist.ModelMismatchError, match=r"weight +float32\[2, 64\] +float32\[3"):
        save_steps(1, nn.Linear(64, 3))
    with pytest.raises(
        safedist.ModelMismatchError, match=r"(?s)fit the box.*no state of that name"
    ):
        save_steps(1, box=Box())
    assert steps_on_disk() == {"last.pt": 1}


def test_neither_an_earlier_step_nor_bad_weights_replace_it(capfd):
    checkpoint, model = save_steps(2)
    checkpoint.step = 1
    assert not checkpoint.save()
    checkpoint.step, model.bias.data[1] = 3, float("inf")
    assert not checkpoint.save()
    assert steps_on_disk() == {"last.pt": 2, "last.pt.previous": 1}
    told = capfd.readouterr().err
    assert "of the later step 2" in told and "not finite, in model.bias" in told


def test_a_checkpoint_that_is_put_back_by_hand_is_saved_on_from(capfd):
    save_steps(1)
    first = Path("last.pt").read_bytes()
    for _ in range(2):
        save_steps(4)
        Path("last.pt").write_bytes(first)
    save_steps(1)
    later = {"last.pt.step-4": 4, "last.pt.step-4.2": 4}
    assert steps_on_disk() == {"last.pt": 2, "last.pt.previous": 1, **later}
    assert "is of the later step 4, and is now" in capfd.readouterr().err


def test_only_an_optimizer_of_another_kind_is_refused():
    model = nn.Linear(64, 2)
    older = torch.optim.Adam(model.parameters())
    older.param_groups[0]["name"] = older.param_groups[0].pop("amsgrad")
    save_steps(1, model, optimizer=older)
    with pytest.raises(safedist.ModelMismatchError, match=r"another kind, with.* betas"):
        save_steps(0, model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    assert save_steps(0, model, optimizer=torch.optim.Adam(model.parameters()))[0].step == 1


def test_a_full_disk_leaves_the_last_ones(capfd):
    checkpoint, _ = save_steps(2)
    checkpoint.step_done()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        is_saved = checkpoint.save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not is_saved and "step 3 is not saved" in capfd.readouterr().err
    assert steps_on_disk() == {"last.pt": 2, "last.pt.previous": 1}


@pytest.mark.parametrize("moves", [0, 1])
def test_a_writer_that_is_killed_leaves_the_last_one(job, moves):
    def script():
        def replace(*paths, done=[], replace=os.replace):  # noqa: B006
            if len(done) == moves:
                os.kill(os.getpid(), signal.SIGKILL)
            done.append(replace(*paths))

        checkpoint = safedist.resume("last.pt", model=nn.Linear(64, 2))
        for _ in range(3):
            checkpoint.step_done()
            os.replace = replace if checkpoint.step == 3 else os.replace
            checkpoint.save()

    assert job.run(script, 1).codes == [-signal.SIGKILL]
    assert list(job.folder.glob(".last.pt.draft*"))
    assert safedist.resume(job.folder / "last.pt", model=nn.Linear(64, 2)).step == 2
    assert not list(job.folder.glob(".last.pt*"))


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (None, {}, r"resume\(None\) needs the path"),
        ("", {}, "needs the path"),
        ("a\0", {}, "needs the path"),
        ("/proc/last.pt", {}, "no checkpoint can be written at /proc/last.pt"),
        ("last.pt", {"every": "soon"}, "every='soon' is not a time between saves"),
        ("last.pt", {"epoch": 3}, r"resume\(epoch=...\) got int, which lacks state_dict"),
        ("last.pt", {"step": Box()}, "needs that name itself"),
        ("last.pt", {"model": None}, "nothing to keep"),
        ("last.pt", {"box": Box(lambda: 0)}, "the state of box cannot be kept"),
        pytest.param("last.pt", {"box": Box(range(3))}, "box cannot be", marks=from_torch(2, 4)),
    ],
)
def test_bad_arguments_are_named(path, options, message):
    with pytest.raises(safedist.ConfigError, match=message):
        safedist.resume(path, **{"model": nn.Linear(2, 2), **options})
    assert not os.listdir()


def test_objects_that_train_together_belong_into_one_call():
    first, _ = save_steps(0)
    safedist.resume("other.pt", box=Box())
    with pytest.raises(safedist.ConfigError, match="belong into one call"):
        first.step_done()
