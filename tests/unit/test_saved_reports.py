"""`safedist report` on the stored samples, whole and damaged."""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from safedist._commands.main import main
from safedist._system.boxes.folder import NodeFolder

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def report(capsys, monkeypatch, tmp_path):
    def run(*words, temp=tmp_path, code=0):
        monkeypatch.setattr(tempfile, "tempdir", str(temp))
        assert main(["report", *map(str, words)]) in ([code] if code is not None else [0, 2])
        out, run.said = capsys.readouterr()
        return json.loads(out) if "--json" in words and out else out

    return run


@pytest.fixture
def saved(tmp_path):
    folder = tmp_path / "reports" / "job" / "attempt-0-abcd"
    folder.mkdir(parents=True)
    shutil.copy(SAMPLES / "report-1.json", folder / "report.json")
    return folder


def test_the_samples_of_the_first_formats_open_without_torch(saved, tmp_path):
    box = tmp_path / "rank-0.box"
    box.write_bytes(gzip.decompress((SAMPLES / "black-box-1.gz").read_bytes()))
    code = (
        "import sys, safedist._commands.main as c; sys.modules['torch'] = None; sys.exit(c.main())"
    )
    for path in (saved, box):
        words = [sys.executable, "-c", code, "report", path, "--html", tmp_path / "page.html"]
        result = subprocess.run(words, capture_output=True, text=True, timeout=60)
        assert (result.returncode, result.stdout[:10]) == (0, "safedist: "), result.stderr


def test_the_latest_attempt_is_shown_and_the_others_are_listed(saved, report):
    data = json.loads((saved / "report.json").read_text())
    later = saved.with_name("attempt-1-ef01")
    later.mkdir()
    data.update(summary="the second\x1b[2J", path=f"{later}/report.txt", new_field=1)
    (later / "report.json").write_text(json.dumps(data))
    os.utime(saved / "report.json", (1, 1))
    assert report(saved.parent).startswith("safedist: the second\\x1b[2J\n")
    assert f"  {saved}: " in report.said


def test_the_text_is_read_only_where_the_json_cannot_be(saved, report):
    text = saved / "report.txt"
    text.write_text("something else")
    block = report(saved)
    assert report.said == ""
    text.write_text(report(saved, "--full"))
    os.truncate(saved / "report.json", 200)
    assert report(saved, "--html", saved / "page.html") == block
    assert "only report.txt could be read" in report.said
    assert report(saved, "--json")["kind"] == "unknown"


def test_a_newer_schema_and_a_wrong_path_get_a_clear_message(saved, report):
    (saved / "report.json").write_text('{"schema": 2}')
    report(saved, code=2)
    assert "it has schema 2, and this safedist reads up to 1. Upgrade safedist" in report.said
    report(saved / "nowhere", code=2)
    assert "nowhere does not exist" in report.said


def test_the_page_never_replaces_a_file_that_is_no_page(saved, report):
    before = (saved / "report.json").read_text()
    report(saved, "--html", saved / "report.json", code=2)
    assert (saved / "report.json").read_text() == before


def test_no_damage_to_a_value_causes_a_traceback(saved, report, tmp_path):
    chance, text = random.Random(0), (saved / "report.json").read_text()

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], (dict, list)):
                yield from places(value[key])

    for _ in range(80):
        data = json.loads(text)
        holder, key = chance.choice(list(places(data)))
        holder[key] = chance.choice(
            [None, -1, 10**30, float("nan"), "0-999999999", "", [], {}, [1]]
        )
        (saved / "report.json").write_text(json.dumps(data))
        report(saved, "--full", "--html", tmp_path / "page.html", code=None)


def test_no_damage_to_a_black_box_causes_a_traceback(report, tmp_path):
    chance, whole = random.Random(0), gzip.decompress((SAMPLES / "black-box-1.gz").read_bytes())
    used = [at for at, byte in enumerate(whole) if byte]
    for _ in range(100):
        data = bytearray(whole[: chance.choice([len(whole), chance.choice(used)])])
        for at in chance.sample(used, 3):
            data[at : at + 1] = chance.choice([b"7", b"x", b"\xff", b"\0"])
        (tmp_path / "rank-0.box").write_bytes(data)
        report(tmp_path / "rank-0.box", "--full", "--html", tmp_path / "page.html", code=None)


def test_only_the_latest_black_boxes_of_dead_jobs_are_kept(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folders = [NodeFolder(f"job{age}", "host") for age in range(15)]
    for age, folder in enumerate(folders):
        folder.create()
        Path(folder.stem(0) + ".box").touch()
        os.utime(folder.path, (time.time() - age,) * 2)
    NodeFolder("new", "host").sweep()
    assert [os.path.exists(folder.path) for folder in folders] == [True] * 10 + [False] * 5
